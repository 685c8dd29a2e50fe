#pragma once

#include <map>

#include "runtime/segment.h"
#include "tempra/error.hpp"

namespace tempra::runtime {

/// Runs layers one by one, with the checks and the timing that the settings ask for.
class Monitor {
 public:
  explicit Monitor(Frame& frame)
      : frame_(frame), start_(frame.stream.device()), stop_(frame.stream.device()) {}
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  /// Logs the layers' times, and writes the trace.
  ~Monitor();

  /// Empty where no setting asks for anything.
  const Interceptor& interceptor();

 private:
  using Launch = std::function<void(bool follows)>;
  struct Operand {
    tempra_buffer place;
    uint64_t size;
  };
  struct Total {
    double microseconds = 0;
    uint64_t runs = 0;
  };

  void watch(int layer, const Sizes& sizes, const Launch& launch);
  void run(int layer, const Launch& launch);
  void run_over_poison(int layer, const std::vector<Operand>& outputs, const Launch& launch);
  void look_for_nan(int layer, const Sizes& sizes);
  [[noreturn]] void blame(int layer, ErrorCode code, const std::string& what) const;
  void log_times() const;

  Frame& frame_;
  uint64_t generation_ = 0;
  bool debug_ = false;
  bool profile_ = false;
  bool check_inputs_ = false;
  bool check_outputs_ = false;
  Interceptor interceptor_;
  device::Event start_;
  device::Event stop_;
  std::map<std::pair<std::string, std::string>, Total> totals_;  // By layer and tactic.
};

}  // namespace tempra::runtime
