#include "builder/points.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "runtime/executor.h"
#include "runtime/footprint.h"

namespace tempra::builder {
namespace {

using Form = runtime::WeightStore::Form;

constexpr uint64_t kSpareWeightShare = 10;

/// Gives kernels that can stand in for each other one loaded kernel.
void unite_twins(std::vector<LoadedPlan>& points) {
  std::vector<plan::Kernel> all;
  std::vector<std::shared_ptr<const device::Kernel>*> loaded;
  for (LoadedPlan& point : points) {
    all.insert(all.end(), point.plan.kernels.begin(), point.plan.kernels.end());
    for (auto& kernel : point.kernels) loaded.push_back(&kernel);
  }
  std::vector<int> twins = plan::find_twins(all);
  for (size_t i = 0; i < twins.size(); ++i) *loaded[i] = *loaded[twins[i]];
}

/// The forms that its layers need and that are not among `known`.
std::set<Form> new_forms(const LoadedPlan& point, const runtime::WeightStore& store,
                         const std::set<Form>& known) {
  std::set<Form> forms;
  for (const plan::Step* layer : point.plan.layers()) {
    std::vector<int> weights = point.plan.weights_of(*layer);
    for (size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] < 0) continue;
      Form form = store.form(weights, *point.kernels[layer->kernel], i);
      if (!known.contains(form)) forms.insert(std::move(form));
    }
  }
  return forms;
}

void limit_weights(std::vector<LoadedPlan>& points, size_t required,
                   const runtime::WeightStore& store, uint64_t spare_bytes) {
  std::vector<LoadedPlan> kept;
  std::set<Form> forms;
  uint64_t base = 0;
  uint64_t extra = 0;
  for (LoadedPlan& point : points) {
    std::set<Form> more = new_forms(point, store, forms);
    uint64_t bytes = 0;
    for (const Form& form : more) bytes += form.bytes;
    bool optional = kept.size() >= required;
    if (optional && extra + bytes > std::max(spare_bytes, base / kSpareWeightShare)) {
      log_line(Severity::debug, "a point is left out: it packs {} of weights in its own way",
               device::bytes_text(bytes));
      continue;
    }
    (optional ? extra : base) += bytes;
    forms.merge(more);
    kept.push_back(std::move(point));
  }
  points = std::move(kept);
}

bool same_choices(const LoadedPlan& a, const LoadedPlan& b) {
  auto same_value = [](const plan::Value& x, const plan::Value& y) {
    return x.type == y.type && x.weight == y.weight && x.shares == y.shares;
  };
  auto same_step = [&](const plan::Step& x, const plan::Step& y) {
    return std::tie(x.kind, x.inputs, x.outputs, x.symbols) ==
               std::tie(y.kind, y.inputs, y.outputs, y.symbols) &&
           (x.kind != plan::Step::Kind::launch || a.kernels[x.kernel] == b.kernels[y.kernel]);
  };
  auto same = [](const auto& x, const auto& y, auto alike) {
    return std::equal(x.begin(), x.end(), y.begin(), y.end(), alike);
  };
  return same(a.plan.values, b.plan.values, same_value) &&
         same(a.plan.blocks, b.plan.blocks, [&](const plan::Block& x, const plan::Block& y) {
           return x.outputs == y.outputs && same(x.steps, y.steps, same_step);
         });
}

/// Of neighbours that make the same choices, the most wanted stays and reaches as far as any did.
LoadedPlan merge(const std::vector<LoadedPlan>& points, const Dim& work) {
  auto rank = [&](size_t i) {
    const plan::Point& point = points[i].plan.points[0];
    return std::pair(point.profile, work.evaluate(point.symbols.typical()));
  };
  std::vector<size_t> order(points.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return rank(a) < rank(b); });
  std::map<size_t, int64_t> reaches;
  for (auto first = order.begin(); first != order.end();) {
    auto end = std::find_if(first + 1, order.end(), [&](size_t i) {
      return rank(i).first != rank(*first).first || !same_choices(points[i], points[*first]);
    });
    reaches[*std::min_element(first, end)] = rank(*(end - 1)).second;
    first = end;
  }

  LoadedPlan all{{points[0].plan.target}};
  all.plan.work = work;
  for (auto [index, reach] : reaches) {
    std::vector<int> places = all.plan.append(points[index].plan);
    all.plan.points.back().reach = reach;
    all.kernels.resize(all.plan.kernels.size());
    for (size_t i = 0; i < places.size(); ++i) all.kernels[places[i]] = points[index].kernels[i];
  }
  return all;
}

plan::Plan count_memory(const runtime::Engine& engine) {
  plan::Plan plan = engine.plan();
  plan.weight_bytes = engine.weight_bytes();
  plan.buffer_bytes = runtime::most_buffer_bytes(engine);
  runtime::Executor executor(engine);
  plan.arena_bytes = executor.planned_arena();
  for (int i = 0; plan.points.size() > 1 && i < std::ssize(plan.points); ++i) {
    plan::Point& point = plan.points[i];
    point.arena_bytes = executor.arena_at(i, point.symbols.typical());
    plan.arena_bytes = std::max(plan.arena_bytes, point.arena_bytes);
  }
  return plan;
}

}  // namespace

plan::Plan combine_points(std::vector<LoadedPlan> points, size_t required, const Dim& work,
                          const std::shared_ptr<runtime::WeightStore>& weights,
                          const Tuning& options, uint64_t spare_bytes) {
  unite_twins(points);
  limit_weights(points, required, *weights, spare_bytes);
  uint64_t limit = weights->device().allocator().limit();
  if (options.memory_limit > 0) limit = std::min(limit, options.memory_limit);
  std::unique_ptr<runtime::Engine> engine;  // It keeps the weights there for the next try.
  for (;; points.pop_back()) {
    bool last_try = points.size() == required;
    try {
      LoadedPlan all = merge(points, work);
      engine = std::make_unique<runtime::Engine>(std::make_shared<plan::Plan>(std::move(all.plan)),
                                                 weights, options.threads, std::move(all.kernels));
      plan::Plan plan = count_memory(*engine);
      if (last_try || plan.weight_bytes + plan.arena_bytes <= limit) return plan;
    } catch (const Error& error) {
      if (last_try || error.code() != ErrorCode::out_of_memory) throw;
      engine.reset();
    }
    log_line(Severity::debug, "a point is left out: the engine does not fit in {}",
             device::bytes_text(limit));
  }
}

}  // namespace tempra::builder
