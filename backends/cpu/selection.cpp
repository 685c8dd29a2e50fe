// sort, suppress and resample. Each reads dense operands, and writes its own result densely.
#include <bit>
#include <cmath>
#include <type_traits>

#include "operand.h"
#include "tactics.h"

namespace tempra::cpu {
namespace {

/// Loops of this fixed length become vector code.
constexpr int64_t kLanes = 16;

Operand dense(const ir::Graph& graph, ir::ValueId value) {
  const Shape& shape = graph.shape(value);
  auto view = sdk::find_view({graph}, value);
  bool in_place = view && graph.dtype(value) == wide(graph.dtype(value));
  Shape strides = dense_strides(shape);
  for (size_t i = 0; in_place && i < shape.size(); ++i) {
    in_place = shape[i] == 1 || view->strides[i] == strides[i];
  }
  return in_place ? Operand::any(graph, value)
                  : Operand::copied(graph, value, std::max(graph.type(value).rank() - 1, 0));
}

/// Adds a step that calls `body(launch, member, item)` for each item, which costs about `cycles`.
template <typename Body>
void add_items(Schedule& schedule, int64_t items, int64_t cycles, Body body) {
  int64_t tasks = std::min(schedule.tasks_for_terms(items * std::max<int64_t>(cycles, 1)), items);
  schedule.add([=](const Launch& launch) {
    launch.parallel(tasks, [&](int64_t task, int member) {
      Part own(items, tasks, task);
      for (int64_t item = own.begin; item < own.begin + own.size; ++item)
        body(launch, member, item);
    });
  });
}

/// A number that rises with the value. The zeros are equal, and so are the NaNs, above all else.
template <typename T>
uint64_t sort_key(T value) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return UINT64_MAX;
    auto bits = std::bit_cast<uint64_t>(value == 0 ? 0.0 : static_cast<double>(value));
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  } else {
    return static_cast<uint64_t>(value) ^ (std::is_signed_v<T> ? kSign : 0);
  }
}

template <typename T>
void plan_sort(Schedule& schedule, const ir::Graph& graph, const ir::Node& node, const Array& x) {
  using Entry = std::pair<uint64_t, int64_t>;
  const Shape& shape = graph.shape(node.inputs[0]);
  int64_t length = schedule.size(shape.back());
  int64_t pitch = schedule.size(node.dims("count")[0]);
  int64_t count = std::min(pitch, length);
  uint64_t flip = node.integer("descending") != 0 ? UINT64_MAX : 0;
  Area area = schedule.reserve_for_each_thread(length * static_cast<int64_t>(sizeof(Entry)));
  int64_t rows = schedule.size(product(std::span(shape).first(shape.size() - 1)));
  add_items(schedule, rows, 16 * length, [=](const Launch& launch, int member, int64_t row) {
    auto* entries = launch.at<Entry>(area, member);
    const T* values = x.data<T>(launch) + row * length;
    for (int64_t i = 0; i < length; ++i) entries[i] = {sort_key(values[i]) ^ flip, i};
    if (count * 64 < length) {
      std::partial_sort(entries, entries + count, entries + length);
    } else {
      std::nth_element(entries, entries + count, entries + length);
      std::sort(entries, entries + count);
    }
    auto* order = static_cast<int64_t*>(launch.output) + row * pitch;
    for (int64_t i = 0; i < count; ++i) order[i] = entries[i].second;
  });
}

/// Boxes side by side. Zeros are empty ones.
template <typename T>
struct BoxGroup {
  T sides[4][kLanes];

  bool overlap(const T* box, T threshold) const {
    T area = (box[2] - box[0]) * (box[3] - box[1]);
    int hits = 0;
    for (int64_t i = 0; i < kLanes; ++i) {
      T top = sides[0][i], left = sides[1][i], bottom = sides[2][i], right = sides[3][i];
      T height = std::min(T{box[2]}, bottom) - std::max(T{box[0]}, top);
      T width = std::min(T{box[3]}, right) - std::max(T{box[1]}, left);
      T shared = height * width;
      T ratio = shared / (area + (bottom - top) * (right - left) - shared);
      hits += int{height > 0} & int{width > 0} & int{ratio > threshold};
    }
    return hits != 0;
  }
};

template <typename T>
void plan_suppress(Schedule& schedule, const ir::Graph& graph, const ir::Node& node,
                   const std::vector<Array>& in) {
  Ints shape = schedule.sizes(graph.shape(node.inputs[0]));
  int64_t size = shape[1];
  int64_t count = schedule.size(node.dims("count")[0]);
  Area area = schedule.reserve_for_each_thread(divide_up(count, kLanes) *
                                               static_cast<int64_t>(sizeof(BoxGroup<T>)));
  add_items(schedule, shape[0], size * count, [=](const Launch& launch, int member, int64_t row) {
    auto* groups = launch.at<BoxGroup<T>>(area, member);
    auto* places = static_cast<int64_t*>(launch.output) + row * count;
    int64_t length = std::min(in[1].data<int64_t>(launch)[row], size);
    T threshold = *in[2].data<T>(launch);
    int64_t kept = 0;
    for (int64_t i = 0; i < length && kept < count; ++i) {
      const T* box = in[0].data<T>(launch) + (row * size + i) * 4;
      if (std::any_of(groups, groups + divide_up(kept, kLanes),
                      [&](const BoxGroup<T>& group) { return group.overlap(box, threshold); })) {
        continue;
      }
      if (kept % kLanes == 0) groups[kept / kLanes] = {};
      for (int side = 0; side < 4; ++side)
        groups[kept / kLanes].sides[side][kept % kLanes] = box[side];
      places[kept++] = i;
    }
    std::fill(places + kept, places + count, -1);
  });
}

