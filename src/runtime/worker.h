#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace tempra::runtime {

/// A thread that takes jobs in order. It starts with the first, and ends after the last.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// For one thread at a time. If it throws, the job does not run.
  std::future<void> post(std::packaged_task<void()> job);

 private:
  void work();

  std::mutex mutex_;  // Guards the next two.
  std::deque<std::packaged_task<void()>> queue_;
  bool stopping_ = false;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace tempra::runtime
