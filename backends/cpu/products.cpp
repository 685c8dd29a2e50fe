// matmul and conv as matrix products. A convolution's rows are its output pixels and its columns
// its filters; each row of a window is one run of terms in the padded, channels-last input.
#include "amx.h"
#include "base/error.h"
#include "byte_gemm.h"
#include "ir/encoding.h"
#include "tactics.h"

namespace tempra::cpu {
namespace {

constexpr int64_t kMostPlanes = 4;

/// The right operand as matrices. One that is broadcast is packed once.
Matrices matrices_of(const ir::Node& anchor, const Ints& shape, const Ints& strides) {
  if (anchor.op == ir::Op::conv) {
    int64_t groups = anchor.integer("groups");
    Matrices result{{}, {}, shape[1], strides[1], shape[0] / groups, strides[0]};
    result.matrices.add(groups, result.columns * strides[0]);
    for (size_t i = 2; i < shape.size(); ++i) result.taps.add(shape[i], strides[i]);
    return result;
  }
  size_t k = shape.size() - 2;
  Matrices result{{}, {}, shape[k], strides[k], shape[k + 1], strides[k + 1]};
  for (size_t i = 0; i < k; ++i) {
    if (strides[i] != 0) result.matrices.add(shape[i], strides[i]);
  }
  return result;
}

/// The axis of the left operand that is summed over, or of the result that the columns lie along.
int channel_axis(const ir::Graph& graph, const ir::Node& anchor, ir::ValueId value) {
  return anchor.op == ir::Op::conv ? 1 : graph.type(value).rank() - 1;
}

/// The left operand, or the bytes that it decodes, with a convolution's padding around it.
Operand left_of(const ir::Graph& graph, const ir::Node& anchor, ir::ValueId value) {
  int axis = channel_axis(graph, anchor, value);
  Shape before;
  Shape after;
  if (anchor.op == ir::Op::conv) {
    before = anchor.dims("before");
    after = anchor.dims("after");
    before.insert(before.begin(), 2, 0);
    after.insert(after.begin(), 2, 0);
    if (before == after && before == Shape(before.size(), 0)) before = after = {};
  }
  if (value != anchor.inputs[0]) return Operand::unwidened(graph, value, axis, before, after);
  // A few planes are read as they are.
  if (int last = graph.type(value).rank() - 1; anchor.op == ir::Op::conv &&
                                               provably_le(graph.shape(value)[1], kMostPlanes) &&
                                               is_adjacent(graph, value, last)) {
    axis = last;
  }
  return before.empty() ? Operand::along(graph, value, axis)
                        : Operand::copied(graph, value, axis, before, after);
}

void describe_matmul(const ir::Graph& graph, const ir::Node& anchor, const Schedule& schedule,
                     Gemm& gemm) {
  Ints a = schedule.sizes(graph.shape(anchor.inputs[0]));
  Ints b = schedule.sizes(graph.shape(anchor.inputs[1]));
  Ints shape = schedule.sizes(graph.shape(anchor.output()));
  size_t row_axis = shape.size() - 2;
  Ints a_steps(shape.size());
  Ints b_steps(shape.size());
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] != 1) a_steps[shape.size() - a.size() + i] = gemm.a.strides[i];
  }
  int64_t packed = 1;
  for (size_t i = b.size() - 2; i-- > 0;) {
    if (b[i] == 1 || gemm.b.strides[i] == 0) continue;
    b_steps[shape.size() - b.size() + i] = packed;
    packed *= b[i];
  }
  // Axes along which B stays the same only add rows.
  size_t batch_axes = row_axis;
  while (batch_axes > 0 && b_steps[batch_axes - 1] == 0) --batch_axes;
  for (size_t i = 0; i < batch_axes; ++i) {
    gemm.a_batches.add(shape[i], a_steps[i]);
    gemm.b_batches.add(shape[i], b_steps[i]);
  }
  for (size_t i = batch_axes; i <= row_axis; ++i) gemm.rows.add(shape[i], a_steps[i]);
  gemm.segments = {{0, a.back()}};
  gemm.columns = shape.back();
}

void describe_conv(const ir::Graph& graph, const ir::Node& anchor, const Schedule& schedule,
                   Gemm& gemm) {
  Ints weights = schedule.sizes(graph.shape(anchor.inputs[1]));
  Ints shape = schedule.sizes(graph.shape(anchor.output()));
  ir::Sliding sliding = ir::Sliding::of(anchor);
  const Ints& strides = gemm.a.strides;
  Axes taps;
  int64_t corner = 0;
  gemm.rows.add(shape[0], strides[0]);
  for (size_t i = 2; i < shape.size(); ++i) {
    gemm.rows.add(shape[i], strides[i] * sliding.strides[i - 2]);
    taps.add(weights[i], strides[i] * sliding.dilations[i - 2]);
    corner -= strides[i] * schedule.size(sliding.before[i - 2]);
  }
  int64_t channels = weights[1];
  int64_t channel_step = channels > 1 ? strides[1] : 1;
  int64_t run = channel_step == 1 ? channels : 1;
  for (int64_t tap = 0, count = taps.size(); tap < count; ++tap) {
    for (int64_t channel = 0; channel < channels; channel += run) {
      int64_t offset = corner + taps.offset(tap) + channel * channel_step;
      std::vector<Segment>& all = gemm.segments;
      if (!all.empty() && all.back().offset + all.back().depth == offset) {
        all.back().depth += run;
      } else {
        all.push_back({offset, run});
      }
    }
  }
  int64_t groups = anchor.integer("groups");
  gemm.a_batches.add(groups, channels * strides[1]);
  gemm.b_batches.add(groups, 1);
  gemm.columns = weights[0] / groups;
  gemm.side_by_side = true;
}

