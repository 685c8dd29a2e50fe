#include "onnx/call.h"

#include <algorithm>

#include "onnx/scope.h"

namespace tempra::onnx {

void unsupported(std::string_view what) {
  fail(ErrorCode::unsupported, "{} is not supported", what);
}

void expect(bool holds, std::string_view expected) {
  if (!holds) fail(ErrorCode::invalid_model, "expected {}", expected);
}

Call::Call(Scope& scope, const NodeProto& node)
    : scope(scope),
      builder(scope.builder()),
      opset(scope.opset()),
      node_(node),
      read_(node.attributes.size()) {}

bool Call::has(size_t input) const {
  return input < node_.inputs.size() && !scope.is_left_out(node_.inputs[input]);
}

Value Call::operator[](size_t input) const {
  Value x = any(input);
  if (x.compound != nullptr) {
    unsupported(fmt::format("anything but a tensor of numbers as input {}", input));
  }
  return x;
}

Value Call::any(size_t input) const {
  if (!has(input)) fail(ErrorCode::invalid_model, "input {} is missing", input);
  return scope.find(node_.inputs[input]);
}

std::vector<Value> Call::inputs() const {
  std::vector<Value> values = {(*this)[0]};
  for (size_t i = 1; i < node_.inputs.size(); ++i) values.push_back((*this)[i]);
  return values;
}

bool Call::wants(size_t output) const {
  return output < node_.outputs.size() && !node_.outputs[output].empty();
}

Ints Call::fixed(size_t input, std::string_view what) const {
  Value x = (*this)[input];
  const Tensor* tensor = builder.graph().constant(x.id);
  if (tensor == nullptr) unsupported(fmt::format("giving {} at run time", what));
  Ints values(tensor->size());
  for (int64_t i = 0; i < tensor->size(); ++i) values[i] = get_integer(*tensor, i);
  return values;
}

Shape Call::numbers(Value x, int64_t lower) const {
  if (!x.size().is_constant() || x.size().value() > FoldingBuilder::kSmall) {
    unsupported(fmt::format("a list of sizes of shape {}", describe(builder, x.shape())));
  }
  x = x.cast(DType::int64);
  if (auto known = builder.known(x.id)) return *known;
  if (x.size() == 0) return {};
  // "To the end" is written as a huge number, which arithmetic on sizes could not hold.
  if (lower < 0) x = maximum(minimum(x, Dim::kUnbounded), -Dim::kUnbounded);
  return builder.bind(x.id, {"", lower, 1, Dim::kUnbounded});
}

std::optional<Ints> Call::ints_or_input(std::string_view name, size_t input) {
  if (find(name) != nullptr) return ints(name);
  if (!has(input)) return std::nullopt;
  return (*this)[input].size() == 0 ? Ints() : fixed(input, name);
}

const AttributeProto* Call::find(std::string_view name) {
  for (size_t i = 0; i < node_.attributes.size(); ++i) {
    if (node_.attributes[i].name != name) continue;
    read_[i] = true;
    return scope.resolve(node_.attributes[i]);
  }
  return nullptr;
}

const AttributeProto& Call::required(std::string_view name) {
  if (const AttributeProto* attribute = find(name)) return *attribute;
  fail(ErrorCode::invalid_model, "attribute {} is missing", name);
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> otherwise) {
  if (otherwise && find(name) == nullptr) return *otherwise;
  expect(required(name).ints.size() == 1, fmt::format("one integer in attribute {}", name));
  return required(name).ints[0];
}

double Call::real(std::string_view name, double otherwise) {
  if (find(name) == nullptr) return otherwise;
  expect(required(name).reals.size() == 1, fmt::format("one float in attribute {}", name));
  return required(name).reals[0];
}

Ints Call::ints(std::string_view name, std::optional<Ints> otherwise) {
  return otherwise && find(name) == nullptr ? *otherwise : required(name).ints;
}

std::vector<double> Call::reals(std::string_view name,
                                std::optional<std::vector<double>> otherwise) {
  return otherwise && find(name) == nullptr ? *otherwise : required(name).reals;
}

std::string_view Call::text(std::string_view name, std::optional<std::string_view> otherwise) {
  return otherwise && find(name) == nullptr ? *otherwise : required(name).text;
}

std::vector<std::string_view> Call::texts(std::string_view name) {
  return find(name) == nullptr ? std::vector<std::string_view>() : required(name).texts;
}

Tensor Call::tensor(std::string_view name) {
  const std::optional<std::string_view>& encoded = required(name).tensor;
  if (!encoded) fail(ErrorCode::invalid_model, "expected a tensor in attribute {}", name);
  return scope.tensors().read(*encoded);
}

size_t Call::choice(std::string_view name, std::initializer_list<std::string_view> options) {
  const AttributeProto* attribute = find(name);
  if (attribute == nullptr || attribute->text.empty()) return 0;
  const auto* found = std::find(options.begin(), options.end(), attribute->text);
  if (found == options.end()) unsupported(fmt::format("{} {}", name, quote(attribute->text)));
  return found - options.begin();
}

const GraphProto& Call::graph(std::string_view name) {
  expect(required(name).graph != nullptr, fmt::format("a graph in attribute {}", name));
  return *required(name).graph;
}

void Call::refuse_unread_attributes() const {
  for (size_t i = 0; i < read_.size(); ++i) {
    if (!read_[i]) unsupported("attribute " + quote(node_.attributes[i].name));
  }
}

}  // namespace tempra::onnx
