// Sums on the GPU, for the gates and for the layer.
#pragma once

#include "core/dtypes.h"
#include "cuda/scalar.cuh"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// The types that an array may have when sums are formed in T.
template <class T>
using SummedIn = std::conditional_t<std::is_same_v<T, double>, TypeList<double, float>,
                                    TypeList<float, BFloat16, Float16>>;

inline constexpr int kSummingThreads = 128;

/// Sums each of `values` over the warp, and stores the first `count` sums. At each step a lane
/// keeps half of its values and hands its partner the rest, so that all steps together take about
/// one shuffle for each value.
template <int kStep = 1, class T, int kCount>
__device__ __forceinline__ void store_warp_sums(const T (&values)[kCount], T* sums, int count) {
  if constexpr (kStep == kWarpSize) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) sums[i] = values[i];
    }
  } else {
    constexpr int kHalf = (kCount + 1) / 2;
    const bool upper = (threadIdx.x & kStep) != 0;
    T kept[kHalf];
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const T low = values[i];
      const T high = kHalf + i < kCount ? values[(kHalf + i) % kCount] : 0;
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kStep);
    }
    store_warp_sums<2 * kStep>(kept, sums + upper * kHalf,
                               upper ? count - kHalf : min(count, kHalf));
  }
}

/// Returns the block's sum of values[i] to thread i. The block has up to kSummingThreads threads,
/// and at least kCount.
template <class T, int kCount>
__device__ __forceinline__ T sum_over_block(const T (&values)[kCount]) {
  __shared__ T warp_sums[kSummingThreads / kWarpSize][kCount];
  store_warp_sums(values, warp_sums[threadIdx.x / kWarpSize], kCount);
  __syncthreads();
  T sum = 0;
  for (int warp = 0; threadIdx.x < kCount && warp < blockDim.x / kWarpSize; ++warp) {
    sum += warp_sums[warp][threadIdx.x];
  }
  return sum;
}

}  // namespace rabbet::detail::gpu
