// The backward layer on the GPU: the order of its kernels, and those that only stream. In the two
// that sum along the columns, a block takes one token.
#include "ops/mhc/layer/runs.cuh"
#include "ops/mhc/sinkhorn/gates.h"

namespace rabbet::detail::gpu {
namespace {

/// The gradients of post's inputs. It treats f as one more stream, whose row of mix is post.
template <class Own, int kStreams>
__global__ void __launch_bounds__(kSummingThreads, kStreams == kFewStreams ? 4 : 2)
    update_backward_kernel(const __grid_constant__ MhcPostBackwardProblem problem) {
  using T = typename Own::T;
  using Values = typename Own::Values;
  constexpr int kEntries = (kStreams + 1) * kStreams;
  __shared__ T matrix[kStreams + 1][kStreams];
  const int n = problem.shape.n;
  const int64_t width = problem.shape.width;
  const int64_t token = blockIdx.x;

  const int row = threadIdx.x / kStreams;
  const int column = threadIdx.x % kStreams;
  const bool of_post = row == kStreams;
  const bool has_entry = (row < n || of_post) && column < n;
  const int64_t entry = of_post ? token * n + column : (token * n + row) * n + column;
  if (threadIdx.x < kEntries) {
    matrix[row][column] =
        has_entry ? static_cast<const T*>(of_post ? problem.post : problem.mix)[entry] : 0;
  }
  __syncthreads();

  T sums[kEntries] = {};
  const int64_t first = token * n * width;
  for (int64_t run = threadIdx.x; run < Own::runs_in(width); run += blockDim.x) {
    const Own columns(run, width);
    Values grads[kStreams] = {};
    Values inputs[kStreams + 1] = {};
    inputs[kStreams] = columns.load(problem.f, token * width);
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      if (j >= n) continue;
      grads[j] = columns.load(problem.grad_out, first + j * width);
      inputs[j] = columns.load(problem.x, first + j * width);
    }
#pragma unroll
    for (int j = 0; j <= kStreams; ++j) {
      if (j < kStreams && j >= n) continue;
      columns.store(combine(matrix[j], grads), j == kStreams ? problem.grad_f : problem.grad_x,
                    j == kStreams ? token * width : first + j * width);
#pragma unroll
      for (int k = 0; k < kStreams; ++k) {
        T& sum = sums[j * kStreams + k];
#pragma unroll
        for (int i = 0; i < Own::kSize; ++i) sum = multiply_add(inputs[j][i], grads[k][i], sum);
      }
    }
  }
  const T sum = sum_over_block(sums);
  if (has_entry) static_cast<T*>(of_post ? problem.grad_post : problem.grad_mix)[entry] = sum;
}

/// The gradient of the gate pre. It ends with the first token, which the next pass finds in L2.
template <class Own, int kStreams>
__global__ void __launch_bounds__(kSummingThreads, 4)
    grad_pre_kernel(const __grid_constant__ MhcShape shape, const void* x, const void* grad_u,
                    typename Own::T* grad_pre) {
  using T = typename Own::T;
  using Values = typename Own::Values;
  const int64_t token = gridDim.x - 1 - blockIdx.x;
  T sums[kStreams] = {};
#pragma unroll 1
  for (int64_t run = threadIdx.x; run < Own::runs_in(shape.width); run += blockDim.x) {
    const Own columns(run, shape.width);
    const Values grad = columns.load(grad_u, token * shape.width);
    Values streams[kStreams] = {};
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      if (j < shape.n) streams[j] = columns.load(x, (token * shape.n + j) * shape.width);
    }
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
#pragma unroll
      for (int i = 0; i < Own::kSize; ++i) sums[j] = multiply_add(streams[j][i], grad[i], sums[j]);
    }
  }
  const T sum = sum_over_block(sums);
  if (threadIdx.x < shape.n) grad_pre[token * shape.n + threadIdx.x] = sum;
}

template <class T>
__global__ void __launch_bounds__(kSummingThreads, 4)
    sum_groups_kernel(const T* sums, int64_t groups, int64_t count, AnyFloats out) {
  const int64_t index = global_thread();
  if (index >= count) return;
  T sum = 0;
  for (int64_t group = 0; group < groups; ++group) sum += sums[group * count + index];
  set_element(out, index, sum);
}

template <class Own>
Grid block_per_token(const MhcShape& shape, int sums) {
  const int64_t threads = round_up(larger(Own::runs_in(shape.width), sums), kWarpSize);
  return {shape.tokens, static_cast<int>(smaller(threads, kSummingThreads))};
}

}  // namespace

void mhc_post_backward(const MhcPostBackwardProblem& problem, const Queue& queue) {
  visit_columns(problem.shape, [&]<class Own, int kStreams>() {
    launch(update_backward_kernel<Own, kStreams>,
           block_per_token<Own>(problem.shape, (kStreams + 1) * kStreams), queue.stream, problem);
  });
}

void mhc_pre_backward(const MhcPreBackwardProblem& problem, const Queue& queue) {
  const MhcShape& shape = problem.gates.shape;
  visit_columns(shape, [&]<class Own, int kStreams>() {
    launch(grad_pre_kernel<Own, kStreams>, block_per_token<Own>(shape, kStreams), queue.stream,
           shape, problem.x, problem.grad_u, static_cast<typename Own::T*>(problem.gates.grad_pre));
  });
  mhc_gates_backward(problem.gates, queue);
  (problem.plan.tuned ? project_few_streams_backward : project_backward_in_general)(problem, queue);
  if (problem.plan.groups == 1) return;
  const int64_t count = problem.gates.gating.rows * shape.length();
  visit<float, double>(shape.sum_dtype(), [&]<class T>(T) {
    launch(sum_groups_kernel<T>, {ceil_div(count, kSummingThreads), kSummingThreads}, queue.stream,
           static_cast<const T*>(problem.group_sums.data), problem.plan.groups, count,
           problem.grad_weight);
  });
}

}  // namespace rabbet::detail::gpu
