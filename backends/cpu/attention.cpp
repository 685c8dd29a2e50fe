// Attention that never holds more than a strip of the scores.
//
// A task takes one head and a block of its queries. It packs the keys and values a block at a time.
// Each strip of queries then gets its scores, folds them into a running softmax, and adds the
// weighted values to its results. Tasks share nothing that they write.
#include <cmath>

#include "base/error.h"
#include "epilogue.h"
#include "operand.h"
#include "tactics.h"

namespace tempra::cpu {
namespace {

constexpr int64_t kMostQueries = 512;
constexpr int64_t kStrip = 24;

/// to = rows x panels, or that added to it.
void multiply(const TileShape& shape, Strided left, int64_t rows, int64_t depth,
              const float* panels, int64_t columns, Strided to, bool adds) {
  int lanes = simd().lanes;
  int64_t width = int64_t{shape.vectors} * lanes;
  const float* starts[kStrip];
  for (int64_t row = 0; row < rows; ++row) starts[row] = left.row<float>(row);
  Segment segment{0, depth};
  ProductStrip strip{
      .rows = starts, .segments = &segment, .segments_end = &segment + 1, .first = !adds};
  for (int64_t column = 0; column < columns; column += width) {
    auto vectors = static_cast<int>(divide_up(std::min(width, columns - column), lanes));
    strip.panel = panels + column * depth;
    strip.prefetch = reinterpret_cast<const char*>(strip.panel);
    strip.sink = {to.row<float>(0) + column, to.row_step};
    simd().multiply(strip, rows, {shape.rows, vectors});
  }
}

class Runner {
 public:
  Runner(Schedule& schedule, const ir::Graph& graph, const ir::Node& anchor,
         const std::vector<Operand>& operands, const Epilogue& epilogue, int64_t most_keys)
      : q_(operands[0].bind(schedule)),
        k_(operands[1].bind(schedule)),
        v_(operands[2].bind(schedule)),
        scale_(static_cast<float>(anchor.real("scale"))),
        causal_(anchor.integer("causal") != 0),
        guard_(anchor.integer("guard") != 0),
        most_keys_(most_keys),
        after_(schedule, epilogue.program(), epilogue.sweep()),
        dtype_(graph.dtype(graph.outputs[0])) {
    Ints q = schedule.sizes(graph.shape(anchor.inputs[0]));
    Ints v = schedule.sizes(graph.shape(anchor.inputs[2]));
    heads_ = q[1];
    group_ = q[1] / v[1];
    queries_ = q[2];
    keys_ = v[2];
    depth_ = q[3];
    value_depth_ = v[3];
    value_step_ = round_up(value_depth_, simd().lanes);
    if (operands.size() == 4) bind_mask(schedule, operands[3], graph.type(anchor.inputs[3]));

    int64_t all_heads = q[0] * heads_;
    int64_t wanted = schedule.tasks_for_terms(all_heads * queries_ * keys_ * 4);
    query_parts_ =
        std::max(divide_up(queries_, kMostQueries),
                 std::min(divide_up(wanted, all_heads), divide_up(queries_, 2 * kStrip)));
    tasks_ = all_heads * query_parts_;
    auto floats = [&](int64_t count) {
      return schedule.reserve_for_each_thread(count * int64_t{sizeof(float)});
    };
    packed_keys_ = floats(most_keys * depth_);
    packed_values_ = floats(most_keys * value_step_);
    scores_ = floats(kStrip * score_step());
    mask_row_ = floats(most_keys);
    results_ = floats(kMostQueries * value_step_);
  }

  void operator()(const Launch& launch) const {
    launch.parallel(tasks_, [&](int64_t task, int member) { run(launch, task, member); });
  }

 private:
  void bind_mask(Schedule& schedule, const Operand& operand, const ir::Type& type) {
    mask_ = operand.bind(schedule);
    mask_is_bool_ = type.dtype == DType::boolean;
    Ints& strides = mask_->strides;
    for (size_t i = 0; i < strides.size(); ++i) {
      if (type.shape[i] == 1) strides[i] = 0;
    }
    strides.insert(strides.begin(), 4 - strides.size(), 0);
  }

  /// A line more than is needed keeps the rows out of each other's cache sets.
  int64_t score_step() const { return most_keys_ + 16; }
  /// How many keys a query may see.
  int64_t visible(int64_t query) const { return causal_ ? query + keys_ - queries_ + 1 : keys_; }

  static void* element(const Launch& launch, const Array& array, int64_t batch, int64_t head,
                       int64_t row, int64_t column = 0) {
    const Ints& s = array.strides;
    return advance(array.data(launch), batch * s[0] + head * s[1] + row * s[2] + column * s[3],
                   static_cast<int64_t>(dtype_size(array.dtype)));
  }

  /// What is added to some scores of one query.
  const float* read_mask(void* from, int64_t count, float* row) const {
    int64_t step = mask_->strides[3];
    if (mask_->dtype == DType::float32 && step == 1 && !mask_is_bool_)
      return static_cast<float*>(from);
    if (mask_->dtype == DType::float64) {
      for (int64_t i = 0; i < count; ++i)
        row[i] = static_cast<float>(static_cast<double*>(from)[i * step]);
      return row;
    }
    load(mask_->dtype, {from, 0, step}, {row}, 1, count);
    if (mask_is_bool_) {
      float ends[2] = {0, -INFINITY};
      Strided operands[3] = {{row}, {ends, 0, 0}, {ends + 1, 0, 0}};
      simd().map(ir::Opcode::select)(operands, {row}, 1, count);
    }
    return row;
  }

