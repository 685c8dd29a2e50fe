// Vectors of floats, and functions of them.
//
// The polynomials are minimax fits. Against double precision, exp, tanh, erf and sigmoid are within
// 2e-7 of the result's size, and gelu is within 2e-7 of the larger of that and 1.
#pragma once

#include <hwy/highway.h>

#include <cmath>
#include <cstring>

#include "simd.h"

#define TEMPRA_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using V = hn::Vec<Floats>;
using VectorOfInts = hn::Vec<hn::RebindToSigned<Floats>>;
constexpr int kLanes = hn::MaxLanes(Floats());
constexpr bool kHasMasks = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

HWY_INLINE V splat(float x) { return hn::Set(Floats(), x); }
HWY_INLINE V zero() { return hn::Zero(Floats()); }
HWY_INLINE V load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(V x, float* to) { hn::StoreU(x, Floats(), to); }
HWY_INLINE float sum_lanes(V x) { return hn::GetLane(hn::SumOfLanes(Floats(), x)); }
HWY_INLINE float max_lanes(V x) { return hn::GetLane(hn::MaxOfLanes(Floats(), x)); }

/// The first `count` lanes, and zeros. It reads nothing beyond them.
HWY_INLINE V load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  if constexpr (kHasMasks) return hn::MaskedLoad(hn::FirstN(Floats(), count), Floats(), from);
  float lanes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

/// The first `count` lanes of `x`, and `rest` in the others.
HWY_INLINE V keep(V x, int64_t count, V rest) {
  return hn::IfThenElse(hn::FirstN(Floats(), count), x, rest);
}

HWY_INLINE void store(V x, float* to, int64_t count) {
  if (count >= kLanes) return store(x, to);
  if constexpr (HWY_TARGET == HWY_AVX3) {
    return hn::BlendedStore(x, hn::FirstN(Floats(), count), Floats(), to);
  }
  float lanes[kLanes];
  store(x, lanes);
  TEMPRA_UNROLL
  for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    int64_t done = count & -2 * piece;
    if ((count & piece) != 0) std::memcpy(to + done, lanes + done, piece * sizeof(float));
  }
}

// These two keep a NaN in `x`. x86 gives the second operand if either is one.
HWY_INLINE V at_least(V x, V low) {
  return HWY_ARCH_X86 ? hn::Max(low, x) : hn::IfThenElse(x < low, low, x);
}
HWY_INLINE V at_most(V x, V high) {
  return HWY_ARCH_X86 ? hn::Min(high, x) : hn::IfThenElse(x > high, high, x);
}

// These two keep a NaN in either operand.
HWY_INLINE V maximum(V a, V b) { return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b)); }
HWY_INLINE V minimum(V a, V b) { return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b)); }

/// The highest power's coefficient comes first.
template <typename... Rest>
HWY_INLINE V polynomial(V x, float highest, Rest... rest) {
  V result = splat(highest);
  ((result = hn::MulAdd(result, x, splat(rest))), ...);
  return result;
}

/// Adding this rounds a float to an integer, which is then in its low bits with the bias of an
/// exponent.
constexpr float kRounder = 0x1.8p23f + 127;

/// 2^n, given n + kRounder, for n in [-126, 127]. For -127 it is 0.
HWY_INLINE V power_of_two(V rounded) {
  return hn::BitCast(Floats(),
                     hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Floats>(), rounded)));
}

/// e^x / 2^n.
HWY_INLINE V exp_fraction(V x, V n) {
  V r = hn::MulAdd(n, splat(-0.693359375f), x);  // ln 2 in two parts; this product is exact.
  r = hn::MulAdd(n, splat(2.12194440e-4f), r);
  return polynomial(r, 0.00138146686f, 0.00836871658f, 0.0416683853f, 0.166665211f, 0.49999994f,
                    1.f, 1.f);
}

/// For x up to 88. It gives 0 below -87.7.
HWY_INLINE V exp_normal(V x) {
  x = at_least(x, splat(-88.f));
  V rounded = hn::MulAdd(x, splat(1.44269504f), splat(kRounder));
  return exp_fraction(x, rounded - splat(kRounder)) * power_of_two(rounded);
}

