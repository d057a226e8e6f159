// A GPU thread's arithmetic. cpu/simd.h has most of these names for vectors, so that a family's
// math.h can be written once for both.
#pragma once

#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

template <class V>
using LaneOf = V;

template <class V>
__device__ __forceinline__ V splat(V value) {
  return value;
}

__device__ __forceinline__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __forceinline__ double multiply_add(double a, double b, double c) {
  return fma(a, b, c);
}

/// Within 1 ulp, in one instruction, for a value that is not subnormal.
__device__ __forceinline__ float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}
__device__ __forceinline__ double reciprocal(double value) { return __drcp_rn(value); }

__device__ __forceinline__ float exp_nonpositive(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504088896340736F));
  return result;
}
__device__ __forceinline__ double exp_nonpositive(double x) { return exp(x); }

/// The sum over `team` neighbouring lanes, a power of two. The whole warp must call it.
template <class T>
__device__ __forceinline__ T sum_over_team(T value, int team) {
  for (int step = 1; step < team; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <class Rest>
struct Quotient {
  int64_t whole;
  Rest rest;
};

/// For numbers that are not negative. Dividing in 64 bits takes several times longer.
template <class Divisor>
__device__ __forceinline__ Quotient<Divisor> divide(int64_t value, Divisor divisor) {
  const int64_t whole = (value | divisor) >> 32 == 0
                            ? static_cast<uint32_t>(value) / static_cast<uint32_t>(divisor)
                            : value / divisor;
  return {whole, static_cast<Divisor>(value - whole * divisor)};
}

}  // namespace rabbet::detail::gpu
