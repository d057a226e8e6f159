// Quick ways from a GPU thread's values to their 8 bits, with the same results as math.h's.
#pragma once

#include "cuda/scalar.cuh"
#include "ops/quant/quantize/math.h"

namespace rabbet::detail::gpu {

/// Division of finite values by a scale that suits(), with quotients far inside float32's range.
/// The steps are those of the GPU's correctly rounded division, with the divisor's share done once.
struct Divider {
  float scale;
  float inverse;

  __device__ static bool suits(float scale) { return scale > 0x1p-60F && scale < 0x1p60F; }

  __device__ explicit Divider(float scale) : scale(scale), inverse(reciprocal(scale)) {
    inverse = fmaf(inverse, fmaf(-scale, inverse, 1), inverse);
  }

  /// The correction is subtracted, since adding it would lose the sign of -0.0.
  __device__ float operator()(float x) const {
    const float estimate = x * inverse;
    return fmaf(-inverse, fmaf(scale, estimate, -x), estimate);
  }
};

/// The low bytes of two words, as the low half of one.
__device__ __forceinline__ uint32_t low_bytes(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, 0x40);
}

__device__ __forceinline__ uint32_t to_float8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return low_bytes(Float8E4M3FN(low).bits, Float8E4M3FN(high).bits);
#endif
}

/// For quotients that need no clamping.
__device__ __forceinline__ uint32_t to_int8_pair(float low, float high) {
  return low_bytes(__float_as_uint(low + kRounder), __float_as_uint(high + kRounder));
}

}  // namespace rabbet::detail::gpu