HWY_INLINE V exp(V x) {
  x = at_most(at_least(x, splat(-105.f)), splat(89.f));
  V n = hn::MulAdd(x, splat(1.44269504f), splat(kRounder)) - splat(kRounder);
  // Scaling in two halves reaches the subnormals and infinity.
  V half = hn::MulAdd(n, splat(0.5f), splat(kRounder));
  V rest = n - (half - splat(kRounder)) + splat(kRounder);
  return exp_fraction(x, n) * power_of_two(half) * power_of_two(rest);
}

/// For x in [-126, 127].
HWY_INLINE V exp2(V x) {
  V rounded = x + splat(kRounder);
  V fraction = x - (rounded - splat(kRounder));
  return power_of_two(rounded) * polynomial(fraction, 0.00132647716f, 0.00967151392f, 0.0555073358f,
                                            0.240222424f, 0.693147004f, 1.f);
}

HWY_INLINE V sigmoid(V x) {
  V e = exp_normal(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < zero(), e, splat(1)) / (splat(1) + e);
}

HWY_INLINE V tanh(V x) {
  V a = hn::Abs(x);
  V s = a * a;
  V near = hn::MulAdd(
      polynomial(s, -0.00571704144f, 0.0206505843f, -0.0537434965f, 0.133314908f, -0.333332837f),
      s * a, a);
  V far = splat(1) - splat(2) / (exp_normal(at_most(a + a, splat(40))) + splat(1));
  return hn::CopySignToAbs(hn::IfThenElse(a < splat(0.625f), near, far), x);
}

HWY_INLINE V erf(V x) {
  V a = at_most(hn::Abs(x), splat(4));
  V near = hn::MulAdd(polynomial(a * a, 7.88912294e-05f, -0.000802084222f, 0.00518953567f,
                                 -0.0268544443f, 0.112836003f, -0.37612626f, 0.128379166f),
                      a, a);
  V far = splat(1) - exp2(polynomial(a, 0.000236156106f, -0.00394133665f, 0.030298667f,
                                     -0.146306098f, -0.923380971f, -1.62444794f, -0.000875225407f));
  return hn::CopySignToAbs(hn::IfThenElse(a < splat(1), near, far), x);
}

/// relu(x) - |x| Q(|x|), where Q is the normal distribution's tail.
HWY_INLINE V gelu(V x) {
  V a = hn::Abs(x);
  a = hn::IfThenElseZero(a < splat(6), a);
  V tail = exp2(polynomial(a, 5.22349319e-06f, -2.51732781e-05f, -0.000516185362f, 0.00753532769f,
                           -0.0527967513f, -0.459121823f, -1.15111315f, -1.f));
  return hn::NegMulAdd(a, tail, at_least(x, zero()));
}

HWY_INLINE V gelu_tanh(V x) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  return x * sigmoid(x * polynomial(x * x, kSlope * 0.044715f, kSlope));
}

/// Applies a sink's residual and activation to a tile, and stores it. Only the first `tail` lanes
/// of each row's last vector count.
template <int Rows, int Vectors>
HWY_INLINE void finish(V (&sums)[Rows][Vectors], const Sink& sink, bool last, int64_t tail) {
#define TEMPRA_EACH_SUM \
  TEMPRA_UNROLL for (int r = 0; r < Rows; ++r) TEMPRA_UNROLL for (int v = 0; v < Vectors; ++v)
  if (last && sink.residual != nullptr) {
    TEMPRA_EACH_SUM {
      const float* from = sink.residual + r * sink.residual_step + v * kLanes;
      sums[r][v] += load(from, v == Vectors - 1 ? tail : kLanes);
    }
  }
  if (const Activation* a = sink.activation; last && a != nullptr) {
    V low = splat(a->low);
    V high = splat(a->high);
    if (a->kind == Activation::clamp) {
      TEMPRA_EACH_SUM sums[r][v] = at_most(at_least(sums[r][v], low), high);
    } else {
      TEMPRA_EACH_SUM {
        V gate = hn::MulAdd(sums[r][v], splat(a->scale), splat(a->shift));
        sums[r][v] *= at_most(at_least(gate, low), high);
      }
    }
  }
  float* to = sink.data;
  int64_t step = sink.step;
  TEMPRA_EACH_SUM store(sums[r][v], to + r * step + v * kLanes, v == Vectors - 1 ? tail : kLanes);
}

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
