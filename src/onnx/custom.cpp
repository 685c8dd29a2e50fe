#include "onnx/custom.h"

#include <algorithm>

#include "calls/custom.h"
#include "calls/function.h"
#include "onnx/scope.h"

namespace tempra::onnx {
namespace {

Values add_call(FoldingBuilder& builder, ir::Node node, const calls::Settings& settings,
                const Values& inputs, const std::vector<ir::Type>& types) {
  node.set("settings", calls::encode(settings));
  for (const Value& input : inputs) node.inputs.push_back(input.id);
  Values results;
  for (ir::ValueId id : builder.add(std::move(node), types)) results.push_back({&builder, id});
  return results;
}

/// The latest version that the model's opset for the domain has.
int64_t choose_version(const ModelProto& model, const NodeProto& node) {
  auto opset = model.opsets.find(node.domain);
  expect(opset != model.opsets.end(), "an opset version for the domain " + quote(node.domain));
  Ints versions = calls::registered_versions(node.full_type());
  auto after = std::upper_bound(versions.begin(), versions.end(), opset->second);
  if (after == versions.begin()) {
    fail(ErrorCode::unsupported, "the model uses opset {} of {}, but only version {} is registered",
         opset->second, quote(node.domain), join(versions, " and "));
  }
  return after[-1];
}

}  // namespace

bool is_custom(const NodeProto& node) {
  return !node.domain.empty() && node.type.find('.') == std::string_view::npos &&
         !calls::registered_versions(node.full_type()).empty();
}

Values lower_custom(Call& c) {
  const NodeProto& node = c.node();
  calls::Settings settings;
  for (const AttributeProto& named : node.attributes) {
    const AttributeProto* given = c.find(named.name);
    if (given == nullptr) continue;
    if (given->tensor || given->graph || given->type) {
      unsupported(fmt::format("attribute {}, of neither numbers nor strings,", quote(named.name)));
    }
    calls::Setting& setting = settings[std::string(named.name)];
    setting = {given->ints, given->reals, {given->texts.begin(), given->texts.end()}};
    if (given->text.data() != nullptr) setting.texts.emplace_back(given->text);
  }
  size_t count = node.inputs.size();
  while (count > 0 && !c.has(count - 1)) --count;
  Values inputs;
  std::vector<ir::Type> types;
  for (size_t i = 0; i < count; ++i) types.push_back(c.builder.type(inputs.emplace_back(c[i]).id));

  int64_t version = choose_version(c.scope.session().model, node);
  std::string shapes = join(inputs, ", ", [&](Value x) { return describe(c.builder, x.shape()); });
  auto require = [&](const Dim& zero) {
    c.builder.require(zero, "the operator does not take inputs of the shapes " + shapes);
  };
  types = calls::Custom(node.full_type(), version, "", settings)
              .infer(types, c.output_count(), require);
  for (const ir::Type& type : types) require_sizes(c.builder, type.shape, "a size is negative");
  ir::Node call{
      ir::Op::call, Opcode::cast, {}, {{"callee", node.full_type()}, {"version", version}}};
  return add_call(c.builder, call, settings, inputs, types);
}

Values call_built_in(std::string_view callee, const calls::Settings& settings, const Values& inputs,
                     const std::vector<ir::Type>& results, bool on_strings) {
  calls::make_built_in(callee, 1, settings);  // Bad settings fail the build, and not the run.
  ir::Node call{ir::Op::call};
  call.set("callee", std::string(callee));
  call.set("version", int64_t{1});
  if (on_strings) call.set("strings", int64_t{1});
  return add_call(*inputs.at(0).builder, call, settings, inputs, results);
}

}  // namespace tempra::onnx
