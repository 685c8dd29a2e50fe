// The arithmetic that the quantized operators share. Scales and zero points broadcast.
#pragma once

#include <optional>

#include "onnx/call.h"

namespace tempra::onnx {

using Optional = std::optional<Value>;

Optional optional_input(const Call& c, size_t input);

/// A storage type in its carrier; any other as it is.
Value decoded(Value x);
/// A float, held to the finite range of an integer or storage type. NaN stays NaN.
Value clamped(Value x, DType range);

/// (x - zero) * scale, in the scale's dtype.
Value dequantize(Value x, Value scale, const Optional& zero);
/// A number of quantization steps, which is rounded for an integer type, moved by the zero point
/// and saturated.
Value quantize_steps(Value steps, const Optional& zero, DType dtype, bool saturate = true);
/// With the zero point's dtype, or else `otherwise`.
Value quantize(Value x, Value scale, const Optional& zero, DType otherwise);

/// Smaller matrices of weights are not worth keeping packed.
constexpr int64_t kLeastPacked = 1024;

/// The matrix that these constants stand for, as ir::Op::unpack has them.
Value packed_matrix(Value codes, Value scales, Value zeros, int64_t bits, int64_t block,
                    DType dtype);
/// DequantizeLinear of constant weights by way of a packed matrix; nothing where they suit none.
Optional dequantize_packed(Value x, Value scale, const Optional& zero, int64_t axis, int64_t block,
                           DType dtype);

struct Quantized {
  Value data;
  Value scale;
  Value zero;
};

/// As uint8, with one scale and zero point that span the elements and 0.
Quantized quantize_dynamically(Value x);

/// x - zero, as int32, or as float32 for the small floats. A product of these is exact.
Value centered(Value x, const Optional& zero);
/// centered(a) times centered(b), as MatMul multiplies. A list of zero points has one for each row
/// of `a` or each column of `b`.
Value integer_product(Call& c, Value a, const Optional& a_zero, Value b, const Optional& b_zero);

/// A scale or zero point of a product's operand, shaped to broadcast: one element is a scalar, and
/// a list for the left operand is a column.
Value for_left(Value parameter);
Value for_right(Value parameter);

}  // namespace tempra::onnx
