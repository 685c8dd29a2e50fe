#include "device/timer.h"

#include <algorithm>

namespace tempra::device {
namespace {

constexpr double kSampleMicroseconds = 300;
constexpr double kMostLaunches = 20;

}  // namespace

Timer::Timer(Stream& stream, Launch launch, bool capturable)
    : stream_(stream),
      launch_(std::move(launch)),
      capturable_(capturable),
      start_(stream.device()),
      stop_(stream.device()) {
  first_time_ = measure([&] { launch_(false); });
}

double Timer::measure(const std::function<void()>& work) {
  try {
    stream_.record(start_);
    work();
    stream_.record(stop_);
    return stop_.microseconds_since(start_);
  } catch (...) {
    stream_.drain();
    throw;
  }
}

void Timer::launch_all() {
  if (graph_ && stream_.launch(*graph_)) return;
  for (int i = 0; i < count_; ++i) launch_(i > 0);
}

double Timer::sample() {
  bool synchronous = stream_.device().is_synchronous();
  if (count_ == 0) {
    double rough = measure([&] { launch_(false); });
    int count = static_cast<int>(
        std::clamp(kSampleMicroseconds / std::max(rough, 1.0), 1.0, kMostLaunches));
    if (count == 1 && (synchronous || rough > 10 * kSampleMicroseconds)) return rough;
    count_ = count;
    if (capturable_) graph_ = stream_.capture([&] { launch_all(); });
  }
  // Work ahead of the first mark hides the time that the host takes to start the rest.
  if (!synchronous) launch_all();
  return measure([&] { launch_all(); }) / count_;
}

}  // namespace tempra::device
