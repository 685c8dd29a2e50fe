#include "backends/trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "base/random.h"
#include "reference/evaluate.h"

namespace tempra::test {
namespace {

Range default_range(DType dtype) {
  if (dtype == DType::boolean) return {0, 1};
  if (is_float(dtype)) return {-1, 1};
  return is_unsigned(dtype) ? Range{0, 40} : Range{-20, 20};
}

Tensor random_input(DType dtype, const ir::Ints& shape, Range range, uint64_t seed) {
  Tensor uniform(DType::float32, shape);
  fill_random(uniform, seed);
  Tensor result(dtype, shape);
  bool real = is_float(dtype) || dtype == DType::float8_e4m3fn;
  for (int64_t i = 0; i < result.size(); ++i) {
    double share = (uniform.data<float>()[i] + 1.0) / 2;
    double value = range.low + share * (range.high - range.low + (real ? 0 : 1));
    set_double(result, i, real ? value : std::floor(value));
  }
  return result;
}

/// The error allowed in an element, as a share of its size plus the output's typical size. It
/// follows the narrowest float in the region; sums may be taken in any order.
double tolerance_of(const Case& test, const ir::Graph& graph) {
  bool sums = std::any_of(graph.nodes.begin(), graph.nodes.end(),
                          [](const ir::Node& node) { return node.op >= ir::Op::scatter; });
  double tolerance = test.tf32 ? 4e-3 : 1e-12;
  for (const ir::Value& value : graph.values) {
    DType dtype = value.type.dtype;
    if (dtype == DType::float32) tolerance = std::max(tolerance, sums ? 5e-5 : 2e-6);
    if (dtype == DType::float16) tolerance = std::max(tolerance, sums ? 1e-2 : 3e-3);
    if (dtype == DType::bfloat16) tolerance = std::max(tolerance, sums ? 6e-2 : 2e-2);
  }
  return tolerance;
}

double root_mean_square(const Tensor& tensor) {
  double sum = 0;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    double value = get_double(tensor, i);
    if (std::isfinite(value)) sum += value * value;
  }
  return std::sqrt(sum / static_cast<double>(tensor.size()));
}

std::string place(int64_t index, const ir::Ints& shape) {
  ir::Ints coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    coordinates[axis] = index % shape[axis];
  }
  return shape_text(coordinates);
}

}  // namespace

Trial::Trial(const Case& test, const ir::Graph& graph, ir::Ints values)
    : symbols(std::move(values)),
      tolerance_(tolerance_of(test, graph)),
      encodes_(test.text.find("encodes=") != std::string::npos) {
  for (int i = 0; i < static_cast<int>(graph.inputs.size()); ++i) {
    const ir::Type& type = graph.type(graph.inputs[i]);
    Range range = test.ranges.contains(i) ? test.ranges.at(i) : default_range(type.dtype);
    inputs.push_back(random_input(type.dtype, evaluate(type.shape, symbols), range, i));
  }
  if (test.edit) test.edit(inputs);
  if (!test.faults) expected = reference::evaluate(graph, inputs, symbols);
  for (size_t i = expected.size(); i < graph.outputs.size(); ++i) {
    const ir::Type& output = graph.type(graph.outputs[i]);
    expected.emplace_back(output.dtype, evaluate(output.shape, symbols));
  }
}

void Trial::judge(const std::vector<std::string>& outputs) const {
  for (size_t i = 0; i < expected.size(); ++i) judge(outputs[i], expected[i]);
}

void Trial::judge(std::string_view output, const Tensor& wanted) const {
  Tensor found(wanted.dtype(), wanted.shape());
  std::memcpy(found.data(), output.data(), found.byte_size());
  bool real = is_float(found.dtype()) || (encodes_ && !is_integer(found.dtype()));
  double typical = root_mean_square(wanted);
  int64_t wrong = 0;
  // A value that is nearly halfway may take the next code. Rounding the wrong way moves half.
  int64_t tips_left = encodes_ && dtype_size(found.dtype()) == 1 ? found.size() / 16 : 0;
  std::string examples;
  for (int64_t i = 0; i < found.size(); ++i) {
    double a = get_double(found, i);
    double b = get_double(wanted, i);
    bool right = !real               ? get_integer(found, i) == get_integer(wanted, i)
                 : !std::isfinite(b) ? a == b || (std::isnan(a) && std::isnan(b))
                                     : std::abs(a - b) <= tolerance_ * (std::abs(b) + typical);
    double step = real ? std::max(std::abs(a), std::abs(b)) / 8 + tolerance_ * typical : 1;
    if (!right && std::abs(a - b) <= step) right = tips_left-- > 0;
    if (!right && ++wrong <= 4) {
      examples += fmt::format("\n  {} is {:.9g}, not {:.9g}", place(i, found.shape()), a, b);
    }
  }
  if (wrong > 0) {
    fail(ErrorCode::internal, "{} of the {} elements of {} are wrong (relative error {:.2g}){}",
         wrong, found.size(), shape_text(found.shape()), relative_error(found, wanted), examples);
  }
}

}  // namespace tempra::test
