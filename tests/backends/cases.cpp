#include "backends/cases.h"

namespace tempra::test {

void add(Cases& cases, const DTypes& dtypes, const Case& pattern) {
  if (dtypes.empty()) fail(ErrorCode::internal, "the case {} has no dtype", pattern.name);
  for (const std::string& dtype : dtypes) {
    Case& added = cases.emplace_back(pattern);
    added.name += "_" + dtype;
    for (size_t at = added.text.find("$T"); at != std::string::npos; at = added.text.find("$T")) {
      added.text.replace(at, 2, dtype);
    }
  }
}

Cases all_cases() {
  Cases cases;
  add_map_cases(cases);
  add_movement_cases(cases);
  add_fold_cases(cases);
  add_matmul_cases(cases);
  add_window_cases(cases);
  add_attention_cases(cases);
  add_large_cases(cases);
  return cases;
}

}  // namespace tempra::test
