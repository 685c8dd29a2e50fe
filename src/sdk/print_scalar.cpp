// C expressions for the IR's scalar functions.
#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "base/storage_types.h"
#include "sdk/printer.h"

namespace tempra::sdk {
namespace {

using ir::Opcode;

std::string real_call(Opcode fn, DType dtype, const std::vector<std::string>& x) {
  std::string_view suffix = dtype == DType::float64 ? "_f64" : "_f32";
  auto call = [&](std::string_view name, std::string_view end = "") {
    return fmt::format("{}{}({})", name, end, join(x, ", "));
  };
  switch (fn) {
    case Opcode::neg: return "-" + x[0];
    case Opcode::abs: return call("fabs");
    case Opcode::round: return call("rint");
    case Opcode::sign: return fmt::format("{0} > 0 ? 1 : {0} < 0 ? -1 : {0}", x[0]);
    case Opcode::relu: return fmt::format("max{}({}, 0)", suffix, x[0]);
    case Opcode::add: return x[0] + " + " + x[1];
    case Opcode::sub: return x[0] + " - " + x[1];
    case Opcode::mul: return x[0] + " * " + x[1];
    case Opcode::exp:
    case Opcode::sigmoid:
    case Opcode::softplus:
    case Opcode::gelu:
    case Opcode::gelu_tanh:
    case Opcode::div:
    case Opcode::mod:
    case Opcode::min:
    case Opcode::max: return call(info(fn).name, suffix);
    default: return call(info(fn).name);  // The C library has it under the same name.
  }
}

std::string integer_call(Opcode fn, DType dtype, const std::vector<std::string>& x) {
  // Unsigned arithmetic wraps, as the other back ends do; signed overflow would be undefined.
  std::string wrapping = dtype_size(dtype) == 8 ? "(u64)" : "(u32)";
  auto infix = [&](std::string_view op) {
    return fmt::format("{0}{1} {2} {0}{3}", wrapping, x[0], op, x[1]);
  };
  size_t width = dtype_size(dtype) * 8;
  switch (fn) {
    case Opcode::neg: return fmt::format("0 - {}{}", wrapping, x[0]);
    case Opcode::abs: return fmt::format("{1} < 0 ? 0 - {0}{1} : {0}{1}", wrapping, x[0]);
    case Opcode::sign: return fmt::format("({0} > 0) - ({0} < 0)", x[0]);
    case Opcode::relu: return fmt::format("max({}, 0)", x[0]);
    case Opcode::bit_not: return (dtype == DType::boolean ? "!" : "~") + x[0];
    case Opcode::add: return infix("+");
    case Opcode::sub: return infix("-");
    case Opcode::mul: return infix("*");
    case Opcode::bit_and: return infix("&");
    case Opcode::bit_or: return infix("|");
    case Opcode::bit_xor: return infix("^");
    case Opcode::shift_left: return fmt::format("(u64){} < {} ? {} : 0", x[1], width, infix("<<"));
    case Opcode::shift_right:
      return fmt::format("(u64){1} < {2} ? {0} >> {1} : 0", x[0], x[1], width);
    case Opcode::div:
    case Opcode::mod:
    case Opcode::fmod:
      if (!is_unsigned(dtype)) return fmt::format("{}_signed({}, {})", info(fn).name, x[0], x[1]);
      return fmt::format("{} == 0 ? 0 : {}", x[1], infix(fn == Opcode::div ? "/" : "%"));
    default: return fmt::format("{}({})", info(fn).name, join(x, ", "));
  }
}

/// A cast from a storage type to its carrier, or back.
std::string storage_cast(DType dtype, bool decodes, const std::string& x) {
  if (carrier(dtype) == DType::int32) {
    int mask = (1 << dtype_bits(dtype)) - 1;
    int sign = decodes ? static_cast<int>(-lowest_value(dtype)) : 0;
    return fmt::format("(({0} & {1}) ^ {2}) - {2}", x, mask, sign);
  }
  std::string_view way = decodes ? "from" : "to";
  if (dtype == DType::float8_e8m0fnu) return fmt::format("{}_power_of_two({})", way, x);
  if (dtype == DType::float8_e4m3fn && decodes) return fmt::format("from_e4m3({})", x);
  const Minifloat& f = minifloat(dtype);
  return fmt::format("{}_minifloat({}, {}, {}, {}, {}, {}, {})", way, x, f.mantissa, f.bias, f.sign,
                     f.largest, f.overflow, f.nan);
}

std::string bitcast(DType from, DType to, std::string x) {
  if (is_half(from)) x = fmt::format("to_{}({})", dtype_name(from), x);
  if (from == DType::float32) x = fmt::format("BITS_OF({})", x);
  if (from == DType::float64) x = fmt::format("BITS_OF_DOUBLE({})", x);
  if (is_half(to)) return fmt::format("from_{}((u16){})", dtype_name(to), x);
  if (to == DType::float32) return fmt::format("FLOAT_BITS((u32){})", x);
  if (to == DType::float64) return fmt::format("DOUBLE_BITS({})", x);
  return to == DType::boolean ? x + " != 0" : x;
}

std::string cast(DType from, DType to, const std::string& x) {
  if (is_storage(from) != is_storage(to)) {
    return storage_cast(is_storage(from) ? from : to, is_storage(from), x);
  }
  if (to == DType::boolean) return x + " != 0";
  if (is_half(to)) return fmt::format("from_{0}(to_{0}((float){1}))", dtype_name(to), x);
  if (to == DType::float32 && (from == DType::int8 || from == DType::uint8)) {
    // As the low bits of 2^23, since GPUs convert bytes slowly.
    int zero = from == DType::int8 ? 128 : 0;
    return fmt::format("FLOAT_BITS((u32)(u8){} ^ {:#x}u) - {}", x, 0x4b000000 + zero,
                       literal(to, 0x1p23 + zero));
  }
  if (!is_float(from) || is_float(to)) return x;
  // Saturating, with NaN as 0: C leaves both undefined.
  int bits = static_cast<int>(dtype_size(to)) * 8 - (is_unsigned(to) ? 0 : 1);
  double limit = std::ldexp(1, bits);
  DType wide = from == DType::float64 ? from : DType::float32;
  return fmt::format("{0} != {0} ? 0 : {0} >= {1} ? {2} : {0} <= {3} ? {4} : ({5}){0}", x,
                     literal(wide, limit), literal(to, INFINITY),
                     literal(wide, is_unsigned(to) ? 0 : -limit), literal(to, -INFINITY),
                     register_type(to));
}

}  // namespace

std::string storage_type(DType dtype) {
  if (dtype == DType::float32) return "float";
  if (dtype == DType::float64) return "double";
  bool is_signed = is_integer(dtype) && !is_unsigned(dtype);
  return fmt::format("{}{}", is_signed ? 'i' : 'u', dtype_size(dtype) * 8);
}

std::string register_type(DType dtype) { return is_half(dtype) ? "float" : storage_type(dtype); }

std::string literal(DType dtype, double value) {
  if (dtype == DType::float64)
    return fmt::format("DOUBLE_BITS({:#x})", std::bit_cast<uint64_t>(value));
  if (is_float(dtype)) {
    return fmt::format("FLOAT_BITS({:#x}u)", std::bit_cast<uint32_t>(static_cast<float>(value)));
  }
  Tensor element(dtype, {});
  set_double(element, 0, dtype == DType::boolean && value < 0 ? 0 : value);
  return fmt::format("({}){:#x}", storage_type(dtype),
                     static_cast<uint64_t>(get_integer(element, 0)));
}

std::string scalar_call(Opcode fn, DType from, DType to, const std::vector<std::string>& operands) {
  const auto& x = operands;
  std::string text;
  switch (fn) {
    case Opcode::cast: text = cast(from, to, x[0]); break;
    case Opcode::bitcast: text = bitcast(from, to, x[0]); break;
    case Opcode::select: text = fmt::format("{} ? {} : {}", x[0], x[1], x[2]); break;
    case Opcode::is_nan: text = x[0] + " != " + x[0]; break;
    case Opcode::equal: text = x[0] + " == " + x[1]; break;
    case Opcode::less: text = x[0] + " < " + x[1]; break;
    case Opcode::less_equal: text = x[0] + " <= " + x[1]; break;
    default: text = is_float(from) ? real_call(fn, from, x) : integer_call(fn, from, x);
  }
  return fmt::format("({})({})", register_type(to), text);
}

}  // namespace tempra::sdk
