// The passes of a solve on the GPU. Each thread block leaves its part of a sum in memory, and the
// last one to end adds the parts in a fixed order.
#include "cuda/scalar.cuh"
#include "ops/sparse/block_sum.cuh"
#include "ops/sparse/solve/block_jacobi.h"
#include "ops/sparse/solve/passes.h"

namespace rabbet::detail::gpu {
namespace {

/// The thread blocks of a step's pass that fit on an SM. No grid is larger than that allows, since
/// each thread block adds a part to be summed. The rarer passes may use more registers.
constexpr int kResident = 5;

template <class Work>
__global__ void __launch_bounds__(kThreads, Work::kInStep ? kResident : 3)
    pass_kernel(const __grid_constant__ SolveProblem problem) {
  if (Work::kInStep && problem.state->stopped != 0) return;
  const Work work(problem);
  const int32_t side = problem.matrix.block_rows;
  const int64_t size = problem.size();
  double sums[larger(Work::kSums, 1)] = {};
#pragma unroll 1
  for (int64_t i = global_thread(); i < size; i += grid_threads())
    work(i, divide(i, side).rest, sums);

  if constexpr (Work::kSums > 0) {
    sum_over_block<Work::kSums>(sums);
    bool last = false;
    if (threadIdx.x == 0) {
#pragma unroll
      for (int s = 0; s < Work::kSums; ++s) problem.parts[s * kMostParts + blockIdx.x] = sums[s];
      __threadfence();
      last = atomicInc(&problem.state->parts_done, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    if (__syncthreads_or(last) == 0) return;
#pragma unroll
    for (int s = 0; s < Work::kSums; ++s) {
      sums[s] = 0;
#pragma unroll
      for (int first = 0; first < kMostParts; first += kThreads) {
        const int part = first + threadIdx.x;
        sums[s] += part < gridDim.x ? __ldcg(problem.parts + s * kMostParts + part) : 0;
      }
    }
    sum_over_block<Work::kSums>(sums);
    if (threadIdx.x == 0) work.finish(sums);
  }
}

/// A whole thread block, as a team for invert_diagonal_block.
struct ThreadBlock {
  __device__ static int32_t member() { return threadIdx.x; }
  __device__ static int32_t size() { return kThreads; }
  __device__ static bool agree(bool verdict) { return __syncthreads_and(verdict) != 0; }
};

template <class T, class Team>
__global__ void __launch_bounds__(kThreads, 3)
    invert_kernel(const __grid_constant__ SolveProblem problem) {
  const int64_t row = global_thread() / Team::size();
  if (row < problem.matrix.grid_rows) invert_diagonal_block<T, Team>(problem, row);
}

}  // namespace

void prepare_solve(const SolveProblem& problem, const Queue& queue) {
  clear(problem.state, sizeof(SolveState), queue.stream);
  if (problem.inverses == nullptr) return;
  const int64_t rows = problem.matrix.grid_rows;
  visit<float, double>(problem.matrix.dtype, [&]<class T>(T) {
    if (problem.matrix.block_rows <= 8) {
      launch(invert_kernel<T, Alone>, {ceil_div(rows, kThreads), kThreads}, queue.stream, problem);
    } else {
      launch(invert_kernel<T, ThreadBlock>, {rows, kThreads}, queue.stream, problem);
    }
  });
}

void run_pass(Pass pass, const SolveProblem& problem, const Queue& queue) {
  const int64_t size = problem.size();
  const Grid grid{
      smaller(ceil_div(size, kThreads), smaller(kResident * queue.caps.sm_count, kMostParts)),
      kThreads};
  visit_pass(problem.matrix.dtype, pass,
             [&]<class Work>(Work*) { launch(pass_kernel<Work>, grid, queue.stream, problem); });
}

}  // namespace rabbet::detail::gpu
