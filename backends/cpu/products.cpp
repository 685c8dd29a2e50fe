// matmul and conv as matrix products. A convolution's rows are its output pixels and its columns
// its filters; each row of a window is one run of terms in the padded, channels-last input.
#include "base/error.h"
#include "gemm.h"
#include "ir/builder.h"
#include "tactics.h"

namespace tempra::cpu {
namespace {

class ProductKernel : public Kernel {
 public:
  sdk::Packing packing(uint32_t input) const override { return right_.packing(input); }
  void pack(uint32_t input, sdk::Weights from, void* to) const override {
    right_.pack(from[input], to);
  }

  void plan(Schedule& schedule) const override {
    Gemm gemm{.a = left_.bind(schedule), .b = right_.bind(schedule)};
    describe(schedule, gemm);
    add_gemm(schedule, std::move(gemm), tiling_, epilogue_);
  }

 protected:
  ProductKernel(const sdk::Region& region, const ir::Node& anchor, const Tiling& tiling,
                Operand left, Panels::Describe right, int column_axis)
      : Kernel(region),
        anchor_(anchor),
        tiling_(tiling),
        left_(std::move(left)),
        right_(region, anchor.inputs[1], tiling.width(), std::move(right)),
        epilogue_(graph_, anchor, column_axis) {}

  /// Fills in all but the operands.
  virtual void describe(const Schedule& schedule, Gemm& gemm) const = 0;

  const ir::Node& anchor_;

 private:
  Tiling tiling_;
  Operand left_;
  Panels right_;
  Epilogue epilogue_;
};

class MatMulKernel : public ProductKernel {
 public:
  MatMulKernel(const sdk::Region& region, const ir::Node& anchor, const Tiling& tiling)
      : ProductKernel(region, anchor, tiling,
                      Operand::along(region.graph, anchor.inputs[0],
                                     region.graph.type(anchor.inputs[0]).rank() - 1),
                      matrices, region.graph.type(anchor.output()).rank() - 1) {}

 private:
  /// A matrix that is broadcast is packed once.
  static Matrices matrices(const Ints& shape, const Ints& strides) {
    size_t k = shape.size() - 2;
    Matrices result{{}, {}, shape[k], strides[k], shape[k + 1], strides[k + 1]};
    for (size_t i = 0; i < k; ++i) {
      if (strides[i] != 0) result.matrices.add(shape[i], strides[i]);
    }
    return result;
  }

  void describe(const Schedule& schedule, Gemm& gemm) const override {
    Ints a = schedule.sizes(graph_.shape(anchor_.inputs[0]));
    Ints b = schedule.sizes(graph_.shape(anchor_.inputs[1]));
    Ints shape = schedule.sizes(graph_.shape(anchor_.output()));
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
};

class ConvKernel : public ProductKernel {
 public:
  ConvKernel(const sdk::Region& region, const ir::Node& anchor, const Tiling& tiling)
      : ProductKernel(region, anchor, tiling, image(region.graph, anchor), filters(anchor), 1) {}

 private:
  static Operand image(const ir::Graph& graph, const ir::Node& anchor) {
    Shape before = anchor.dims("before");
    Shape after = anchor.dims("after");
    if (before == after && before == Shape(before.size(), 0)) {
      return Operand::along(graph, anchor.inputs[0], 1);
    }
    before.insert(before.begin(), 2, 0);
    after.insert(after.begin(), 2, 0);
    return Operand::copied(graph, anchor.inputs[0], 1, before, after);
  }

  static Panels::Describe filters(const ir::Node& anchor) {
    return [groups = anchor.integer("groups")](const Ints& shape, const Ints& strides) {
      Matrices result{{}, {}, shape[1], strides[1], shape[0] / groups, strides[0]};
      result.matrices.add(groups, result.columns * strides[0]);
      for (size_t i = 2; i < shape.size(); ++i) result.taps.add(shape[i], strides[i]);
      return result;
    };
  }

  void describe(const Schedule& schedule, Gemm& gemm) const override {
    Ints weights = schedule.sizes(graph_.shape(anchor_.inputs[1]));
    Ints shape = schedule.sizes(graph_.shape(anchor_.output()));
    ir::Sliding sliding = ir::Sliding::of(anchor_);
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
    for (int64_t tap = 0, count = taps.size(); tap < count; ++tap) {
      int64_t offset = corner + taps.offset(tap);
      if (tap > 0 && gemm.segments.back().offset + gemm.segments.back().depth == offset) {
        gemm.segments.back().depth += channels;
      } else {
        gemm.segments.push_back({offset, channels});
      }
    }
    int64_t groups = anchor_.integer("groups");
    gemm.a_batches.add(groups, channels);
    gemm.b_batches.add(groups, 1);
    gemm.columns = weights[0] / groups;
    gemm.side_by_side = true;
  }
};

}  // namespace

void offer_products(const sdk::Region& region, const ir::Node& anchor, Offers& offers) {
  if (anchor.op != ir::Op::matmul && anchor.op != ir::Op::conv) return;
  bool is_conv = anchor.op == ir::Op::conv;
  bool suits = !is_conv || has_channels_last(region.graph, anchor);
  const Shape& right = region.graph.shape(anchor.inputs[1]);
  int64_t most_terms = (is_conv ? product(std::span(right).subspan(1)) : right.end()[-2]).upper();
  for (const TileShape& shape : simd().shapes) {
    for (int64_t depth : {384, 768}) {
      if (depth > 384 && most_terms <= 384) continue;
      Tiling tiling{shape, depth};
      auto make = [&region, &anchor, tiling, is_conv]() -> std::unique_ptr<Kernel> {
        if (is_conv) return std::make_unique<ConvKernel>(region, anchor, tiling);
        return std::make_unique<MatMulKernel>(region, anchor, tiling);
      };
      offers.push_back(
          {fmt::format("gemm_{}x{}x{}", shape.rows, tiling.width(), depth), make, !suits});
      if (!suits) return;
    }
  }
}

}  // namespace tempra::cpu