template <typename T>
struct TapList {
  const int64_t* places;
  const T* weights;
  int64_t size = 0;
  int64_t farthest = 0;

  TapList(const Launch& launch, const Array& all_places, const Array& all_weights, int64_t list,
          int64_t room)
      : places(all_places.data<int64_t>(launch) + list * room),
        weights(all_weights.data<T>(launch) + list * room) {
    for (; size < room && places[size] >= 0; ++size) farthest = std::max(farthest, places[size]);
  }
};

/// Folds `Count` neighbouring columns of the table, over lists that are not empty.
template <int64_t Count, bool Sums, typename T>
void fold_columns(const T* table, int64_t width, const TapList<T>& down, const TapList<T>& across,
                  T* to) {
  T totals[Count];
  std::fill_n(totals, Count, Sums ? 0 : -std::numeric_limits<T>::infinity());
  for (int64_t i = 0; i < down.size; ++i) {
    for (int64_t j = 0; j < across.size; ++j) {
      const T* row = table + (down.places[i] + across.places[j]) * width;
      T weight = down.weights[i] * across.weights[j];
#pragma GCC unroll 8
      for (int64_t c = 0; c < Count; ++c) {
        T term = weight * row[c];
        T total = totals[c];
        totals[c] = Sums                                               ? total + term
                    : (int{term > total} | int{std::isnan(term)}) != 0 ? term
                                                                       : total;
      }
    }
  }
  std::copy_n(totals, Count, to);
}

template <bool Sums, typename T>
void fold_rows(const T* table, int64_t width, const TapList<T>& down, const TapList<T>& across,
               T* to) {
  int64_t c = 0;
  for (; c + 32 <= width; c += 32) fold_columns<32, Sums>(table + c, width, down, across, to + c);
  for (; c + 4 <= width; c += 4) fold_columns<4, Sums>(table + c, width, down, across, to + c);
  for (; c < width; ++c) fold_columns<1, Sums>(table + c, width, down, across, to + c);
}

template <typename T>
void plan_resample(Schedule& schedule, const ir::Graph& graph, const ir::Node& node,
                   const std::vector<Array>& in) {
  Ints shape = schedule.sizes(graph.shape(node.output()));
  int64_t rows = schedule.size(graph.shape(node.inputs[0])[0]);
  int64_t down_room = schedule.size(graph.shape(node.inputs[1])[2]);
  int64_t across_room = schedule.size(graph.shape(node.inputs[2])[2]);
  int64_t columns = shape[2];
  int64_t width = shape[3];
  DType dtype = graph.dtype(node.output());
  auto size = static_cast<int64_t>(dtype_size(dtype));
  auto fold = node.reduction() == ir::Reduction::sum ? fold_rows<true, T> : fold_rows<false, T>;
  Area area = schedule.reserve_for_each_thread(width * static_cast<int64_t>(sizeof(T)));
  add_items(schedule, shape[0] * shape[1], columns * width * down_room * across_room,
            [=](const Launch& launch, int member, int64_t line) {
              TapList<T> down(launch, in[1], in[3], line, down_room);
              for (int64_t column = 0; column < columns; ++column) {
                TapList<T> across(launch, in[2], in[4], line / shape[1] * columns + column,
                                  across_room);
                void* to = advance(launch.output, (line * columns + column) * width, size);
                T* totals = is_half(dtype) ? launch.at<T>(area, member) : static_cast<T*>(to);
                bool any = down.size > 0 && across.size > 0;
                if (any && down.farthest < rows - across.farthest) {
                  fold(in[0].data<T>(launch), width, down, across, totals);
                } else {
                  if (any) launch.report_bad_index();
                  std::fill_n(totals, width, 0);
                }
                if (totals != to) store(dtype, {totals}, {to}, 1, width);
              }
            });
}

class SelectionKernel : public Kernel {
 public:
  SelectionKernel(const sdk::Region& region, const ir::Node& anchor)
      : Kernel(region), anchor_(anchor) {
    for (ir::ValueId input : anchor.inputs) operands_.push_back(dense(graph_, input));
  }

  void plan(Schedule& schedule) const override {
    std::vector<Array> in;
    for (const Operand& operand : operands_) in.push_back(operand.bind(schedule));
    with_wide(in[0].dtype, [&]<typename T>(T) {
      if (anchor_.op == ir::Op::sort) plan_sort<T>(schedule, graph_, anchor_, in[0]);
      if constexpr (std::is_floating_point_v<T>) {
        if (anchor_.op == ir::Op::suppress) plan_suppress<T>(schedule, graph_, anchor_, in);
        if (anchor_.op == ir::Op::resample) plan_resample<T>(schedule, graph_, anchor_, in);
      }
    });
  }

 private:
  const ir::Node& anchor_;
  std::vector<Operand> operands_;
};

}  // namespace

void offer_selection(const sdk::Region& region, const ir::Node& anchor, Offers& offers) {
  offers.push_back({std::string(anchor.name()),
                    [&] { return std::make_unique<SelectionKernel>(region, anchor); }});
}

}  // namespace tempra::cpu