/// Fills in all but the operands.
Gemm described(const ir::Graph& graph, const ir::Node& anchor, const Schedule& schedule,
               Gemm gemm) {
  (anchor.op == ir::Op::conv ? describe_conv : describe_matmul)(graph, anchor, schedule, gemm);
  return gemm;
}

class ProductKernel : public Kernel {
 public:
  ProductKernel(const sdk::Region& region, const ir::Node& anchor, const Tiling& tiling)
      : Kernel(region),
        anchor_(anchor),
        tiling_(tiling),
        left_(left_of(graph_, anchor, anchor.inputs[0])),
        packed_(PackedWeights::of(graph_, anchor.inputs[1])),
        right_(region, anchor.inputs[1], tiling.width(),
               [&anchor](const Ints& shape, const Ints& strides) {
                 return matrices_of(anchor, shape, strides);
               }),
        epilogue_(graph_, anchor, channel_axis(graph_, anchor, anchor.output())) {}

  sdk::Packing packing(uint32_t input) const override { return right_.packing(input); }
  void pack(uint32_t input, sdk::Weights from, void* to) const override {
    right_.pack(from[input], to);
  }

  void plan(Schedule& schedule) const override {
    Gemm gemm{.a = left_.bind(schedule), .packed = packed_};
    if (!packed_) gemm.b = right_.bind(schedule);
    add_gemm(schedule, described(graph_, anchor_, schedule, std::move(gemm)), tiling_, epilogue_);
  }

 private:
  const ir::Node& anchor_;
  Tiling tiling_;
  Operand left_;
  std::optional<PackedWeights> packed_;
  Panels right_;
  Epilogue epilogue_;
};

class ByteKernel : public Kernel {
 public:
  ByteKernel(const sdk::Region& region, const ir::Node& anchor, std::array<ir::ValueId, 2> codes,
             bool on_tiles)
      : Kernel(region),
        anchor_(anchor),
        left_(left_of(graph_, anchor, codes[0])),
        weights_(sdk::find_view({graph_}, codes[1]).value()),
        panels_(matrices_of(anchor, evaluate(graph_.shape(codes[1])), evaluate(weights_.strides)),
                graph_.dtype(codes[0]) == DType::int8, on_tiles),
        epilogue_(graph_, anchor, channel_axis(graph_, anchor, anchor.output())) {}

  sdk::Packing packing(uint32_t input) const override {
    if (graph_.inputs[input] != weights_.buffer) return {};
    sdk::Packing form = panels_.packing();
    form.name += fmt::format(", from {}", weights_.offset.value());
    return form;
  }
  void pack(uint32_t input, sdk::Weights from, void* to) const override {
    panels_.pack(static_cast<const int8_t*>(from[input]) + weights_.offset.value(),
                 static_cast<int8_t*>(to));
  }

  void plan(Schedule& schedule) const override {
    Gemm gemm{.a = left_.bind(schedule), .b = {.buffer = weights_.buffer}};
    panels_.add_product(schedule, described(graph_, anchor_, schedule, std::move(gemm)), epilogue_);
  }

 private:
  const ir::Node& anchor_;
  Operand left_;
  sdk::View weights_;
  BytePanels panels_;
  Epilogue epilogue_;
};

}  // namespace

void offer_products(const sdk::Region& region, const ir::Node& anchor, Offers& offers) {
  if (anchor.op != ir::Op::matmul && anchor.op != ir::Op::conv) return;
  bool is_conv = anchor.op == ir::Op::conv;
  bool suits = !is_conv || has_channels_last(region.graph, anchor);
  const Shape& right = region.graph.shape(anchor.inputs[1]);
  int64_t most_terms = (is_conv ? product(std::span(right).subspan(1)) : right.end()[-2]).upper();
  auto codes = ir::find_codes(region.graph, anchor);
  if (codes && suits && region.graph.dtype((*codes)[1]) == DType::int8 && simd().byte_width > 0 &&
      (is_conv ? anchor.integer("groups") == 1 : right.size() == 2) && most_terms > 0 &&
      most_terms <= BytePanels::kMostTerms && find_own_weight(region, (*codes)[1]) >= 0) {
    auto offer = [&](const char* name, bool on_tiles) {
      auto make = [&region, &anchor, codes = *codes, on_tiles] {
        return std::make_unique<ByteKernel>(region, anchor, codes, on_tiles);
      };
      offers.push_back({.name = name, .make = make});
      if (has_vnni()) offers.back().flags = TEMPRA_TACTIC_8_BIT;
    };
    if (has_amx()) offer("amx", true);
    offer(has_vnni() ? "vnni" : "bytes", false);
  }
  if (is_conv && suits) offer_winograd(region, anchor, offers);
  for (const TileShape& shape : simd().shapes) {
    for (int64_t depth : {384, 768}) {
      if (depth > 384 && most_terms <= 384) continue;
      Tiling tiling{shape, depth};
      auto make = [&region, &anchor, tiling] {
        return std::make_unique<ProductKernel>(region, anchor, tiling);
      };
      offers.push_back(
          {fmt::format("gemm_{}x{}x{}", shape.rows, tiling.width(), depth), make, !suits});
      if (!suits || offers[0].flags != 0) return;
    }
  }
}

}  // namespace tempra::cpu
