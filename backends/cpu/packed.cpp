#include "packed.h"

namespace tempra::cpu {

std::optional<PackedWeights> PackedWeights::of(const ir::Graph& graph, ir::ValueId value) {
  const ir::Node* node = graph.producer(value, ir::Op::unpack);
  if (node == nullptr || graph.dtype(node->inputs[0]) != DType::uint8 ||
      graph.producer(node->inputs[0]) != nullptr) {
    return std::nullopt;
  }
  PackedWeights weights;
  weights.codes_ = node->inputs[0];
  weights.columns_ = graph.shape(value)[1].value();
  weights.bits_ = static_cast<int>(node->integer("bits"));
  weights.block_ = node->integer("block");
  for (int i : {0, 1}) {
    ir::ValueId input = node->inputs[i + 1];
    Ints shape = evaluate(graph.shape(input));
    if (auto number = graph.scalar(input)) {
      weights.parameters_[i].value = static_cast<float>(*number);
    } else if (graph.producer(input) == nullptr && graph.dtype(input) != DType::float64) {
      weights.parameters_[i] = {input, 0, graph.dtype(input), shape[0] > 1 ? shape[1] : 0,
                                shape[1] > 1};
    } else {
      return std::nullopt;
    }
  }
  return weights;
}

void PackedWeights::Parameter::read(const Launch& launch, int64_t block, const Rect& rect,
                                    float* to) const {
  if (buffer < 0) return std::fill(to, to + rect.columns, value);
  void* first = advance(launch.buffers[buffer], block * block_step + rect.column * column_step,
                        static_cast<int64_t>(dtype_size(dtype)));
  if (dtype != DType::uint8) return load(dtype, {first, 0, column_step}, {to}, 1, rect.columns);
  for (int64_t i = 0; i < rect.columns; ++i) to[i] = static_cast<uint8_t*>(first)[i * column_step];
}

void PackedWeights::expand(const Launch& launch, const Rect& rect, float* to) const {
  constexpr int kWidest = Simd::kMostVectors * 16;
  float scales[kWidest] = {};
  float zeros[kWidest] = {};
  const auto* codes = static_cast<const uint8_t*>(launch.buffers[codes_]) + rect.column;
  int64_t end = rect.row + rect.rows;
  for (int64_t row = rect.row; row < end;) {
    int64_t block = row / block_;
    int64_t stop = std::min(end, (block + 1) * block_);
    parameters_[0].read(launch, block, rect, scales);
    parameters_[1].read(launch, block, rect, zeros);
    simd().unpack({codes, columns_, bits_, row, stop, rect.columns, scales, zeros},
                  to + (row - rect.row) * round_up(rect.columns, simd().lanes));
    row = stop;
  }
}

}  // namespace tempra::cpu
