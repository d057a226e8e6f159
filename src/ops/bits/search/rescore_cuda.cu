// rescore on any GPU: a warp scores a candidate, and then a block sorts a query's.
#include "cuda/scalar.cuh"
#include "ops/bits/search/kernels.h"
#include "ops/bits/search/select.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kScoreThreads = 256;
constexpr int kMostRankThreads = 1024;
constexpr int kMostSharedCandidates = 48 * 1024 / sizeof(Scored);

template <class Query, class Element>
__device__ __forceinline__ float dot_in_warp(const Query* query, const Element* row, int64_t stride,
                                             int64_t length, bool by_distance) {
  float sum = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x % kWarpSize; i < length; i += kWarpSize) {
    const auto a = static_cast<float>(query[i]);
    const auto b = static_cast<float>(row[i * stride]);
    sum = by_distance ? fmaf(a - b, b - a, sum) : fmaf(a, b, sum);
  }
  return sum_over_team(sum, kWarpSize);
}

template <class Query>
__global__ void __launch_bounds__(kScoreThreads, 4)
    score_kernel(const __grid_constant__ RescoreProblem problem) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= problem.queries.count * problem.candidate_count) return;
  const int64_t id = problem.candidates[index];
  Scored result = Scored::skipped();
  if (problem.has_row(id)) {
    const Query* query = problem.queries.row<Query>(index / problem.candidate_count);
    const char* row = problem.vectors + id * problem.row_stride_bytes;
    visit_on_device(RescoreProblem::VectorTypes{}, problem.vector_dtype, [&]<class T>(T) {
      const int64_t stride = problem.element_stride_bytes / int64_t{sizeof(T)};
      result = Scored::of(dot_in_warp(query, reinterpret_cast<const T*>(row), stride,
                                      problem.queries.length, problem.by_distance),
                          id);
    });
  }
  if (threadIdx.x % kWarpSize == 0) problem.scored[index] = result;
}

__global__ void __launch_bounds__(kMostRankThreads, 1)
    rank_kernel(const __grid_constant__ RescoreProblem problem) {
  extern __shared__ Scored shared[];
  const int64_t count = problem.candidate_count;
  Scored* items = problem.scored + blockIdx.x * count;
  if (count <= kMostSharedCandidates) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) shared[i] = items[i];
    items = shared;
    sort_in_block(shared, static_cast<int>(count));
  } else {
    sort_in_block(items, count);
  }
  for (int64_t i = threadIdx.x; i < problem.k; i += blockDim.x) problem.write(blockIdx.x, i, items);
}

}  // namespace

void rescore(const RescoreProblem& problem, const Queue& queue) {
  const int64_t count = problem.candidate_count;
  visit_float(problem.queries.dtype, [&]<class Query>(Query) {
    const int64_t blocks = ceil_div(problem.queries.count * count, kScoreThreads / kWarpSize);
    launch(score_kernel<Query>, {blocks, kScoreThreads}, queue.stream, problem);
  });
  const int threads =
      smaller<int64_t>(round_up(larger(count / 2, problem.k), kWarpSize), kMostRankThreads);
  const int shared_bytes = count <= kMostSharedCandidates ? count * sizeof(Scored) : 0;
  launch(rank_kernel, {problem.queries.count, threads, shared_bytes}, queue.stream, problem);
}

}  // namespace rabbet::detail::gpu
