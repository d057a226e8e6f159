// Maps turned round on the GPU: from an item to its segment, and from a structure to its transpose.
//
// A transpose first looks for each block's mirror image. If all have one, as in a mesh's matrix,
// the structure is its own transpose and the kernels that follow find nothing to do. Otherwise they
// deal the blocks into columns and sort those, as an assembly does.
#include "ops/sparse/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

/// Sets the segment of each of a thread's items, or -1 past the last. For a whole thread block,
/// which first narrows the search to the segments that it touches.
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

__global__ void __launch_bounds__(kThreads, 8)
    label_kernel(Segments segments, const int32_t* places, int32_t* labels) {
  int32_t found[kItems];
  find_segments(segments, found);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (found[i] >= 0) labels[places == nullptr ? item(i) : places[item(i)]] = found[i];
  }
}

__global__ void __launch_bounds__(kThreads, 6)
    mirror_kernel(Bsr matrix, int32_t* rows, const __grid_constant__ StructureProblem problem) {
  int32_t* to_sort = &problem.scratch.counters->blocks_to_sort;
  // Every thread's reading or writing that one word would take longer than the search.
  const bool refuted = threadIdx.x == 0 && __ldcg(to_sort) != 0;
  int32_t found[kItems];
  find_segments(rows_of(matrix), found);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (found[i] >= 0) rows[item(i)] = found[i];
  }
  if (__syncthreads_or(refuted) != 0) return;

  int32_t columns[kItems];
  int32_t mirrors[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (found[i] >= 0) columns[i] = __ldg(matrix.columns + item(i));
  }
  // Where rows share a stencil, the mirror image is as far from its row's end as the block is from
  // its own row's start.
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (found[i] < 0) continue;
    const int32_t place = item(i) - __ldg(matrix.offsets + found[i]);
    const int32_t guess = __ldg(matrix.offsets + columns[i] + 1) - 1 - place;
    const bool inside = guess >= __ldg(matrix.offsets + columns[i]);
    mirrors[i] = inside && __ldg(matrix.columns + guess) == found[i] ? guess : -1;
  }
  bool lacking = false;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (found[i] < 0) continue;
    if (mirrors[i] < 0)
      mirrors[i] = find_block(matrix.offsets, matrix.columns, columns[i], found[i]);
    lacking |= mirrors[i] < 0;
    problem.columns[item(i)] = columns[i];
    problem.sources[item(i)] = mirrors[i];
  }
  if (__syncthreads_or(lacking) != 0 && threadIdx.x == 0)
    *to_sort = matrix.offsets[matrix.grid_rows];
}

/// With no repeats, the rows' starts are the offsets. `own_offsets` is a square matrix's, or null.
__global__ void __launch_bounds__(kThreads, 8)
    copy_offsets_kernel(const __grid_constant__ StructureProblem problem,
                        const int32_t* own_offsets) {
  const bool mirrored = own_offsets != nullptr && problem.triplets.real_count() == 0;
  const int64_t row = global_thread();
  if (row > problem.triplets.grid_rows) return;
  problem.offsets[row] = (mirrored ? own_offsets : problem.scratch.row_starts)[row];
}

__global__ void __launch_bounds__(kThreads, 8) find_diagonal_kernel(Bsr matrix, int32_t* blocks) {
  const int64_t row = global_thread();
  if (row < matrix.grid_rows) blocks[row] = find_block(matrix.offsets, matrix.columns, row, row);
}

}  // namespace

void transpose_structure(const Bsr& matrix, int32_t* rows, StructureProblem problem,
                         const Queue& queue) {
  const StructureScratch& scratch = problem.scratch;
  const bool square = matrix.grid_rows == matrix.grid_cols;
  clear(scratch.row_starts, scratch.cleared_words * sizeof(int32_t), queue.stream);
  if (square) {
    launch(mirror_kernel, grid_for(matrix.room), queue.stream, matrix, rows, problem);
    problem.triplets.device_count.data = &scratch.counters->blocks_to_sort;
  } else {
    label_items(rows_of(matrix), rows, queue);
  }
  deal_into_rows(problem, queue);
  sort_rows(problem, queue);
  launch(copy_offsets_kernel, {ceil_div(matrix.grid_cols + 1, kThreads), kThreads}, queue.stream,
         problem, square ? matrix.offsets : nullptr);
}

void label_items(const Segments& segments, int32_t* labels, const Queue& queue) {
  launch(label_kernel, grid_for(segments.room), queue.stream, segments, nullptr, labels);
}

void label_places(const Segments& segments, const int32_t* places, int32_t* labels, int64_t size,
                  const Queue& queue) {
  check_cuda(
      cudaMemsetAsync(labels, -1, size * sizeof(int32_t), static_cast<cudaStream_t>(queue.stream)),
      "fill memory");
  launch(label_kernel, grid_for(segments.room), queue.stream, segments, places, labels);
}

void find_diagonal(const Bsr& matrix, int32_t* blocks, const Queue& queue) {
  launch(find_diagonal_kernel, {ceil_div(matrix.grid_rows, kThreads), kThreads}, queue.stream,
         matrix, blocks);
}

}  // namespace rabbet::detail::gpu
