// The process's worker threads, which all streams share.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace tempra::cpu {

/// One stream's share of the workers. It serves one caller at a time.
class Team {
 public:
  /// `threads` counts the caller. The pool grows to the setting max_threads, and no further.
  explicit Team(int threads);

  int threads() const { return static_cast<int>(shares_.size()); }

  /// Calls `body(task, member)` for each task in [0, tasks), and returns when all are done. No two
  /// calls with one `member`, which is below threads(), overlap. The caller takes part, and does
  /// whatever busy workers leave. `body` must not throw.
  template <typename Body>
  void run(int64_t tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    share(tasks, &body, [](const void* state, int64_t task, int member) {
      (*static_cast<const Body*>(state))(task, member);
    });
  }

 private:
  friend class Worker;
  using Call = void (*)(const void* state, int64_t task, int member);

  /// A member starts on its own run of tasks, so that it meets the same rows in layer after layer.
  /// It then helps with the others'.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void share(int64_t tasks, const void* state, Call call);
  void work(int member);

  std::vector<Share> shares_;
  const void* state_ = nullptr;
  Call call_ = nullptr;
  int members_ = 1;
  int most_workers_;
  std::atomic<int> finished_ = 0;
};

}  // namespace tempra::cpu
