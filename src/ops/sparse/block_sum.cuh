// Sums over a thread block, in a fixed order.
#pragma once

#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {

/// Leaves the totals in thread 0.
template <int kSums>
__device__ __forceinline__ void sum_over_block(double* sums) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ double of_warp[kSums][kWarps];
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
    sums[s] = sum_over_team(sums[s], kWarpSize);
    if (threadIdx.x % kWarpSize == 0) of_warp[s][threadIdx.x / kWarpSize] = sums[s];
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
#pragma unroll
  for (int s = 0; s < kSums; ++s) sums[s] = sum_over_team(of_warp[s][threadIdx.x % kWarps], kWarps);
}

}  // namespace rabbet::detail::gpu
