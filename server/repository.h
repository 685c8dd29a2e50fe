// The models that may be served, and those that are.
#pragma once

#include <atomic>

#include "model.h"

namespace tempra::server {

/// Any thread may use it. A model that is unloaded or replaced ends with its last request.
class Repository {
 public:
  using Models = std::map<std::string, std::shared_ptr<Model>>;

  Repository(const Options& options, Metrics& metrics) : options_(options), metrics_(metrics) {}

  /// By name, as the folders are now.
  std::multimap<std::string, std::filesystem::path> files() const;
  Models loaded() const;
  /// A Refusal if it is not loaded.
  std::shared_ptr<Model> find(const std::string& name) const;
  /// Why the server is not ready; or empty.
  std::string problem() const;

  void load_all();
  /// A model of that name serves until this one is ready, and stays if this one fails.
  void load(const std::string& name);
  void unload(const std::string& name);

 private:
  std::filesystem::path file_of(const std::string& name) const;

  const Options& options_;
  Metrics& metrics_;
  std::atomic<bool> started_ = false;
  std::mutex changing_;
  mutable std::mutex mutex_;
  Models loaded_;
};

}  // namespace tempra::server
