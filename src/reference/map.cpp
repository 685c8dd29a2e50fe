#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <type_traits>

#include "base/dtype.h"
#include "base/error.h"
#include "base/storage_types.h"
#include "reference/operators.h"

namespace tempra::reference {
namespace {

using ir::Opcode;

constexpr int64_t kChunk = 512;

/// Some elements of each operand. Results replace those of the first.
template <typename T>
struct Chunk {
  T values[3][kChunk];
  int64_t length = 0;

  template <typename Function>
  void each(Function f) {
    for (int64_t i = 0; i < length; ++i) {
      if constexpr (std::is_invocable_v<Function, T>) {
        values[0][i] = f(values[0][i]);
      } else if constexpr (std::is_invocable_v<Function, T, T>) {
        values[0][i] = f(values[0][i], values[1][i]);
      } else {
        values[0][i] = f(values[0][i], values[1][i], values[2][i]);
      }
    }
  }
};

double gelu_tanh(double x) {
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double floored_mod(double a, double b) {
  double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

void apply_float(Opcode fn, Chunk<double>& c) {
  using T = double;
  switch (fn) {
    case Opcode::neg: return c.each([](T x) { return -x; });
    case Opcode::abs: return c.each([](T x) { return std::fabs(x); });
    case Opcode::floor: return c.each([](T x) { return std::floor(x); });
    case Opcode::ceil: return c.each([](T x) { return std::ceil(x); });
    case Opcode::round: return c.each([](T x) { return std::nearbyint(x); });
    case Opcode::sqrt: return c.each([](T x) { return std::sqrt(x); });
    case Opcode::exp: return c.each([](T x) { return std::exp(x); });
    case Opcode::log: return c.each([](T x) { return std::log(x); });
    case Opcode::sin: return c.each([](T x) { return std::sin(x); });
    case Opcode::cos: return c.each([](T x) { return std::cos(x); });
    case Opcode::tan: return c.each([](T x) { return std::tan(x); });
    case Opcode::asin: return c.each([](T x) { return std::asin(x); });
    case Opcode::acos: return c.each([](T x) { return std::acos(x); });
    case Opcode::atan: return c.each([](T x) { return std::atan(x); });
    case Opcode::sinh: return c.each([](T x) { return std::sinh(x); });
    case Opcode::cosh: return c.each([](T x) { return std::cosh(x); });
    case Opcode::tanh: return c.each([](T x) { return std::tanh(x); });
    case Opcode::asinh: return c.each([](T x) { return std::asinh(x); });
    case Opcode::acosh: return c.each([](T x) { return std::acosh(x); });
    case Opcode::atanh: return c.each([](T x) { return std::atanh(x); });
    case Opcode::erf: return c.each([](T x) { return std::erf(x); });
    case Opcode::sigmoid: return c.each([](T x) { return 1 / (1 + std::exp(-x)); });
    case Opcode::softplus:
      return c.each([](T x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x))); });
    case Opcode::gelu:
      return c.each([](T x) { return 0.5 * x * std::erfc(-x / std::numbers::sqrt2); });
    case Opcode::gelu_tanh: return c.each(gelu_tanh);
    case Opcode::is_nan: return c.each([](T x) { return std::isnan(x); });
    case Opcode::add: return c.each([](T a, T b) { return a + b; });
    case Opcode::sub: return c.each([](T a, T b) { return a - b; });
    case Opcode::mul: return c.each([](T a, T b) { return a * b; });
    case Opcode::div: return c.each([](T a, T b) { return a / b; });
    case Opcode::mod: return c.each(floored_mod);
    case Opcode::fmod: return c.each([](T a, T b) { return std::fmod(a, b); });
    case Opcode::pow: return c.each([](T a, T b) { return std::pow(a, b); });
    case Opcode::min: return c.each([](T a, T b) { return a < b || std::isnan(a) ? a : b; });
    case Opcode::max: return c.each([](T a, T b) { return a > b || std::isnan(a) ? a : b; });
    default: fail(ErrorCode::internal, "{} does not take floats", ir::info(fn).name);
  }
}

template <typename T>
void apply_integer(Opcode fn, Chunk<T>& c, DType dtype) {
  using U = uint64_t;  // Unsigned arithmetic wraps, where signed would be undefined.
  U width = dtype_size(dtype) * 8;
  auto is_minus_one = [](T x) { return std::is_signed_v<T> && x == T(-1); };
  auto rest = [=](T a, T b) { return b == 0 || is_minus_one(b) ? T(0) : a % b; };
  switch (fn) {
    case Opcode::neg: return c.each([](U x) { return -x; });
    case Opcode::abs: return c.each([](T x) { return x > 0 ? U(x) : -U(x); });
    case Opcode::is_nan: return c.each([](T) { return false; });
    case Opcode::bit_not:
      return c.each([=](U x) { return dtype == DType::boolean ? U(x == 0) : ~x; });
    case Opcode::add: return c.each([](U a, U b) { return a + b; });
    case Opcode::sub: return c.each([](U a, U b) { return a - b; });
    case Opcode::mul: return c.each([](U a, U b) { return a * b; });
    case Opcode::div:
      return c.each([=](T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? -U(a) : U(a / b); });
    case Opcode::fmod: return c.each(rest);
    case Opcode::mod:
      return c.each([=](T a, T b) {
        T r = rest(a, b);
        return r != 0 && (r > 0) != (b > 0) ? r + b : r;
      });
    case Opcode::min: return c.each([](T a, T b) { return std::min(a, b); });
    case Opcode::max: return c.each([](T a, T b) { return std::max(a, b); });
    case Opcode::bit_and: return c.each([](U a, U b) { return a & b; });
    case Opcode::bit_or: return c.each([](U a, U b) { return a | b; });
    case Opcode::bit_xor: return c.each([](U a, U b) { return a ^ b; });
    case Opcode::shift_left: return c.each([=](U a, U b) { return b < width ? a << b : 0; });
    case Opcode::shift_right: return c.each([=](T a, U b) { return b < width ? a >> b : 0; });
    case Opcode::wrap_index: return c.each(wrap_index);
    default: fail(ErrorCode::internal, "{} does not take integers", ir::info(fn).name);
  }
}

template <typename T>
void apply(Opcode fn, Chunk<T>& c, DType dtype) {
  switch (fn) {
    case Opcode::cast: return;
    case Opcode::sign:
      return c.each([](T x) { return x > 0 ? T(1) : std::less<T>()(x, 0) ? T(-1) : x; });
    case Opcode::relu: return c.each([](T x) { return x <= 0 ? T(0) : x; });
    case Opcode::equal: return c.each([](T a, T b) { return a == b; });
    case Opcode::less: return c.each([](T a, T b) { return a < b; });
    case Opcode::less_equal: return c.each([](T a, T b) { return a <= b; });
    case Opcode::select: return c.each([](T which, T a, T b) { return which != 0 ? a : b; });
    default:
      if constexpr (std::is_floating_point_v<T>) {
        apply_float(fn, c);
      } else {
        apply_integer(fn, c, dtype);
      }
  }
}

/// A cast between a storage type and its carrier.
void cast_storage(const Tensor& from, const Tensor& to) {
  bool reals = is_float(carrier(from.dtype()));
  if (!is_storage(from.dtype())) {
    int mask = (1 << dtype_bits(to.dtype())) - 1;
    for (int64_t i = 0; i < to.size(); ++i) {
      to.data<uint8_t>()[i] =
          reals ? encode_byte(to.dtype(), from.data<float>()[i]) : from.data<int32_t>()[i] & mask;
    }
    return;
  }
  for (int64_t i = 0; i < to.size(); ++i) {
    float value = decode_byte(from.dtype(), from.data<uint8_t>()[i]);
    if (reals) {
      to.data<float>()[i] = value;
    } else {
      to.data<int32_t>()[i] = static_cast<int32_t>(value);
    }
  }
}

void bitcast(const Tensor& from, const Tensor& to) {
  const auto* bytes = from.data<uint8_t>();
  if (to.dtype() == DType::boolean) {
    std::transform(bytes, bytes + to.size(), to.data<uint8_t>(), [](uint8_t x) { return x != 0; });
  } else {
    std::copy_n(bytes, to.byte_size(), to.data<uint8_t>());
  }
}

}  // namespace

