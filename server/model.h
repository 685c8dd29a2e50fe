// A loaded model: its queue, and the threads that run it on each device.
#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <thread>

#include "batches.h"
#include "metrics.h"
#include "server.h"

namespace tempra::server {

class Model {
 public:
  /// The options and the metrics must outlive it.
  Model(std::string name, std::vector<Engine> engines, const Options& options, Metrics& metrics);
  ~Model();

  const Engine& engine() const { return engines_[0]; }
  /// Why no device is left to run it; or empty.
  std::string problem() const;
  /// Waits for the outputs. It throws the engine's Error, or a Refusal.
  TensorMap infer(TensorMap inputs);
  void add_gauges(Metrics& gauges) const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Job {
    TensorMap inputs;
    int64_t rows = 0;  ///< 0 if it runs alone.
    Clock::time_point arrival;
    std::promise<TensorMap> outputs;
  };
  using Jobs = std::list<Job>;

  void work(size_t device, Context context);
  /// The batch that starts with this job, if it is full or due. The caller has the lock.
  Jobs take_batch(Jobs::iterator first);
  /// Waits for a batch. Empty once the thread is to end.
  Jobs take(size_t device);
  /// Answers the jobs and removes them. Only a failure of the device is thrown.
  void run(size_t device, Context& context, Jobs& jobs);
  void retire(size_t device, const std::string& why, Jobs& unanswered);
  void stop();

  const std::string name_;
  const std::vector<Engine> engines_;
  const Options& options_;
  Metrics& metrics_;
  const Batching batching_;
  std::vector<std::thread> workers_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Jobs queue_;
  std::vector<bool> failed_;  // For each device.
  std::string problem_;
  bool stopping_ = false;
};

}  // namespace tempra::server
