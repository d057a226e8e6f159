// Sums and maxima over the threads that share a row or a block of a quantiser's values.
#pragma once

#include <cuda/ptx>

#include "cuda/scalar.cuh"
#include "ops/quant/quantize/plan.h"

namespace rabbet::detail::gpu {

/// What threads may join. Each has its own shared memory, and is joined at most once in a launch.
enum class Joined : uint8_t { kSquares, kPositive, kNegative };

__device__ __forceinline__ float joined(float a, float b) { return a + b; }
__device__ __forceinline__ uint32_t joined(uint32_t a, uint32_t b) { return max(a, b); }

template <class Value>
__device__ __forceinline__ Value join_warp(Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    return sum_over_team(value, kWarpSize);
  } else {
    return __reduce_max_sync(kAllLanes, value);
  }
}

/// Lives in shared memory. Floats are summed, in a fixed order, and of integers the largest is
/// kept.
class Joiner {
 public:
  /// Every thread of a cluster calls this first. Outside a cluster there is nothing to prepare.
  __device__ void prepare(int cluster) {
#if __CUDA_ARCH__ >= 900
    if (cluster == 1) return;
    // A warp sets up one barrier at a time anyway, and if each lane had its own, compute-sanitizer
    // would see a race between them.
    if (threadIdx.x == 0) {
      for (uint64_t& arrived : arrived_) cuda::ptx::mbarrier_init(&arrived, 1);
      for (uint64_t& arrived : arrived_) {
        cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                             cuda::ptx::space_shared, &arrived,
                                             cluster * (blockDim.x / kWarpSize) * sizeof(uint32_t));
      }
      cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    }
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
#endif
  }

  /// Gives each of `threads` neighbours the join of their values. More than a warp means the whole
  /// block, and the other blocks of its cluster. Every thread calls it.
  template <class Value>
  __device__ Value join(Joined kind, Value value, int threads, int cluster) {
    if (threads < kWarpSize) {
#pragma unroll 1
      for (int step = 1; step < threads; step *= 2) {
        value = joined(value, __shfl_xor_sync(kAllLanes, value, step));
      }
      return value;
    }
    value = join_warp(value);
    if (threads == kWarpSize) return value;

    const uint32_t* of_warp = exchange(static_cast<int>(kind), bit_cast<uint32_t>(value), cluster);
    Value all = 0;
#pragma unroll 1
    for (int i = threadIdx.x % kWarpSize; i < threads / kWarpSize * cluster; i += kWarpSize) {
      all = joined(all, bit_cast<Value>(of_warp[i]));
    }
    return join_warp(all);
  }

 private:
  static constexpr int kKinds = 3;

  /// Hands in this warp's word, and waits for those of all warps.
  __device__ const uint32_t* exchange(int kind, uint32_t word, int cluster) {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t* place = of_warp_[kind] + threadIdx.x / kWarpSize;
    if (cluster == 1) {
      if (lane == 0) *place = word;
      __syncthreads();
    } else {
#if __CUDA_ARCH__ >= 900
      // These stores count themselves as they land. The cluster's own barrier would need a fence
      // on global memory, which takes as long as the rest of a small launch.
      place += __clusterRelativeBlockRank() * (blockDim.x / kWarpSize);
      if (lane < cluster) {
        cuda::ptx::st_async(
            static_cast<uint32_t*>(__cluster_map_shared_rank(place, lane)), word,
            static_cast<uint64_t*>(__cluster_map_shared_rank(&arrived_[kind], lane)));
      }
      while (!cuda::ptx::mbarrier_try_wait_parity(&arrived_[kind], 0)) {
      }
#endif
    }
    return of_warp_[kind];
  }

  uint64_t arrived_[kKinds];
  uint32_t of_warp_[kKinds][kLargestCluster * kLargestTeam / kWarpSize];
};

}  // namespace rabbet::detail::gpu
