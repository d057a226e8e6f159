// The gradient of A @ x for A's values, on the GPU.
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

/// `team` neighbouring threads own an element of out, and share the columns of left and right.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) outer_blocks_kernel(OuterProblem problem, int team) {
  const Bsr& matrix = problem.matrix;
  const int32_t size = matrix.block_rows * matrix.block_cols;
  const int64_t stored = int64_t{matrix.offsets[matrix.grid_rows]} * size;
  const int64_t elements = problem.out_room * size;
  const int teams = kThreads / team;
  const int member = threadIdx.x % team;
  for (int64_t base = int64_t{blockIdx.x} * teams; base < elements; base += gridDim.x * teams) {
    const int64_t i = base + threadIdx.x / team;
    Sum<T> sum = 0;
    if (i < stored) {
      const auto [block, element] = divide(i, size);
      const auto [r, c] = divide<int32_t>(element, matrix.block_cols);
      const T* left = static_cast<const T*>(problem.left) +
                      (problem.rows[block] * matrix.block_rows + r) * problem.width;
      const T* right = static_cast<const T*>(problem.right) +
                       (matrix.columns[block] * matrix.block_cols + c) * problem.width;
#pragma unroll 1
      for (int64_t j = member; j < problem.width; j += team) {
        sum += static_cast<Sum<T>>(left[j]) * static_cast<Sum<T>>(right[j]);
      }
    }
    sum = sum_over_team(sum, team);
    if (i < elements && member == 0) {
      static_cast<T*>(problem.out)[i] = static_cast<T>(problem.negates ? -sum : sum);
    }
  }
}

}  // namespace

void outer_blocks(const OuterProblem& problem, const Queue& queue) {
  const int team = team_for(problem.width / 2);
  const int64_t elements = problem.out_room * problem.matrix.block_rows * problem.matrix.block_cols;
  visit(FloatTypes{}, problem.matrix.dtype, [&]<class T>(T) {
    launch(outer_blocks_kernel<T>, looping_grid(elements * team, queue), queue.stream, problem,
           team);
  });
}

}  // namespace rabbet::detail::gpu
