// One case at one size: its inputs, and the result that a tactic must give.
#pragma once

#include <string_view>
#include <vector>

#include "backends/cases.h"

namespace tempra::test {

class Trial {
 public:
  Trial(const Case& test, const ir::Graph& graph, ir::Ints symbols);

  /// Throws an Error that describes the differences, if these output bytes are wrong.
  void judge(std::string_view output) const;

  ir::Ints symbols;
  std::vector<Tensor> inputs;
  /// Where the run must fault, only its size counts.
  Tensor expected;

 private:
  double tolerance_;
};

}  // namespace tempra::test
