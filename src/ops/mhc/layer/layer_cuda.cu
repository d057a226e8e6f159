// The forward layer on the GPU: the order of its kernels, and the two that only stream. In those a
// thread takes one run of columns from every stream of a token.
#include "cuda/overlap.cuh"
#include "ops/mhc/layer/runs.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 128;

template <class Own, int kStreams>
__global__ void __launch_bounds__(kThreads, sizeof(typename Own::T) == 8 ? 2 : 4)
    update_kernel(const __grid_constant__ MhcShape shape,
                  const __grid_constant__ MhcUpdate update) {
  using T = typename Own::T;
  using Values = typename Own::Values;
  const int n = shape.n;
  const auto [token, run] = divide(global_thread(), Own::runs_in(shape.width));
  const Own columns(run, shape.width);
  const int64_t first = token * shape.length();
  follow_previous_kernel();
  if (token >= shape.tokens) return;

  Values terms[kStreams + 1] = {};
  terms[kStreams] = columns.load(update.f, token * shape.width);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    if (j < n) terms[j] = columns.load(update.x, first + j * shape.width);
  }
  const T* __restrict__ post = static_cast<const T*>(update.post) + token * n;
  const T* __restrict__ mix = static_cast<const T*>(update.mix) + token * n * n;
  Values results[kStreams];
#pragma unroll
  for (int k = 0; k < kStreams; ++k) {
    T factors[kStreams + 1];
#pragma unroll
    for (int j = 0; j < kStreams; ++j) factors[j] = j < n && k < n ? mix[j * n + k] : 0;
    factors[kStreams] = k < n ? post[k] : 0;
    results[k] = combine(factors, terms);
  }
#pragma unroll
  for (int k = 0; k < kStreams; ++k) {
    if (k < n) columns.store(results[k], update.out, first + k * shape.width);
  }
}

/// Makes u. It starts from the last token, which the projection has just left in L2.
template <class Own, int kStreams>
__global__ void __launch_bounds__(kThreads, 4)
    collapse_kernel(const __grid_constant__ MhcShape shape, const void* x,
                    const typename Own::T* pre, void* u) {
  const int64_t index = int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x;
  const auto [token, run] = divide(index, Own::runs_in(shape.width));
  const Own columns(run, shape.width);
  follow_previous_kernel();
  if (token >= shape.tokens) return;

  typename Own::Values streams[kStreams] = {};
  typename Own::T factors[kStreams] = {};
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    if (j >= shape.n) continue;
    streams[j] = columns.load(x, (token * shape.n + j) * shape.width);
    factors[j] = pre[token * shape.n + j];
  }
  columns.store(combine(factors, streams), u, token * shape.width);
}

template <class Own>
Grid thread_per_run(const MhcShape& shape, const Queue& queue) {
  return starting_early({ceil_div(shape.tokens * Own::runs_in(shape.width), kThreads), kThreads},
                        queue);
}

}  // namespace

void mhc_post(const MhcShape& shape, const MhcUpdate& update, const Queue& queue) {
  visit_columns(shape, [&]<class Own, int kStreams>() {
    launch(update_kernel<Own, kStreams>, thread_per_run<Own>(shape, queue), queue.stream, shape,
           update);
  });
}

void mhc_pre(const MhcPreProblem& problem, const Queue& queue) {
  const MhcShape& shape = problem.gates.shape;
  if (shape.tokens == 0) return;
  if (problem.plan.tuned) {
    project_few_streams(problem, queue);
  } else {
    if (problem.updates) mhc_post(shape, problem.update, queue);
    project_in_general(problem, queue);
  }
  mhc_gates(problem.gates, queue);
  if (problem.plan.exchanges) return;
  visit_columns(shape, [&]<class Own, int kStreams>() {
    launch(collapse_kernel<Own, kStreams>, thread_per_run<Own>(shape, queue), queue.stream, shape,
           problem.x, static_cast<const typename Own::T*>(problem.gates.pre), problem.u);
  });
}

}  // namespace rabbet::detail::gpu
