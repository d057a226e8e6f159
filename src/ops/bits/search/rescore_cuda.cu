// rescore on any GPU: a team of lanes scores each candidate, and then a query's are put in order.
#include <bit>

#include "cuda/scalar.cuh"
#include "ops/bits/search/kernels.h"
#include "ops/bits/search/select.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMostRankThreads = 1024;
constexpr int kMostSharedCandidates = 48 * 1024 / sizeof(Scored);

/// Rows up to this long would leave most of a warp idle, and get a team of kSmallTeam lanes.
constexpr int kMostShortLength = 64;
constexpr int kSmallTeam = 4;

template <int kTeam, class Query, class Element>
__device__ __forceinline__ float part_of_dot(const Query* query, const Element* row, int64_t stride,
                                             int64_t length, bool by_distance) {
  float sum = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x % kTeam; i < length; i += kTeam) {
    const auto a = static_cast<float>(query[i]);
    const auto b = static_cast<float>(row[i * stride]);
    sum = by_distance ? fmaf(a - b, b - a, sum) : fmaf(a, b, sum);
  }
  return sum;
}

template <class Query, int kTeam>
__global__ void __launch_bounds__(kThreads, 4)
    score_kernel(const __grid_constant__ RescoreProblem problem) {
  const int64_t index = global_thread() / kTeam;
  const bool exists = index < problem.queries.count * problem.candidate_count;
  // A lane may leave only if its whole warp does, since all take part in the sum.
  if (kTeam == kWarpSize && !exists) return;
  const int64_t id = exists ? problem.candidates[index] : -1;
  float part = 0;
  if (problem.has_row(id)) {
    const Query* query = problem.queries.row<Query>(index / problem.candidate_count);
    const char* row = problem.vectors + id * problem.row_stride_bytes;
    visit_on_device(RescoreProblem::VectorTypes{}, problem.vector_dtype, [&]<class T>(T) {
      const int64_t stride = problem.element_stride_bytes / int64_t{sizeof(T)};
      part = part_of_dot<kTeam>(query, reinterpret_cast<const T*>(row), stride,
                                problem.queries.length, problem.by_distance);
    });
  }
  const float score = sum_over_team(part, kTeam);
  if (exists && threadIdx.x % kTeam == 0) {
    problem.scored[index] = problem.has_row(id) ? Scored::of(score, id) : Scored::skipped();
  }
}

/// A candidate's rank is the number of better ones, which a team of lanes counts. That is more work
/// than sorting, but it has no steps to wait between and spreads over every SM. It needs k <= c.
__global__ void __launch_bounds__(kThreads, 4)
    count_ranks_kernel(const __grid_constant__ RescoreProblem problem, int team) {
  const int count = problem.candidate_count;
  const int member = threadIdx.x & (team - 1);
  const auto [query, place] = divide(global_thread() >> (__ffs(team) - 1), count);
  const Scored* items = problem.scored + smaller(query, problem.queries.count - 1) * count;
  const Scored own = items[place];
  int better = 0;
#pragma unroll 4
  for (int i = member; i < count; i += team) {
    const Scored other = items[i];
    // An id that is given twice takes two ranks.
    better += other.order != own.order ? other.order < own.order
              : i < place              ? other.id <= own.id
                                       : other.id < own.id;
  }
  const int rank = sum_over_team(better, team);
  if (member == 0 && query < problem.queries.count && rank < problem.k)
    problem.write(query, rank, own);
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
  const int64_t all = problem.queries.count * count;
  visit_float(problem.queries.dtype, [&]<class Query>(Query) {
    const bool is_short = problem.queries.length <= kMostShortLength;
    launch(is_short ? score_kernel<Query, kSmallTeam> : score_kernel<Query, kWarpSize>,
           {ceil_div(all * (is_short ? kSmallTeam : kWarpSize), kThreads), kThreads}, queue.stream,
           problem);
  });
  // Counting wins for very short lists, and where sorting would leave most SMs idle.
  if (problem.k <= count && (count <= kWarpSize || all <= 1 << 14)) {
    // As many lanes for each candidate as the GPU can run at once.
    const int64_t share = smaller(int64_t{4} * kThreads * queue.caps.sm_count / all, count / 4);
    const int team = std::bit_floor<uint32_t>(smaller<int64_t>(larger(share, 1), kWarpSize));
    return launch(count_ranks_kernel, {ceil_div(all * team, kThreads), kThreads}, queue.stream,
                  problem, team);
  }
  const int threads =
      smaller<int64_t>(round_up(larger(count / 2, problem.k), kWarpSize), kMostRankThreads);
  const int shared_bytes = count <= kMostSharedCandidates ? count * sizeof(Scored) : 0;
  launch(rank_kernel, {problem.queries.count, threads, shared_bytes}, queue.stream, problem);
}

}  // namespace rabbet::detail::gpu
