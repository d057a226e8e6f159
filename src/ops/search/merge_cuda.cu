// After a scan: a block gathers one query's lists and its best keys so far in shared memory, and
// keeps the k smallest. They give the next round its bound or, sorted, the result.
#include <cub/block/block_scan.cuh>

#include "cuda/overlap.cuh"
#include "ops/search/kernels.h"
#include "ops/search/select.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kListsEach = GpuSearchPlan::kMostWorkers / kThreads;
constexpr int kKeysEach = 8;
constexpr int kPassKeys = kThreads * kKeysEach;
constexpr int kBufferKeys = bits::kMaxNeighbors * 3 / 2 + kPassKeys;

using PrefixSum = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

/// As WarpTeam.
struct BlockTeam {
  static constexpr int kSize = kThreads;

  struct Shared {
    Key last_below[kWarps];
    Key first_above[kWarps];
    int below[kWarps];
    PrefixSum::TempStorage prefix_sum;
  };
  Shared& shared;

  __device__ static int member() { return threadIdx.x; }

  __device__ Census total(const Census& own) const {
    const Census warp = WarpTeam::total(own);
    const int lane = WarpTeam::member();
    __syncthreads();
    if (lane == 0) {
      shared.last_below[member() / kWarpSize] = warp.last_below;
      shared.first_above[member() / kWarpSize] = warp.first_above;
      shared.below[member() / kWarpSize] = warp.below;
    }
    __syncthreads();
    return WarpTeam::total(lane < kWarps ? Census{shared.last_below[lane], shared.first_above[lane],
                                                  shared.below[lane]}
                                         : Census{});
  }

  /// Where a member's `own` keys go among those of all, who have `all`.
  __device__ int place(int own, int& all) const {
    int before = 0;
    PrefixSum(shared.prefix_sum).ExclusiveSum(own, before, all);
    return before;
  }

  __device__ int append(Key* keys, int count, bool takes, Key key) const {
    int added = 0;
    const int at = count + place(takes ? 1 : 0, added);
    if (takes) keys[at] = key;
    __syncthreads();
    return count + added;
  }
};

/// Fills `starts` with where each list would begin if they lay end to end, and returns their total.
__device__ int measure_lists(const BlockTeam& team, const SearchProblem& problem, int workers,
                             int* starts) {
  int sizes[kListsEach];
  int own = 0;
#pragma unroll
  for (int i = 0; i < kListsEach; ++i) {
    const int worker = threadIdx.x * kListsEach + i;
    sizes[i] = worker < workers ? problem.size(blockIdx.x, worker) : 0;
    own += sizes[i];
  }
  int total = 0;
  int start = team.place(own, total);
#pragma unroll
  for (int i = 0; i < kListsEach; ++i) {
    starts[threadIdx.x * kListsEach + i] = start;
    start += sizes[i];
  }
  __syncthreads();
  return total;
}

/// A thread's keys of the pass that begins at `first`, with kNoBound past the end.
__device__ __forceinline__ void read_lists(Key (&keys)[kKeysEach], const SearchProblem& problem,
                                           const int* starts, int workers, int first, int total) {
  int lists[kKeysEach] = {};
  // A binary search, from the largest power of two below the number of lists.
  for (int step = (1U << (32 - __clz(workers - 1))) / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      const int at = first + i * kThreads + threadIdx.x;
      if (starts[lists[i] + step] <= at) lists[i] += step;
    }
  }
#pragma unroll
  for (int i = 0; i < kKeysEach; ++i) {
    const int at = first + i * kThreads + threadIdx.x;
    keys[i] = at < total ? problem.list(blockIdx.x, lists[i])[at - starts[lists[i]]] : kNoBound;
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    merge_kernel(const __grid_constant__ SearchProblem problem,
                 const __grid_constant__ SearchRound round) {
  __shared__ Key keys[kBufferKeys];
  __shared__ int starts[GpuSearchPlan::kMostWorkers];
  __shared__ BlockTeam::Shared shared;
  follow_previous_kernel();

  const BlockTeam team{shared};
  const int64_t query = blockIdx.x;
  const int k = problem.k;
  auto [bound, count] = round.first ? Standing{kNoBound, 0} : round.standings[query];
  const int total = measure_lists(team, problem, round.workers, starts);
  Key* best = round.best + query * k;
  for (int i = threadIdx.x; i < count; i += kThreads) keys[i] = best[i];

  for (int first = 0; first < total; first += kPassKeys) {
    Key found[kKeysEach];
    read_lists(found, problem, starts, round.workers, first, total);
    int own = 0;
#pragma unroll
    for (const Key key : found) own += key < bound ? 1 : 0;
    int added = 0;
    int at = count + team.place(own, added);
#pragma unroll
    for (const Key key : found) {
      if (key < bound) keys[at++] = key;
    }
    count += added;
    __syncthreads();
    const bool ends = first + kPassKeys >= total;
    if (ends ? count >= k : count + kPassKeys > kBufferKeys) {
      keep_smallest(team, keys, k, ends ? k : k + k / 8 + 16, count, bound);
    }
  }

  if (round.last) {
    sort_in_block(keys, count);
    for (int i = threadIdx.x; i < k; i += kThreads) problem.out.write(query * k, i, keys, count);
  } else {
    if (round.seeds) count = 0;
    for (int i = threadIdx.x; i < count; i += kThreads) best[i] = keys[i];
    if (threadIdx.x == 0) round.standings[query] = {bound, count};
  }
}

}  // namespace

void merge(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  launch(merge_kernel, starting_early({problem.queries.count, kThreads}, queue), queue.stream,
         problem, round);
}

}  // namespace rabbet::detail::gpu
