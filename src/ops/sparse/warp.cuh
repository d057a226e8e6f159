// The grids and the warp-wide steps that the sparse kernels share.
#pragma once

#include "core/backend.h"
#include "cuda/scalar.cuh"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

inline constexpr int kThreads = 256;
/// Each thread takes this many items, so that enough loads are in flight to fill the memory bus.
inline constexpr int kItems = 4;

/// For a kernel whose threads each take item(0) to item(kItems - 1).
inline Grid grid_for(int64_t items) { return {ceil_div(items, kThreads * kItems), kThreads}; }

/// The index of this thread's i-th item. For each i, a warp has 32 neighbouring items.
__device__ __forceinline__ int64_t item(int i) {
  return (int64_t{blockIdx.x} * kItems + i) * kThreads + threadIdx.x;
}

/// For a kernel that loops over its work, because only the device knows how much there is.
inline Grid looping_grid(int64_t most_threads, const Queue& queue) {
  return {smaller(ceil_div(most_threads, kThreads), 256 * queue.caps.sm_count), kThreads};
}

/// The largest power of two, from 1 to a warp, that is at most `wanted`.
RABBET_HOST_DEVICE int team_for(int64_t wanted) {
  int team = 1;
  while (team < kWarpSize && 2 * team <= wanted) team *= 2;
  return team;
}

/// The first position in [low, high) for which `before` is false, or `high`. The whole warp must
/// call it: 32 probes at a time make a fifth of a binary search's trips to memory.
template <class Before>
__device__ __forceinline__ int32_t warp_partition_point(int32_t low, int32_t high,
                                                        const Before& before) {
  while (low < high) {
    const uint32_t step = (high - low - 1) / kWarpSize + 1;
    const uint32_t probe = low + (threadIdx.x % kWarpSize + 1) * step - 1;
    const uint32_t passed = __popc(__ballot_sync(kAllLanes, probe < high && before(probe)));
    low += passed * step;
    high = smaller<uint32_t>(low + step - 1, high);
  }
  return low;
}

}  // namespace rabbet::detail::gpu
