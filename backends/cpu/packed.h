// Weights that stay packed, and are expanded a panel at a time as a product comes to them.
#pragma once

#include <optional>

#include "operand.h"

namespace tempra::cpu {

class PackedWeights {
 public:
  /// Nothing unless `value` is an ir::Op::unpack of whole numbers that lie in the region's inputs.
  static std::optional<PackedWeights> of(const ir::Graph& graph, ir::ValueId value);

  /// Writes these rows and columns as a panel of floats, with zeros filling its last vector.
  void expand(const Launch& launch, const Rect& rect, float* to) const;

 private:
  /// The scales or the zeros.
  struct Parameter {
    ir::ValueId buffer = -1;  // -1 for one number.
    float value = 0;
    DType dtype = DType::float32;
    int64_t block_step = 0;
    int64_t column_step = 0;

    void read(const Launch& launch, int64_t block, const Rect& rect, float* to) const;
  };

  ir::ValueId codes_ = -1;
  int64_t columns_ = 0;
  int bits_ = 8;
  int64_t block_ = 1;
  std::array<Parameter, 2> parameters_;
};

}  // namespace tempra::cpu
