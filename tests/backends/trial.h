// One case at one size: its inputs, and the result that a tactic must give.
#pragma once

#include <string_view>
#include <vector>

#include "backends/cases.h"

namespace tempra::test {

class Trial {
 public:
  Trial(const Case& test, const ir::Graph& graph, ir::Ints symbols);

  /// Throws an Error that describes the differences, if these outputs' bytes are wrong.
  void judge(const std::vector<std::string>& outputs) const;

  ir::Ints symbols;
  std::vector<Tensor> inputs;
  /// Where the run must fault, only their sizes count.
  std::vector<Tensor> expected;

 private:
  void judge(std::string_view output, const Tensor& wanted) const;

  double tolerance_;
  bool encodes_;
};

}  // namespace tempra::test
