#include "expansion.h"

#include <cstring>

#include "ir/builder.h"
#include "sdk/product.h"

namespace tempra::cpu {
namespace {

constexpr int64_t kMostDepth = 384;
constexpr int64_t kBandFloats = 48 << 10;
/// A smaller image stays in cache anyway.
constexpr int64_t kLeastFloats = 96 << 10;
constexpr int64_t kPixels = 96;

/// The shape whose panels hold these columns with the fewest vectors left in the last.
Tiling tiling_for(int64_t columns) {
  auto missing = [&](const TileShape& shape) {
    int64_t vectors = divide_up(columns, simd().lanes);
    return round_up(vectors, shape.vectors) - vectors;
  };
  const auto& shapes = simd().shapes;
  return {shapes[missing(shapes[1]) < missing(shapes[0]) ? 1 : 0]};
}

sdk::Placed channels_last(const ir::Graph& graph, ir::ValueId image) {
  return {image, sdk::strides_in_order(graph.shape(image), sdk::channels_last(4))};
}

std::optional<Epilogue::Split> split_after(const ir::Graph& graph, const ir::Node& conv,
                                           ir::ValueId image) {
  return Epilogue(graph, conv, 1, channels_last(graph, image)).split(graph.symbols->typical());
}

}  // namespace

bool Expansion::suits(const sdk::Region& region, const ir::Node& conv, ir::ValueId image) {
  const ir::Graph& graph = region.graph;
  if (conv.op != ir::Op::conv || graph.dtype(image) != DType::float32 ||
      graph.dtype(conv.output()) != DType::float32 || graph.type(image).rank() != 4 ||
      graph.shape(image) != graph.shape(conv.output())) {
    return false;
  }
  const Shape& filters = graph.shape(conv.inputs[1]);
  Ints typical = graph.symbols->typical();
  if (filters[2] != 1 || filters[3] != 1 || conv.integer("groups") != 1 ||
      ir::Sliding::of(conv).strides != Ints{1, 1} || conv.dims("before") != Shape{0, 0} ||
      conv.dims("after") != Shape{0, 0} || find_own_weight(region, conv.inputs[1]) < 0 ||
      filters[1].value() > kMostDepth || filters[0].value() < 2 ||
      !is_adjacent(graph, conv.inputs[0], 1) ||
      graph.type(image).size().evaluate(typical) < kLeastFloats ||
      !sdk::lower_epilogue({graph}, conv, channels_last(graph, image))) {
    return false;
  }
  auto split = split_after(graph, conv, image);
  if (!split || split->rest || split->fused.residual.buffer >= 0) return false;
  // What is a bias at these sizes must be one at all others.
  ir::ValueId bias = split->fused.bias.buffer;
  return split->fused.row_step == filters[0].value() &&
         (bias < 0 || graph.type(bias).size() == filters[0]);
}

Expansion::Expansion(const sdk::Region& region, const ir::Node& conv, ir::ValueId image)
    : input_shape_(region.graph.shape(conv.inputs[0])),
      channels_(region.graph.shape(image)[1].value()),
      input_(Operand::along(region.graph, conv.inputs[0], 1)),
      weights_(region, conv.inputs[1], tiling_for(channels_).width(),
               [](const Ints& shape, const Ints& strides) {
                 return Matrices{{}, {}, shape[1], strides[1], shape[0], strides[0]};
               }),
      fused_(split_after(region.graph, conv, image).value().fused) {}

Expansion::Band Expansion::bind(Schedule& schedule, int64_t span) const {
  Ints shape = schedule.sizes(input_shape_);
  int64_t pixel = round_up(channels_, simd().lanes);
  int64_t line = std::max<int64_t>(shape[3], 1) * pixel;
  int64_t floats = std::max(kBandFloats, 3 * span * line);
  return {.input = input_.bind(schedule),
          .weights = weights_.bind(schedule),
          .fused = fused_,
          .depth = shape[1],
          .channels = channels_,
          .width = shape[3],
          .strides = {0, 1, line, pixel},
          .capacity = floats / line,
          .area = schedule.reserve_for_each_thread(floats * int64_t{sizeof(float)})};
}

const float* Expansion::Band::supply(const Launch& launch, int member, Lines& held,
                                     const Lines& needed, int64_t limit) const {
  auto* lines = launch.at<float>(area, member);
  if (needed.image == held.image && needed.end <= held.end) return lines;
  int64_t kept = needed.image == held.image ? std::max<int64_t>(held.end - needed.begin, 0) : 0;
  if (kept > 0) {
    std::memmove(lines, lines + (needed.begin - held.begin) * strides[2],
                 kept * strides[2] * sizeof(float));
  }
  held = {needed.image, needed.begin, std::min(needed.begin + capacity, limit)};

  Tiling tiling = tiling_for(channels);
  const float* image = input.data<float>(launch) + held.image * input.strides[0];
  Sink sink = {.data = lines, .step = strides[3]};
  if (fused.bias.buffer >= 0)
    sink.bias = static_cast<float*>(launch.buffers[fused.bias.buffer]) + fused.bias.offset;
  if (fused.activation.kind != Activation::none) sink.activation = &fused.activation;
  Segment all{0, depth};
  const float* rows[kPixels];
  for (int64_t first = kept * width, end = (held.end - held.begin) * width; first < end;
       first += kPixels) {
    int64_t count = std::min(kPixels, end - first);
    for (int64_t i = 0, y = held.begin + first / width, x = first % width; i < count; ++i) {
      rows[i] = image + y * input.strides[2] + x * input.strides[3];
      if (++x == width) x = 0, ++y;
    }
    for (int64_t column = 0; column < channels; column += tiling.width()) {
      int64_t columns = std::min(tiling.width(), channels - column);
      int64_t vectors = divide_up(columns, simd().lanes);
      simd().multiply({.rows = rows,
                       .segments = &all,
                       .segments_end = &all + 1,
                       .panel = weights.data<float>(launch) + column * depth,
                       .sink = sink.at(first, column),
                       .first = true,
                       .last = true,
                       .spare = static_cast<int>(vectors * simd().lanes - columns)},
                      count, {tiling.shape.rows, static_cast<int>(vectors)});
    }
  }
  return lines;
}

}  // namespace tempra::cpu
