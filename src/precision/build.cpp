#include "precision/build.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "precision/search.h"
#include "precision/speed.h"

namespace tempra::precision {
namespace {

void expect_one_of(const std::string& precision, std::initializer_list<std::string_view> names,
                   std::string_view what) {
  if (std::ranges::count(names, precision) > 0) return;
  fail(ErrorCode::invalid_argument, "expected one of {} as {}, found {}", join(names, ", "), what,
       quote(precision));
}

/// The float type that most of the model's values have.
std::string own_precision(const ir::Graph& graph) {
  std::map<DType, int> counts = {{DType::float32, 0}};
  for (const ir::Value& value : graph.values) {
    if (is_float(value.type.dtype)) ++counts[value.type.dtype];
  }
  return plan::precision_name(
      std::ranges::max_element(counts, {}, [](const auto& it) { return it.second; })->first);
}

bool is_quantized_already(const ir::Graph& graph) {
  return ir::any_node(graph, [](const ir::Graph& inner, const ir::Node& node) {
    return node.op == ir::Op::unpack ||
           (node.is(ir::Opcode::cast) && inner.dtype(node.inputs[0]) != DType::boolean &&
            dtype_size(inner.dtype(node.inputs[0])) == 1 && is_float(inner.dtype(node.output())) &&
            inner.producer(node.inputs[0]) != nullptr);
  });
}

/// Calibrates, and gives the samples that were held back from that.
Samples learn_ranges(Workshop& workshop, const plan::Model& imported, const BuildOptions& options,
                     const Pack& pack) {
  bool loads = !options.calibration.empty();
  Samples samples;
  Samples held;
  if (options.precision == "auto" && !loads) {
    std::tie(samples, held) = split_samples(imported.inputs(), options.samples);
  } else {
    (loads ? held : samples) = fit_samples(imported.inputs(), options.samples);
  }
  for (Samples* part : {&samples, &held}) std::ranges::transform(*part, part->begin(), pack);
  if (loads) {
    workshop.calibration = load_calibration(workshop.graph(), options.calibration);
  } else {
    log_line(Severity::info, "calibrating on {} run{}", samples.size(),
             samples.size() == 1 ? "" : "s");
    workshop.calibrate(samples);
  }
  if (!options.save_calibration.empty())
    save_calibration(workshop.calibration, workshop.graph(), options.save_calibration);
  auto has_subgraphs = [](const ir::Node& node) {
    return node.op == ir::Op::if_ || node.op == ir::Op::while_;
  };
  if (std::ranges::any_of(workshop.graph().nodes, has_subgraphs)) {
    log_line(Severity::warning,
             "calibration does not see into branches and loops: their layers are neither quantized "
             "nor checked for overflow");
  }
  return held;
}

void finish(plan::Model& model, const plan::Model& imported, builder::Origin& origin) {
  origin.architecture = builder::architecture_of(imported.graph);
  model.origin = origin.text();
  model.ports = imported.ports;
}

}  // namespace

void check_options(const BuildOptions& options) {
  if (!options.precision.empty()) {
    expect_one_of(options.precision,
                  {"fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "auto"}, "the precision");
  }
  for (const LayerPrecision& layer : options.layer_precisions) {
    expect_one_of(layer.precision, {"fp64", "fp32", "fp16", "bf16", "fp8", "int8"},
                  "the precision of " + quote(layer.pattern));
  }
  auto expect = [](bool holds, std::string_view message) {
    if (!holds) fail(ErrorCode::invalid_argument, "{}", message);
  };
  bool searches = options.precision == "auto";
  bool has_samples = !options.samples.empty();
  expect(!searches || (options.tolerance > 0 && std::isfinite(options.tolerance)),
         "the precision auto needs a tolerance above zero, such as --tolerance 1e-2");
  expect(searches || options.tolerance == 0, "a tolerance is for the precision auto");
  expect(!searches || has_samples,
         "the precision auto needs sample inputs to measure its error on: give --calibration");
  expect(searches || !has_samples || options.calibration.empty(),
         "expected samples or a saved calibration; only the precision auto takes both");
  expect(options.save_calibration.empty() || has_samples || !options.calibration.empty(),
         "there is no calibration to save without sample inputs: give --calibration");
}

plan::EngineFile build(const plan::Model& imported, const BuildOptions& options, const Pack& pack,
                       device::Device& device, const builder::Tuning& tuning) {
  builder::Optimizer optimizer(imported.graph);
  ir::Graph graph = optimizer.simplified();
  Recipe recipe{options.precision};
  apply_patterns(options.layer_precisions, graph, recipe);
  Workshop workshop(optimizer, std::move(graph), device, tuning);
  if (is_8_bit(recipe.base)) recipe.base = workshop.is_fast_in("fp16") ? "fp16" : "fp32";
  if (recipe.base.empty() && !options.layer_precisions.empty())
    recipe.base = own_precision(workshop.graph());
  recipe.boost = config::is_on("precision_boost") && recipe.base.ends_with("16");

  builder::Origin origin{options};
  origin.requested = options.precision;
  origin.calibrated = !options.samples.empty() || !options.calibration.empty();
  Samples held;
  if (origin.calibrated) {
    held = learn_ranges(workshop, imported, options, pack);
  } else if ((is_8_bit(options.precision) && !is_quantized_already(imported.graph)) ||
             std::ranges::any_of(options.layer_precisions, is_8_bit, &LayerPrecision::precision)) {
    fail(ErrorCode::invalid_argument,
         "int8 and fp8 need scales, and the model has none of its own: give sample inputs with "
         "--calibration");
  }

  Built built;
  if (options.precision == "auto") {
    std::tie(built, origin.error) = search(workshop, recipe, held, options.tolerance);
  } else {
    guard_ranges(workshop.graph(), workshop.calibration, recipe);
    if (origin.calibrated && is_8_bit(options.precision))
      quantize_all(workshop.graph(), options.precision, recipe);
    built = quantize_where_faster(workshop, recipe).built;
  }
  origin.options.precision = built.recipe.base;
  origin.boost = built.recipe.boost;
  origin.kept = built.recipe.kept(workshop.graph());
  for (const builder::Origin::Kept& kept : origin.kept)
    log_line(Severity::info, "{} stays in {}: {}", quote(kept.name), kept.precision, kept.reason);
  if (origin.error) {
    log_line(Severity::info, "the error on the samples held back is {:.2e}, within {}",
             *origin.error, options.tolerance);
  }
  finish(*built.model, imported, origin);
  return {built.model, {built.plan}};
}

std::shared_ptr<plan::Model> remake(const plan::Model& imported, builder::Origin origin) {
  builder::Optimizer optimizer(imported.graph);
  ir::Graph graph = optimizer.simplified();
  Recipe recipe{origin.options.precision, origin.boost};
  apply_patterns(origin.options.layer_precisions, graph, recipe);
  auto model = optimizer.finish(recipe.mark(std::move(graph), {}), recipe.base, recipe.boost);
  finish(*model, imported, origin);
  return model;
}

}  // namespace tempra::precision
