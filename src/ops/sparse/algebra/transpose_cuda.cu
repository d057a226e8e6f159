// The structure of a transpose on the GPU.
//
// A transpose first looks for each block's mirror image. If all have one, as in a mesh's matrix,
// the structure is its own transpose and the kernels that follow find nothing to do. Otherwise they
// deal the blocks into columns and sort those, as an assembly does.
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/segments.cuh"

namespace rabbet::detail::gpu {
namespace {

/// Writes the row of each block, and the transpose that a symmetric structure would have. A block
/// without a mirror image sets blocks_to_sort, and the later kernels then replace that transpose.
__global__ void __launch_bounds__(kThreads, 6)
    mirror_kernel(Bsr matrix, int32_t* rows, const __grid_constant__ StructureProblem problem) {
  int32_t* to_sort = &problem.scratch.counters->blocks_to_sort;
  // Only one thread reads and writes that word. If all did, it would take longer than the search.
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

/// A transpose has no repeats, so the starts of its sorted rows are its offsets. If nothing was
/// sorted, it has the matrix's `own_offsets`, which are null unless the grid is square.
__global__ void __launch_bounds__(kThreads, 8)
    copy_offsets_kernel(const __grid_constant__ StructureProblem problem,
                        const int32_t* own_offsets) {
  const bool mirrored = own_offsets != nullptr && problem.triplets.real_count() == 0;
  const int64_t row = global_thread();
  if (row > problem.triplets.grid_rows) return;
  problem.offsets[row] = (mirrored ? own_offsets : problem.scratch.row_starts)[row];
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

}  // namespace rabbet::detail::gpu
