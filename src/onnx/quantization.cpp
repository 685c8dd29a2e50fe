#include "onnx/quantization.h"

#include "base/storage_types.h"
#include "onnx/delegate.h"

namespace tempra::onnx {

Optional optional_input(const Call& c, size_t input) {
  return c.has(input) ? Optional(c[input]) : std::nullopt;
}

Value decoded(Value x) { return x.cast(carrier(x.dtype())); }

Value clamped(Value x, DType range) {
  return minimum(maximum(x, lowest_value(range)), highest_value(range));
}

Value dequantize(Value x, Value scale, const Optional& zero) {
  Value factor = scale.wide();
  Value steps = x.cast(factor.dtype());
  if (zero) steps = steps - zero->cast(factor.dtype());
  return (steps * factor).expect(x.shape()).cast(scale.dtype());
}

Value quantize_steps(Value steps, const Optional& zero, DType dtype, bool saturate) {
  expect(!is_float(dtype) && dtype != DType::boolean, "a quantized type");
  bool whole = is_integer(carrier(dtype));
  Value y = whole ? steps.wide().map(Opcode::round) : steps.wide();
  if (zero) y = (y + zero->cast(y.dtype())).expect(y.shape());
  // A cast to an integer saturates by itself; one to a storage type does not.
  if (is_storage(dtype) && (whole || saturate)) y = clamped(y, dtype);
  return y.cast(dtype);
}

Value quantize(Value x, Value scale, const Optional& zero, DType otherwise) {
  return quantize_steps(x / scale, zero, zero ? zero->dtype() : otherwise);
}

Quantized quantize_dynamically(Value x) {
  Ints axes = axes_between(0, x.rank());
  x = x.wide();
  Value low = minimum(x.reduce(Reduction::min, axes), 0);
  Value span = maximum(x.reduce(Reduction::max, axes), 0) - low;
  Value scale = where(map(Opcode::equal, {span, 0}), 1, span / 255);
  Value zero = quantize_steps(0 - low / scale, {}, DType::uint8);
  return {quantize(x, scale, zero, DType::uint8), scale.reshape({}), zero.reshape({})};
}

Value centered(Value x, const Optional& zero) {
  expect(!is_float(x.dtype()) && (!zero || zero->dtype() == x.dtype()),
         "quantized operands, with zero points of their own types");
  DType work = is_float(carrier(x.dtype())) ? DType::float32 : DType::int32;
  return zero ? (x.cast(work) - zero->cast(work)).expect(x.shape()) : x.cast(work);
}

Value integer_product(Call& c, Value a, const Optional& a_zero, Value b, const Optional& b_zero) {
  a = centered(a, a_zero ? for_left(*a_zero) : a_zero);
  b = centered(b, b_zero ? for_right(*b_zero) : b_zero);
  DType work = a.dtype() == b.dtype() ? a.dtype() : DType::float32;
  return delegate(c, "MatMul", {a.cast(work), b.cast(work)})[0];
}

Value for_left(Value parameter) {
  if (parameter.size() == 1) return parameter.reshape({});
  return parameter.rank() == 1 ? parameter.reshape({parameter.size(), 1}) : parameter;
}

Value for_right(Value parameter) {
  return parameter.size() == 1 ? parameter.reshape({}) : parameter;
}

}  // namespace tempra::onnx
