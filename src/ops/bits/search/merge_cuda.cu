// After a scan: a block gathers one query's lists and its best keys so far in shared memory, and
// keeps the k smallest. They give the next round its bound or, sorted, the result.
#include <bit>
#include <cub/warp/warp_scan.cuh>

#include "cuda/overlap.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/bits/search/kernels.h"
#include "ops/bits/search/select.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kLeastThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int kKeysEach = 4;

/// Up to this many keys, sorting all of them by counting is faster than selecting the best first.
constexpr int kFewKeys = kLeastThreads;

/// What the keys are cut down to while more are to come.
RABBET_HOST_DEVICE int spare_keys(int k) { return larger(k + k / 8, kFewKeys); }

/// The keys that shared memory holds, apart from those that one pass over the lists adds.
RABBET_HOST_DEVICE int held_keys(int k) { return 2 * spare_keys(k); }

/// What WarpTeam in select.cuh is for a warp, for a whole block.
struct BlockTeam {
  using WarpScan = cub::WarpScan<int>;
  struct Shared {
    Key last_below[kWarpSize];
    Key first_above[kWarpSize];
    int below[kWarpSize];
    int added[kWarpSize];
    WarpScan::TempStorage scan[kWarpSize];
  };
  Shared& shared;

  __device__ static int size() { return blockDim.x; }
  __device__ static int member() { return threadIdx.x; }

  __device__ Census total(const Census& own) const {
    const Census sum = WarpTeam::total(own);
    __syncthreads();
    if (lane() == 0) {
      shared.last_below[warp()] = sum.last_below;
      shared.first_above[warp()] = sum.first_above;
      shared.below[warp()] = sum.below;
    }
    __syncthreads();
    return WarpTeam::total(
        lane() < warps()
            ? Census{shared.last_below[lane()], shared.first_above[lane()], shared.below[lane()]}
            : Census{});
  }

  /// Reserves `own` places for this member after the first `count`, and returns where they start.
  /// `count` grows by all that the members reserve. The block must synchronise before the next
  /// call.
  __device__ int claim(int own, int& count) const {
    int before = 0;
    int in_warp = 0;
    WarpScan(shared.scan[warp()]).ExclusiveSum(own, before, in_warp);
    if (lane() == 0) shared.added[warp()] = in_warp;
    __syncthreads();
    const int added = lane() < warps() ? shared.added[lane()] : 0;
    before += count + __reduce_add_sync(kAllLanes, lane() < warp() ? added : 0);
    count += __reduce_add_sync(kAllLanes, added);
    return before;
  }

  __device__ int append(Key* keys, int count, bool takes, Key key) const {
    const int at = claim(takes ? 1 : 0, count);
    if (takes) keys[at] = key;
    __syncthreads();
    return count;
  }

 private:
  __device__ static int lane() { return member() % kWarpSize; }
  __device__ static int warp() { return member() / kWarpSize; }
  __device__ static int warps() { return size() / kWarpSize; }
};

/// Fills `starts` with where each list would begin if they lay end to end, and returns their total.
__device__ int measure_lists(const BlockTeam& team, const SearchProblem& problem, int workers,
                             int* starts) {
  int total = 0;
  for (int first = 0; first < workers; first += team.size()) {
    const int worker = first + team.member();
    const int start = team.claim(worker < workers ? problem.size(blockIdx.x, worker) : 0, total);
    if (worker < workers) starts[worker] = start;
    __syncthreads();
  }
  return total;
}

/// A thread's keys of the pass that begins at `first`, with kNoBound past the end.
__device__ __forceinline__ void read_lists(Key (&keys)[kKeysEach], const SearchProblem& problem,
                                           const int* starts, int workers, int first, int total) {
  const auto place = [&](int i) -> int { return first + i * blockDim.x + threadIdx.x; };
  int lists[kKeysEach] = {};
  for (int range = workers; range > 1; range -= range / 2) {
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      if (starts[lists[i] + range / 2] <= place(i)) lists[i] += range / 2;
    }
  }
#pragma unroll
  for (int i = 0; i < kKeysEach; ++i) {
    keys[i] = place(i) < total ? problem.list(blockIdx.x, lists[i])[place(i) - starts[lists[i]]]
                               : kNoBound;
  }
}

__device__ void sort_few(Key* keys, int count) {
  Key own = 0;
  int rank = 0;
  if (threadIdx.x < count) {
    own = keys[threadIdx.x];
#pragma unroll 8
    for (int i = 0; i < count; ++i) rank += keys[i] < own ? 1 : 0;
  }
  __syncthreads();
  if (threadIdx.x < count) keys[rank] = own;
  __syncthreads();
}

__global__ void __launch_bounds__(kMostThreads, 1)
    merge_kernel(const __grid_constant__ SearchProblem problem,
                 const __grid_constant__ SearchRound round) {
  extern __shared__ Key keys[];
  __shared__ int starts[GpuSearchPlan::kMostWorkers];
  __shared__ BlockTeam::Shared shared;
  follow_previous_kernel();

  const BlockTeam team{shared};
  const int64_t query = blockIdx.x;
  const int k = problem.k;
  auto [bound, count] = round.first ? Standing{kNoBound, 0} : round.standings[query];
  const int total = measure_lists(team, problem, round.lists, starts);
  Key* best = round.best + query * k;
  for (int i = threadIdx.x; i < count; i += blockDim.x) keys[i] = best[i];
  __syncthreads();

  const int pass_keys = kKeysEach * blockDim.x;
  for (int first = 0; first < total; first += pass_keys) {
    Key found[kKeysEach];
    read_lists(found, problem, starts, round.lists, first, total);
    int own = 0;
#pragma unroll
    for (const Key key : found) own += key < bound ? 1 : 0;
    int at = team.claim(own, count);
#pragma unroll
    for (const Key key : found) {
      if (key < bound) keys[at++] = key;
    }
    __syncthreads();
    const bool ends = first + pass_keys >= total;
    const int most = ends ? larger(k, kFewKeys) : spare_keys(k);
    if (count > (ends ? most : held_keys(k))) keep_smallest(team, keys, k, most, count, bound);
  }

  if (count <= kFewKeys) {
    sort_few(keys, count);
    if (count >= k) bound = keys[k - 1] + 1;
    count = smaller(count, k);
  } else if (round.last) {
    sort_in_block(keys, count);
  }

  if (round.last) {
    for (int i = threadIdx.x; i < k; i += blockDim.x) problem.out.write(query * k, i, keys, count);
  } else {
    if (round.seeds) count = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) best[i] = keys[i];
    if (threadIdx.x == 0) round.standings[query] = {bound, count};
  }
}

int shared_bytes(int k, int threads) { return (held_keys(k) + kKeysEach * threads) * sizeof(Key); }

}  // namespace

void merge(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  // As many threads as still let all the blocks run at once.
  const uint64_t share = int64_t{kMostThreads} * queue.caps.sm_count / problem.queries.count;
  const int threads =
      smaller<uint64_t>(std::bit_floor(larger<uint64_t>(share, kLeastThreads)), kMostThreads);
  allow_all_shared_memory<merge_kernel>(queue.caps);
  const Grid grid{problem.queries.count, threads, shared_bytes(problem.k, threads)};
  launch(merge_kernel, starting_early(grid, queue), queue.stream, problem, round);
}

}  // namespace rabbet::detail::gpu
