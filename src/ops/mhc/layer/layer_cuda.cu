// The forward layer on the GPU: the order of its kernels, and the two that only stream. In those a
// thread takes one run of columns from every stream of a token.
#include "cuda/overlap.cuh"
#include "ops/mhc/layer/runs.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 128;

template <class Stored, int kCount, int kStreams>
__global__ void __launch_bounds__(kThreads, sizeof(Stored) == 8 ? 2 : 4)
    update_kernel(const __grid_constant__ MhcShape shape,
                  const __grid_constant__ MhcUpdate update) {
  using T = Compute<Stored>;
  using Values = Run<Stored, kCount>;
  const int n = shape.n;
  const auto [token, run] = divide(global_thread(), shape.width / kCount);
  const int64_t first = token * shape.length() + run * kCount;
  follow_previous_kernel();
  if (token >= shape.tokens) return;

  Values terms[kStreams + 1] = {};
  terms[kStreams] = Values::at(static_cast<const Stored*>(update.f) + global_thread() * kCount);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    if (j < n)
      terms[j] = Values::at(static_cast<const Stored*>(update.x) + first + j * shape.width);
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
    if (k < n) results[k].store(static_cast<Stored*>(update.out) + first + k * shape.width);
  }
}

/// Makes u. It starts from the last token, which the projection has just left in L2.
template <class Stored, int kCount, int kStreams>
__global__ void __launch_bounds__(kThreads, 4)
    collapse_kernel(const __grid_constant__ MhcShape shape, const Stored* x,
                    const Compute<Stored>* pre, Stored* u) {
  using Values = Run<Stored, kCount>;
  const int64_t index = int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x;
  const auto [token, run] = divide(index, shape.width / kCount);
  follow_previous_kernel();
  if (token >= shape.tokens) return;

  Values streams[kStreams] = {};
  Compute<Stored> factors[kStreams] = {};
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    if (j >= shape.n) continue;
    streams[j] = Values::at(x + (token * shape.n + j) * shape.width + run * kCount);
    factors[j] = pre[token * shape.n + j];
  }
  combine(factors, streams).store(u + index * kCount);
}

Grid thread_per_run(const MhcShape& shape, int count, const Queue& queue) {
  return starting_early({ceil_div(shape.tokens * (shape.width / count), kThreads), kThreads},
                        queue);
}

}  // namespace

void mhc_post(const MhcShape& shape, const MhcUpdate& update, const Queue& queue) {
  visit_runs(shape, [&]<class Stored, int kCount, int kStreams>() {
    launch(update_kernel<Stored, kCount, kStreams>, thread_per_run(shape, kCount, queue),
           queue.stream, shape, update);
  });
}

void mhc_pre(const MhcPreProblem& problem, const Queue& queue) {
  const MhcShape& shape = problem.gates.shape;
  if (shape.tokens == 0) return;
  if (shape.suits_tensor_cores()) {
    project_on_tensor_cores(problem, queue);
  } else {
    if (problem.updates) mhc_post(shape, problem.update, queue);
    project_in_general(problem, queue);
  }
  mhc_gates(problem.gates, queue);
  if (problem.plan.exchanges) return;
  visit_runs(shape, [&]<class Stored, int kCount, int kStreams>() {
    launch(collapse_kernel<Stored, kCount, kStreams>, thread_per_run(shape, kCount, queue),
           queue.stream, shape, static_cast<const Stored*>(problem.x),
           static_cast<const Compute<Stored>*>(problem.gates.pre), static_cast<Stored*>(problem.u));
  });
}

}  // namespace rabbet::detail::gpu