int64_t wrap_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    fail(ErrorCode::invalid_argument, "index {} is out of range for an axis of size {}", index,
         size);
  }
  return index < 0 ? index + size : index;
}

void map(const Call& call) {
  if (call.node.fn == Opcode::bitcast) return bitcast(call.inputs[0], call.result);
  if (call.node.fn == Opcode::cast && call.inputs[0].dtype() != call.result.dtype() &&
      (is_storage(call.inputs[0].dtype()) || is_storage(call.result.dtype()))) {
    return cast_storage(call.inputs[0], call.result);
  }
  const Ints& shape = call.result.shape();
  std::vector<Ints> strides = {strides_of(shape)};
  for (const Tensor& input : call.inputs)
    strides.push_back(strides_of(input.shape(), shape.size()));
  DType dtype = call.inputs.back().dtype();
  with_wide(dtype, [&]<typename T>(T) {
    Chunk<T> chunk;
    for_each_run(shape, strides, kChunk, [&](const Run& run) {
      chunk.length = run.length;
      for (size_t i = 0; i < call.inputs.size(); ++i) {
        load(call.inputs[i], run.offsets[i + 1], run.steps[i + 1], run.length, chunk.values[i]);
      }
      apply(call.node.fn, chunk, dtype);
      store(chunk.values[0], run.length, call.result, run.offsets[0]);
    });
  });
}

}  // namespace tempra::reference
