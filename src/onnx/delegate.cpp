#include "onnx/delegate.h"

#include <string>

#include "onnx/operators.h"
#include "onnx/scope.h"

namespace tempra::onnx {

Results delegate(Call& c, std::string_view type, const std::vector<std::optional<Value>>& inputs,
                 const std::vector<std::string_view>& shared, std::vector<AttributeProto> own,
                 size_t outputs) {
  NodeProto node;
  node.type = type;
  node.outputs.assign(outputs, "result");
  node.attributes = std::move(own);
  for (std::string_view name : shared) {
    const AttributeProto* attribute = c.find(name);
    if (attribute != nullptr) node.attributes.emplace_back(*attribute).name = name;
  }
  std::vector<std::string> names(inputs.size());
  GraphProto empty;
  Scope scope(c.scope, empty);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const std::optional<Value>& input = inputs[i]) {
      names[i] = fmt::format("operand {} of {}", i, type);
      scope.define(names[i], *input);
    }
    node.inputs.emplace_back(names[i]);
  }
  Call call(scope, node);
  Results results = find_lowering(node)->lower(call);
  call.refuse_unread_attributes();
  return results;
}

AttributeProto integer_attribute(std::string_view name, int64_t value) {
  return {.name = name, .ints = {value}};
}

AttributeProto real_attribute(std::string_view name, double value) {
  return {.name = name, .reals = {value}};
}

const std::vector<std::string_view>& convolution_attributes() {
  static const std::vector<std::string_view> names = {"auto_pad",     "dilations", "group",
                                                      "kernel_shape", "pads",      "strides"};
  return names;
}

}  // namespace tempra::onnx