  void pack(const Matrices& layout, DType dtype, void* from, float* to) const {
    int64_t width = int64_t{shape_.vectors} * simd().lanes;
    for (int64_t column = 0; column < layout.columns; column += width) {
      pack_panel(layout, dtype, from, column, width, to);
    }
  }

  void run(const Launch& launch, int64_t task, int member) const {
    const Simd& kernels = simd();
    int64_t batch = task / query_parts_ / heads_;
    int64_t head = task / query_parts_ % heads_;
    Part queries(queries_, query_parts_, task % query_parts_);
    auto* keys = launch.at<float>(packed_keys_, member);
    auto* values = launch.at<float>(packed_values_, member);
    Strided scores = {launch.at(scores_, member), score_step()};
    Strided results = {launch.at(results_, member), value_step_};
    RunningSoftmax states[kMostQueries];
    std::fill_n(states, queries.size, RunningSoftmax{-INFINITY, 0});
    std::fill_n(results.row<float>(0), queries.size * value_step_, 0.0f);
    const void* mask_source = nullptr;
    const float* mask = nullptr;

    int64_t needed = std::max<int64_t>(visible(queries.begin + queries.size - 1), 0);
    int64_t key_parts = divide_up(needed, most_keys_);
    for (int64_t part = 0; part < key_parts; ++part) {
      Part block(needed, key_parts, part, 16);
      pack({{}, {}, depth_, k_.strides[3], block.size, k_.strides[2]}, k_.dtype,
           element(launch, k_, batch, head / group_, block.begin), keys);
      pack({{}, {}, block.size, v_.strides[2], value_depth_, v_.strides[3]}, v_.dtype,
           element(launch, v_, batch, head / group_, block.begin), values);
      for (int64_t first = 0; first < queries.size; first += kStrip) {
        int64_t rows = std::min(kStrip, queries.size - first);
        int64_t query = queries.begin + first;
        if (visible(query + rows - 1) <= block.begin) continue;
        multiply(shape_, {element(launch, q_, batch, head, query), q_.strides[2]}, rows, depth_,
                 keys, block.size, scores, false);
        for (int64_t i = 0; i < rows; ++i) {
          if (mask_) {
            void* source = element(launch, *mask_, batch, head, query + i, block.begin);
            if (source != mask_source || first + i == 0 || causal_) {
              mask = read_mask(source, block.size, launch.at<float>(mask_row_, member));
            }
            mask_source = source;
          }
          float* row = scores.row<float>(i);
          int64_t seen = std::clamp<int64_t>(visible(query + i) - block.begin, 0, block.size);
          float shrink = kernels.weigh_scores(row, mask, seen, scale_, states[first + i]);
          std::fill(row + seen, row + block.size, 0.0f);
          if (part > 0 && shrink != 1)
            kernels.scale(results.row<float>(first + i), value_step_, shrink);
        }
        multiply(shape_, scores, rows, block.size, values, value_depth_,
                 {results.row<float>(first), value_step_}, true);
      }
    }

    for (int64_t i = 0; i < queries.size; ++i) {
      bool empty = states[i].sum == 0 && (guard_ || keys_ == 0);
      kernels.scale(results.row<float>(i), value_step_, empty ? 0 : 1 / states[i].sum);
    }
    Rect rect = {(batch * heads_ + head) * queries_ + queries.begin, queries.size, 0, value_depth_};
    after_.store(launch, member, rect, launch.output, dtype_, results);
  }

  Array q_;
  Array k_;
  Array v_;
  std::optional<Array> mask_;
  bool mask_is_bool_ = false;
  float scale_;
  bool causal_;
  bool guard_;
  TileShape shape_ = simd().shapes[0];
  int64_t most_keys_;
  Nest after_;
  DType dtype_;
  int64_t heads_;
  int64_t group_;  ///< The heads that share one head of keys.
  int64_t queries_;
  int64_t keys_;
  int64_t depth_;
  int64_t value_depth_;
  int64_t value_step_;
  int64_t query_parts_;
  int64_t tasks_;
  Area packed_keys_;
  Area packed_values_;
  Area scores_;
  Area mask_row_;
  Area results_;
};

class AttentionKernel : public Kernel {
 public:
  AttentionKernel(const sdk::Region& region, const ir::Node& anchor, int64_t most_keys)
      : Kernel(region), anchor_(anchor), epilogue_(graph_, anchor, 3), most_keys_(most_keys) {
    operands_.push_back(Operand::along(graph_, anchor.inputs[0], 3));
    for (size_t i = 1; i < anchor.inputs.size(); ++i) {
      operands_.push_back(Operand::any(graph_, anchor.inputs[i]));
    }
  }

  void plan(Schedule& schedule) const override {
    schedule.add(Runner(schedule, graph_, anchor_, operands_, epilogue_, most_keys_));
  }

 private:
  const ir::Node& anchor_;
  std::vector<Operand> operands_;
  Epilogue epilogue_;
  int64_t most_keys_;
};

}  // namespace

void offer_attention(const sdk::Region& region, const ir::Node& anchor, Offers& offers) {
  for (int64_t keys : {256, 512}) {
    offers.push_back({fmt::format("attention_{}_keys", keys), [&region, &anchor, keys] {
                        return std::make_unique<AttentionKernel>(region, anchor, keys);
                      }});
  }
}

}  // namespace tempra::cpu
