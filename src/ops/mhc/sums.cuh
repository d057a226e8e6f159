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

/// Returns the block's sum of values[i] to thread i. The block has up to kSummingThreads threads,
/// and at least kCount.
template <class T, int kCount>
__device__ __forceinline__ T sum_over_block(T (&values)[kCount]) {
  __shared__ T warp_sums[kSummingThreads / kWarpSize][kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = sum_over_team(values[i], kWarpSize);
    if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize][i] = values[i];
  }
  __syncthreads();
  T sum = 0;
  for (int warp = 0; threadIdx.x < kCount && warp < blockDim.x / kWarpSize; ++warp) {
    sum += warp_sums[warp][threadIdx.x];
  }
  return sum;
}

}  // namespace rabbet::detail::gpu
