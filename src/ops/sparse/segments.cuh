// Finding the segment of an item on the GPU, such as the row of a block.
#pragma once

#include "ops/sparse/gather.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {

/// Sets the segment of each of a thread's items, or -1 past the last item. The whole thread block
/// must call it, since it first narrows the search to the segments that the block touches.
__device__ __forceinline__ void find_segments(const Segments& segments, int32_t (&found)[kItems]) {
  __shared__ int32_t bounds[2];
  const int32_t count = segments.size();
  const int32_t items = segments.start(count);
  const int64_t first = item(0) - threadIdx.x;
  const bool searches = segments.offsets != nullptr && first < items;
  if (searches) {
    if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
      const int32_t edge = smaller<int64_t>(first + warp * (kThreads * kItems - 1), items - 1);
      const int32_t segment = warp_partition_point(
          0, count, [&](int32_t s) { return __ldg(segments.offsets + s + 1) <= edge; });
      if (threadIdx.x % kWarpSize == 0) bounds[warp] = segment;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) found[i] = bounds[0];
    // The searches keep in step, so that their loads are in flight together.
    for (uint32_t left = bounds[1] - bounds[0] + 1; left > 1; left -= left / 2) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (__ldg(segments.offsets + found[i] + left / 2) <= item(i)) found[i] += left / 2;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) found[i] = item(i) >= items ? -1 : searches ? found[i] : item(i);
}

}  // namespace rabbet::detail::gpu
