#pragma once

#include <functional>
#include <optional>

#include "device/stream.h"

namespace tempra::device {

/// Times one launch as it runs among others: several in a row, in one graph where the device
/// captures. The launch must give the same result each time.
class Timer {
 public:
  /// `follows` says that the same launch came just before.
  using Launch = std::function<void(bool follows)>;

  /// Launches once, which lets libraries set themselves up.
  Timer(Stream& stream, Launch launch, bool capturable);

  /// That first launch's time in microseconds: never much less than the truth, and often far more.
  double first_time() const { return first_time_; }
  /// Microseconds for one launch, from a sample of a few hundred microseconds or one launch.
  double sample();

 private:
  void launch_all();
  double measure(const std::function<void()>& work);

  Stream& stream_;
  Launch launch_;
  bool capturable_;
  Event start_;
  Event stop_;
  double first_time_ = 0;
  int count_ = 0;
  std::optional<CapturedGraph> graph_;
};

}  // namespace tempra::device
