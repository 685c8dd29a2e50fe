// softmax, normalize and prefix_scan. A few rows are computed into the cache, changed there, and
// passed through the epilogue.
#include <cmath>
#include <numeric>
#include <type_traits>

#include "nest.h"
#include "tactics.h"

namespace tempra::cpu {
namespace {

using RowFunction = std::function<void(void* row, int64_t count)>;

template <typename T, bool Sums>
void scan(void* data, int64_t count) {
  auto* row = static_cast<T*>(data);
  std::conditional_t<std::is_integral_v<T>, uint64_t, double> total = Sums ? 0 : 1;
  for (int64_t i = 0; i < count; ++i)
    row[i] = static_cast<T>(Sums ? total += row[i] : total *= row[i]);
}

void softmax(std::span<double> row) {
  double max = *std::max_element(row.begin(), row.end());
  double sum = 0;
  for (double& x : row) sum += x = std::exp(x - max);
  for (double& x : row) x /= sum;
}

void normalize(std::span<double> row, double epsilon, bool center) {
  auto size = static_cast<double>(row.size());
  double mean = center ? std::accumulate(row.begin(), row.end(), 0.0) / size : 0;
  double squares = 0;
  for (double x : row) squares += (x - mean) * (x - mean);
  double deviation = std::sqrt(squares / size + epsilon);
  for (double& x : row) x = (x - mean) / deviation;
}

RowFunction row_function(const ir::Node& anchor, DType dtype) {
  if (anchor.op == ir::Op::prefix_scan) {
    bool sums = anchor.reduction() == ir::Reduction::sum;
    return with_wide(
        dtype, [&]<typename T>(T) { return RowFunction(sums ? scan<T, true> : scan<T, false>); });
  }
  bool is_softmax = anchor.op == ir::Op::softmax;
  double epsilon = is_softmax ? 0 : anchor.real("epsilon");
  bool center = !is_softmax && anchor.integer("center") != 0;
  if (dtype == DType::float64) {
    return [=](void* data, int64_t count) {
      std::span row(static_cast<double*>(data), count);
      is_softmax ? softmax(row) : normalize(row, epsilon, center);
    };
  }
  return [=](void* data, int64_t count) {
    auto* row = static_cast<float*>(data);
    if (is_softmax) return simd().softmax(row, count);
    simd().normalize(row, count, static_cast<float>(epsilon), center);
  };
}

class RowsKernel : public Kernel {
 public:
  RowsKernel(const sdk::Region& region, const ir::Node& anchor)
      : Kernel(region),
        program_(sdk::lower_fold({graph_}, anchor, {result()}).value()),
        dtype_(graph_.dtype(anchor.output())),
        change_(row_function(anchor, dtype_)),
        wrap_(find_wrap(dtype_)) {
    for (int k = 0; k < std::ssize(program_.loops); ++k) {
      (program_.loops[k].folded ? sweep_.columns : sweep_.rows).push_back(k);
    }
  }

  void plan(Schedule& schedule) const override {
    Nest before(schedule, program_, sweep_, program_.instructions[program_.anchor].operands[0]);
    Nest after(schedule, program_, sweep_);
    int64_t length = after.columns();
    int64_t capacity = std::max(length, Nest::kBlock);
    auto size = static_cast<int64_t>(dtype_size(wide(dtype_)));
    Area area = schedule.reserve_for_each_thread(capacity * size);
    int64_t tasks = std::min(schedule.tasks_for_terms(after.rows() * length), after.rows());
    DType dtype = graph_.dtype(result());
    schedule.add([=, this](const Launch& launch) {
      launch.parallel(tasks, [&](int64_t task, int member) {
        Part own(after.rows(), tasks, task);
        Strided tile = {launch.at(area, member), length};
        for (int64_t done = 0; done < own.size; done += capacity / length) {
          Rect rect = {own.begin + done, std::min(capacity / length, own.size - done), 0, length};
          before.evaluate(launch, member, rect, tile);
          for (int64_t i = 0; i < rect.rows; ++i)
            change_(advance(tile.data, i * length, size), length);
          if (wrap_ != nullptr) wrap_(&tile, tile, rect.rows, length);
          after.store(launch, member, rect, launch.output, dtype, tile);
        }
      });
    });
  }

 private:
  sdk::LoopProgram program_;
  DType dtype_;
  RowFunction change_;
  MapFunction wrap_;
  Sweep sweep_;
};

}  // namespace

void offer_rows(const sdk::Region& region, const ir::Node& anchor, Offers& offers) {
  offers.push_back({"rows", [&] { return std::make_unique<RowsKernel>(region, anchor); }});
}

}  // namespace tempra::cpu
