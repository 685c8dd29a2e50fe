#include "onnx/activation.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "onnx/call.h"

namespace tempra::onnx {
namespace {

template <Opcode fn>
Value plain(Value x, double, double) {
  return x.map(fn);
}

Value clip(Value x, double low, double high) { return minimum(maximum(x, low), high); }
Value elu(Value x, double alpha, double) {
  return where(x < 0, (x.map(Opcode::exp) - 1) * alpha, x);
}

// The defaults are those of ONNX's operators of the same names.
constexpr Activation kActivations[] = {
    {"relu", plain<Opcode::relu>},
    {"sigmoid", plain<Opcode::sigmoid>},
    {"softplus", plain<Opcode::softplus>},
    {"tanh", plain<Opcode::tanh>},
    {"hardswish", [](Value x, double, double) { return x * clip(x / 6 + 0.5, 0, 1); }},
    {"softsign", [](Value x, double, double) { return x / (x.map(Opcode::abs) + 1); }},
    {"elu", elu, 1, {1}},
    {"leakyrelu", [](Value x, double a, double) { return where(x < 0, x * a, x); }, 1, {0.01}},
    {"thresholdedrelu", [](Value x, double a, double) { return where(a < x, x, 0); }, 1, {1}},
    {"affine", [](Value x, double a, double b) { return x * a + b; }, 2, {1, 0}},
    {"clip", clip, 2, {-INFINITY, INFINITY}},
    {"hardsigmoid",
     [](Value x, double a, double b) { return clip(x * a + b, 0, 1); },
     2,
     {0.2, 0.5}},
    {"scaledtanh",
     [](Value x, double a, double b) { return (x * b).map(Opcode::tanh) * a; },
     2,
     {1, 1}},
    {"selu",
     [](Value x, double a, double b) { return elu(x, a, 0) * b; },
     2,
     {1.6732632423543772, 1.0507009873554805}},
};

}  // namespace

Activation Activation::named(std::string_view name) {
  auto same = [](unsigned char given, char known) { return std::tolower(given) == known; };
  for (const Activation& known : kActivations) {
    if (std::equal(name.begin(), name.end(), known.name.begin(), known.name.end(), same)) {
      return known;
    }
  }
  unsupported("the activation " + quote(name));
}

void Activation::take_parameters(std::span<const double>& firsts,
                                 std::span<const double>& seconds) {
  for (size_t i = 0; i < count; ++i) {
    std::span<const double>& list = i == 0 ? firsts : seconds;
    if (list.empty()) continue;
    parameters[i] = list.front();
    list = list.subspan(1);
  }
}

}  // namespace tempra::onnx
