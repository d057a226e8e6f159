// Selecting and sorting, by a warp or a block together.
#pragma once

#include "ops/bits/search/math.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// How keys fall on the two sides of a pivot.
struct Census {
  Key last_below = 0;  ///< "Below" includes the pivot.
  Key first_above = ~Key{0};
  int below = 0;
};

__device__ __forceinline__ Key smallest_in_warp(Key key) {
  const uint32_t high = __reduce_min_sync(kAllLanes, static_cast<uint32_t>(key >> 32));
  const uint32_t low = key >> 32 == high ? static_cast<uint32_t>(key) : UINT32_MAX;
  return Key{high} << 32 | __reduce_min_sync(kAllLanes, low);
}

struct WarpTeam {
  __device__ static int size() { return kWarpSize; }
  __device__ static int member() { return threadIdx.x % kWarpSize; }

  __device__ static Census total(const Census& own) {
    return {~smallest_in_warp(~own.last_below), smallest_in_warp(own.first_above),
            __reduce_add_sync(kAllLanes, own.below)};
  }

  /// Adds the key of each member that `takes` after the first `count`, and returns the new count.
  /// What the team read before the call may be overwritten, and what it wrote is visible after.
  __device__ static int append(Key* keys, int count, bool takes, Key key) {
    __syncwarp();
    const unsigned takers = __ballot_sync(kAllLanes, takes);
    if (takes) keys[count + __popc(takers & ((1U << member()) - 1))] = key;
    __syncwarp();
    return count + __popc(takers);
  }
};

/// Moves between `least` and `most` of the smallest keys to the front, and updates `count` and the
/// `bound` that all are under. There are at least `least` keys, and no two are equal.
///
/// Bisects on the keys' values. Each end moves on to the nearest key, so the empty ranges between
/// one distance's ids and the next's cost no passes.
template <class Team>
__device__ __forceinline__ void keep_smallest(const Team& team, Key* keys, int least, int most,
                                              int& count, Key& bound) {
  Key low = 0;
  Key high = bound;
  for (;;) {
    const Key pivot = low + (high - low) / 2;
    Census census;
#pragma unroll 2
    for (int i = team.member(); i < count; i += team.size()) {
      const Key key = keys[i];
      if (key <= pivot) {
        census.last_below = larger(census.last_below, key);
        ++census.below;
      } else {
        census.first_above = smaller(census.first_above, key);
      }
    }
    census = team.total(census);
    if (census.below < least) {
      low = census.first_above;
    } else if (census.below > most) {
      high = census.last_below - 1;
    } else {
      bound = census.last_below + 1;
      break;
    }
  }

  int kept = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += team.size()) {
    const Key key = first + team.member() < count ? keys[first + team.member()] : bound;
    kept = team.append(keys, kept, key < bound, key);
  }
  count = kept;
}

/// A bitonic sort by the whole block. Every exchange puts the smaller item first, so places past
/// the end can be left out as if they held the largest.
template <class T, class Index>
__device__ void sort_in_block(T* items, Index count) {
  for (Index half = 1; half < count; half *= 2) {
    for (Index gap = half; gap > 0; gap /= 2) {
      __syncthreads();
      for (Index pair = threadIdx.x; 2 * pair < count + gap; pair += blockDim.x) {
        const Index i = 2 * pair - (pair & (gap - 1));
        const Index j = gap == half ? i ^ (2 * gap - 1) : i + gap;
        if (j >= count) continue;
        const T first = items[i];
        const T second = items[j];
        if (second < first) {
          items[i] = second;
          items[j] = first;
        }
      }
    }
  }
  __syncthreads();
}

}  // namespace rabbet::detail::gpu
