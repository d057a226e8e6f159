// Dense arrays out of a matrix on the GPU: its diagonal, or all of it.
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

__global__ void __launch_bounds__(kThreads, 8) find_diagonal_kernel(Bsr matrix, int32_t* blocks) {
  const int64_t row = global_thread();
  if (row < matrix.grid_rows) blocks[row] = find_block(matrix.offsets, matrix.columns, row, row);
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) scatter_blocks_kernel(Bsr matrix, Bits* out) {
  const int32_t size = matrix.block_rows * matrix.block_cols;
  const int64_t elements = int64_t{matrix.offsets[matrix.grid_rows]} * size;
  for (int64_t i = global_thread(); i < elements; i += grid_threads()) {
    const auto [block, element] = divide(i, size);
    const auto [r, c] = divide<int32_t>(element, matrix.block_cols);
    const int64_t row = lower_bound<int32_t>(matrix.offsets + 1, 0, matrix.grid_rows, block + 1);
    const int64_t line = row * matrix.block_rows + r;
    out[(line * matrix.grid_cols + matrix.columns[block]) * matrix.block_cols + c] =
        static_cast<const Bits*>(matrix.values)[i];
  }
}

}  // namespace

void find_diagonal(const Bsr& matrix, int32_t* blocks, const Queue& queue) {
  launch(find_diagonal_kernel, {ceil_div(matrix.grid_rows, kThreads), kThreads}, queue.stream,
         matrix, blocks);
}

void to_dense(const Bsr& matrix, void* out, const Queue& queue) {
  const int64_t size = matrix.block_rows * matrix.block_cols;
  clear(out, matrix.grid_rows * matrix.grid_cols * size * size_of(matrix.dtype), queue.stream);
  visit_size(size_of(matrix.dtype), [&]<class Bits>(Bits) {
    launch(scatter_blocks_kernel<Bits>, looping_grid(matrix.room * size, queue), queue.stream,
           matrix, static_cast<Bits*>(out));
  });
}

}  // namespace rabbet::detail::gpu
