// Multiplying float8 as float16, which holds every float8 exactly.
#pragma once

#include <cstdint>

namespace rabbet::detail::gpu {

/// Four float8 as four float16.
__device__ __forceinline__ uint2 widen_float8(uint32_t bytes) {
  uint2 halves;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(bytes));
#else
  constexpr uint32_t kTops = 0x80808080;
  // Only a NaN's magnitude carries into the top bit, which becomes the fifth of the exponent.
  const uint32_t carried = (bytes & ~kTops) + 0x01010101;
  const uint32_t magnitudes = (carried & kTops) | (bytes & ~kTops);
  const uint32_t high_bytes = (bytes & kTops) | (magnitudes >> 1 & ~kTops);
  const uint32_t low_bytes = bytes << 7 & kTops;
  halves = {__byte_perm(low_bytes, high_bytes, 0x5140), __byte_perm(low_bytes, high_bytes, 0x7362)};
  // Moving the fields leaves each value 256 times too small, since the exponents' biases differ.
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves.x) : "r"(0x5c005c00));
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves.y) : "r"(0x5c005c00));
#endif
  return halves;
}

__device__ __forceinline__ uint4 widen_float8(uint32_t low, uint32_t high) {
  const uint2 first = widen_float8(low);
  const uint2 second = widen_float8(high);
  return {first.x, first.y, second.x, second.y};
}

/// Adds a 16 x 16 by 16 x 8 product of float16 to the float32 sums `d`. With g = lane / 4, a lane
/// brings four values of each of the rows g and g + 8, and of the column g.
__device__ __forceinline__ void half_mma(uint32_t (&d)[4], uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

}  // namespace rabbet::detail::gpu
