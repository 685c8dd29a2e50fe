#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "engine.h"
#include "ir/binary.h"
#include "ir/builder.h"
#include "onnx/import.h"
#include "reference/evaluate.h"

namespace tempra {
namespace {

DType wide(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }

Tensor widen(const Tensor& tensor) {
  if (!is_half(tensor.dtype())) return tensor;
  Tensor result(DType::float32, tensor.shape());
  for (int64_t i = 0; i < tensor.size(); ++i) set_double(result, i, get_double(tensor, i));
  return result;
}

/// The region with float32 in place of the 16-bit types.
ir::Graph widen(const ir::Graph& region) {
  ir::Builder builder(region.symbols);
  std::vector<ir::ValueId> inputs;
  for (ir::ValueId input : region.inputs) {
    inputs.push_back(builder.input({wide(region.dtype(input)), region.shape(input)}));
  }
  auto rule =
      [](ir::Builder& into, const ir::Graph& source, const ir::Node& node,
         const std::vector<ir::ValueId>& operands) -> std::optional<std::vector<ir::ValueId>> {
    if (node.op == ir::Op::constant) return {{into.constant(widen(node.tensor()))}};
    if (!node.is(ir::Opcode::cast)) return std::nullopt;
    return {{into.cast(operands[0], wide(source.dtype(node.output())))}};
  };
  for (ir::ValueId output : ir::inline_graph(builder, region, inputs, rule)) builder.output(output);
  return std::move(builder).finish();
}

double tolerance_of(const plan::Plan& plan) {
  double most = 0;
  for (const plan::Kernel& kernel : plan.kernels) {
    const std::string& precision = kernel.precision;
    if (precision == "fp64") most = std::max(most, 1e-6);
    if (precision == "fp32") most = std::max(most, 1e-4);
    if (precision == "fp16" || precision == "tf32") most = std::max(most, 5e-3);
    if (precision == "bf16") most = std::max(most, 4e-2);
  }
  return most;
}

/// Follows a run with the reference evaluator, layer by layer and on its own results, so that
/// errors add up in the engine alone.
class DriftFinder {
 public:
  DriftFinder(const plan::Plan& plan, CheckReport& report) : plan_(plan), report_(report) {
    for (const plan::Step* layer : plan.layers()) {
      for (plan::ValueId input : layer->inputs) last_reader_[plan.root(input)] = layer;
    }
  }

  void observe(const plan::Step& layer, const ir::Ints& symbols,
               const std::function<Tensor(plan::ValueId)>& read) {
    if (report_.first_drift) return;
    std::vector<Tensor> inputs;
    for (plan::ValueId input : layer.inputs) {
      auto known = expected_.find(plan_.root(input));
      ir::Ints shape = evaluate(plan_.values[input].type.shape, symbols);
      inputs.push_back(known == expected_.end() || element_count(shape) != known->second.size()
                           ? widen(read(input))
                           : Tensor::view(known->second.data(), known->second.dtype(), shape));
    }
    ir::Ints own;
    for (int id : layer.symbols) own.push_back(symbols[id]);
    ir::Graph region = widen(ir::from_binary(plan_.kernels[layer.kernel].region));
    std::vector<Tensor> results = reference::evaluate(region, inputs, own);
    for (size_t i = 0; i < results.size() && !report_.first_drift; ++i) {
      double error = relative_error(widen(read(layer.outputs[i])), results[i]);
      if (!(error <= report_.tolerance)) report_.first_drift = {layer.name, error};
      expected_[layer.outputs[i]] = copy_to(results[i], {});  // It may lie in one of the inputs.
    }
    for (plan::ValueId input : layer.inputs) {
      if (last_reader_[plan_.root(input)] == &layer) expected_.erase(plan_.root(input));
    }
  }

 private:
  const plan::Plan& plan_;
  CheckReport& report_;
  std::map<plan::ValueId, const plan::Step*> last_reader_;
  std::map<plan::ValueId, Tensor> expected_;
};

CheckReport check_model(const std::filesystem::path& model, const BuildOptions& options,
                        const TensorMap& given) {
  ir::Graph graph;
  auto built = api::build_engine(
      [&](const onnx::ImportOptions& how) { return graph = onnx::import_file(model, how); },
      options, quote(model.filename().string()));
  TensorMap inputs = given.empty() ? sample_inputs(built->inputs) : TensorMap();
  for (const auto& [name, tensor] : given) inputs.emplace(name, copy_to(tensor, {}));
  // Once, so that the engine and the reference draw the same random numbers.
  if (built->ports) inputs = built->ports->pack(inputs);

  CheckReport report{tolerance_of(built->engine->plan()), {}, {}};
  runtime::Context context(built->engine);
  TensorMap found = context.run(inputs);
  std::vector<Tensor> arguments;
  for (const std::string& name : graph.input_names) arguments.push_back(inputs.at(name));
  std::vector<Tensor> expected = reference::evaluate(graph, arguments);
  size_t next = 0;
  for (size_t output = 0; output < built->outputs.size(); ++output) {
    TensorError& worst = report.outputs.emplace_back(TensorError{built->outputs[output].name});
    int parts = built->ports ? built->file.model->ports.outputs[output].parts : 1;
    for (; parts-- > 0; ++next) {
      const Tensor& part = found.at(graph.output_names[next]);
      bool alike = part.shape() == expected[next].shape();
      double error = alike ? relative_error(part, expected[next]) : INFINITY;
      if (!(error <= worst.error)) worst.error = error;
    }
  }

  DriftFinder finder(built->engine->plan(), report);
  context.run(inputs, [&](const auto&... seen) { finder.observe(seen...); });
  return report;
}

}  // namespace

CheckReport check(const std::filesystem::path& model, const BuildOptions& options,
                  const TensorMap& inputs) {
  return api::guarded([&] { return check_model(model, options, inputs); });
}

}  // namespace tempra
