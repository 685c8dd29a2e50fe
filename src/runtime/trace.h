// The process's Chrome trace, for the `profile` setting.
#pragma once

#include <string>

namespace tempra::runtime {

struct TraceEvent {
  std::string layer;
  std::string tactic;
  std::string device;
  double start_us;
  double duration_us;
};

/// Microseconds since it was first read.
double trace_clock();
/// It keeps the first million.
void add_to_trace(TraceEvent event);
/// Writes all events so far to `trace_file`, if any are new. A failure is logged.
void write_trace() noexcept;

}  // namespace tempra::runtime
