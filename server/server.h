// Serves engines by the Open Inference Protocol. docs/serving.md describes it.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tempra/engine.hpp"

namespace tempra::server {

struct Options {
  std::vector<std::filesystem::path> models;  ///< Files, and folders of them.
  /// Gives a file's engines, one for each device. Any thread may call it.
  std::function<std::vector<Engine>(const std::filesystem::path&)> open;
  std::function<void(const std::string&)> log;

  std::string host = "127.0.0.1";
  int port = 8000;    ///< 0 for any that is free.
  std::string token;  ///< Empty for none.
  uint64_t max_request = 64 << 20;
  size_t max_queue = 256;
  int64_t max_batch = 32;
  std::chrono::microseconds batch_delay{0};
  int contexts = 0;  ///< For each model on each device; 0 for one on the host and two elsewhere.
};

class Server {
 public:
  /// It answers from now on, though as unready.
  explicit Server(Options options);
  ~Server();

  int port() const;
  /// Loads all the models, and turns ready.
  void load();
  /// Takes no more connections, and waits until all that it accepted is answered. False if slow
  /// clients are left, which only the end of the process cuts off.
  bool finish();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tempra::server
