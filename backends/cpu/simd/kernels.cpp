// Compiled once for each instruction set, which TEMPRA_ISA names. Highway turns the set on for
// these functions alone, so no code that the linker may share comes to need it.
#include <hwy/highway.h>

#include "simd.h"
#include "simd/attention.h"
#include "simd/bytes.h"
#include "simd/map.h"
#include "simd/product.h"
#include "simd/rows.h"
#include "simd/window.h"
#include "simd/winograd.h"

#define TEMPRA_TEXT(name) HWY_STR(name)

namespace tempra::cpu {

Simd HWY_CONCAT(kernels_, TEMPRA_ISA)() {
  using namespace TEMPRA_ISA;
  return {.name = TEMPRA_TEXT(TEMPRA_ISA),
          .lanes = kLanes,
          .shapes = kShapes,
          .map = find_map,
          .copy = copy,
          .from_float16 = kHasFloat16 ? widen_float16 : nullptr,
          .to_float16 = kHasFloat16 ? narrow_float16 : nullptr,
          .int8 = kByteFloats<int8_t>,
          .uint8 = kByteFloats<uint8_t>,
          .product = kProducts,
          .unpack = unpack,
          .byte_width = kByteWidth,
          .byte_product = kByteProducts,
          .winograd = {kWinograd<2>, kWinograd<4>},
          .find_depthwise = find_depthwise,
          .depthwise = slide<Window::depthwise>,
          .window_sum = slide<Window::sum>,
          .window_max = slide<Window::max>,
          .sum = sum_row,
          .max = extreme<true>,
          .min = extreme<false>,
          .softmax = softmax,
          .normalize = normalize,
          .weigh_scores = weigh_scores,
          .weigh_columns = weigh_columns,
          .dots = dots,
          .mix = mix,
          .scale = scale_row};
}

}  // namespace tempra::cpu
