// What a GPU kernel does for GroupTiles, apart from computing the tiles.
#pragma once

#include "product/groups.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// Combines the values of the lanes before this one, starting from 0.
template <class Combine>
__device__ __forceinline__ int combine_earlier_lanes(int value, const Combine& combine) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int apart = 1; apart < kWarpSize; apart *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, apart);
    if (lane >= apart) value = combine(value, earlier);
  }
  value = __shfl_up_sync(kAllLanes, value, 1);
  return lane == 0 ? 0 : value;
}

/// GroupTiles::fill_table, by a whole block, which must then synchronise. tile_rows is a power of
/// two.
__device__ __forceinline__ void fill_table(const GroupTiles& tiles, int64_t m, int tile_rows) {
#pragma unroll 4
  for (int group = threadIdx.x; group < tiles.groups; group += blockDim.x) {
    tiles.rows_before(group + 1) = tiles.offset(group, m);
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  // Each lane takes a run of groups. Runs of an odd length start in different banks.
  const int run = (tiles.groups + kWarpSize - 1) / kWarpSize | 1;
  const int first = threadIdx.x * run + 1;
  const int last = smaller(first + run - 1, tiles.groups);
  int end = 0;
  for (int i = first; i <= last; ++i) end = larger(end, tiles.rows_before(i));
  end = combine_earlier_lanes(end, [](int a, int b) { return larger(a, b); });

  const int shift = __ffs(tile_rows) - 1;
  int count = 0;
  for (int i = first; i <= last; ++i) {
    const int rows = larger(tiles.rows_before(i) - end, 0);
    tiles.rows_before(i) = end += rows;
    tiles.tile_rows_before(i) = count += (rows + tile_rows - 1) >> shift;
  }
  count = combine_earlier_lanes(count, [](int a, int b) { return a + b; });
  for (int i = first; i <= last; ++i) tiles.tile_rows_before(i) += count;
  if (threadIdx.x == 0) tiles.rows_before(0) = tiles.tile_rows_before(0) = 0;
}

/// Sets the rows of out after the last group to zero. `warps` warps of each block call this, and
/// `warp` counts them.
__device__ __forceinline__ void clear_ungrouped_rows(const GroupTiles& tiles, const Rows& out,
                                                     int warp, int warps) {
  const int64_t bytes = out.length * size_of(out.dtype);
  const int64_t in_pieces = out.rows_aligned(16) ? bytes / 16 * 16 : 0;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int64_t row = tiles.rows_before(tiles.groups) + int64_t{blockIdx.x} * warps + warp;
       row < out.count; row += int64_t{gridDim.x} * warps) {
#pragma unroll 1
    for (int64_t byte = 16 * lane; byte < in_pieces; byte += 16 * kWarpSize) {
      *reinterpret_cast<uint4*>(out.row(row) + byte) = {};
    }
#pragma unroll 1
    for (int64_t byte = in_pieces + lane; byte < bytes; byte += kWarpSize) out.row(row)[byte] = 0;
  }
}

}  // namespace rabbet::detail::gpu
