// The direct scan, on any GPU, for codes of any length and alignment. A warp is one worker for 16
// queries, and no tile passes through shared memory. Neighbouring warps take the same tiles for
// different queries, so all but the first find them in L1.
#include "ops/bits/search/sieve.cuh"
#include "ops/bits/search/warp_tile.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kSieveWarps = 4;
using WarpFilter = Filter<kTileRows / 64>;

/// What a Sieve needs of a tile: the bits that each code has in common with each of the lane's two
/// rows of queries, and all its set bits, which are those in common with a row of ones.
struct Counts {
  TileSums common = {};
  TileSums ones = {};
};

template <class Load>
__device__ __forceinline__ void add_step(Counts& counts, const LaneQueries& queries, int byte,
                                         int left, const Load& load) {
  uint4 pieces[kTileRows / 8];
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) pieces[j] = load(j);
  const auto add = [&](uint32_t* sums, uint4 upper, uint4 lower) {
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
      count_common(sums + 4 * j, {upper.x, lower.x, upper.y, lower.y}, pieces[j].x, pieces[j].y);
      count_common(sums + 4 * j, {upper.z, lower.z, upper.w, lower.w}, pieces[j].z, pieces[j].w);
    }
  };
  add(counts.ones, first_bytes(left), uint4{});
  add(counts.common, queries.piece(0, byte, left), queries.piece(1, byte, left));
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    scan_kernel(const __grid_constant__ SearchProblem problem,
                const __grid_constant__ SearchRound round, int groups) {
  __shared__ QueryState all_states[kWarps][kWarpQueries];
  __shared__ uint4 query_ends[kWarps][kWarpQueries];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, global_thread() / kWarpSize, 0);
  const int worker = warp / groups;
  const int first_query = warp % groups * kWarpQueries;
  if (worker >= round.workers) return;

  QueryState* states = all_states[warp % kWarps];
  uint4* ends = query_ends[warp % kWarps];
  if (lane < kWarpQueries) {
    states[lane] = QueryState::starting(problem, round, first_query + lane, 0);
    load_end(problem.queries, first_query + lane, ends[lane]);
  }
  __syncwarp();

  const LaneQueries queries{{problem.queries, first_query}, ends};
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t) {
    TileSums scores = {};
    score_tile<kChainRows>(scores, queries, problem, first_row,
                           [](int code) { return WarpFilter::place_of(code); });
    WarpFilter filter(states, first_row);
    if (filter.finds_any(scores)) {
      filter.collect(scores, problem, problem.list(afresh(first_query), worker), round.seeds);
    }
  });
  if (lane < kWarpQueries && first_query + lane < problem.queries.count) {
    problem.size(first_query + lane, worker) = states[lane].count;
  }
}

__global__ void __launch_bounds__(kSieveWarps* kWarpSize, 3)
    sieve_kernel(const __grid_constant__ SearchProblem problem,
                 const __grid_constant__ SearchRound round, int groups) {
  using WarpSieve = Sieve<Overlap, kTileRows / 64>;
  using Terms = WarpSieve::Terms;
  struct Shared {
    WarpSieve::Queries queries;
    Terms terms;
    uint4 ends[kWarpQueries];
    int32_t ones[kTileRows];
  };
  __shared__ Shared all_shared[kSieveWarps];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, global_thread() / kWarpSize, 0);
  const int worker = warp / groups;
  const int first_query = warp % groups * WarpSieve::kQueries;
  if (worker >= round.workers) return;

  Shared& shared = all_shared[warp % kSieveWarps];
  if (lane < WarpSieve::kQueries) {
    const int ones = start_query(problem, first_query + lane, shared.ends[lane]);
    shared.queries.start(problem, round, first_query, ones);
  }
  __syncwarp();

  const LaneQueries queries{{problem.queries, first_query}, shared.ends};
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t) {
    const Terms::Details details[] = {Terms::read(problem, first_row + lane),
                                      Terms::read(problem, first_row + kWarpSize + lane)};
    Counts counts;
    add_tile(counts, queries, problem.codes, first_row);
#pragma unroll
    for (int i = 0; i < kTileRows / 4; ++i) {
      if (lane < 4) shared.ones[i / 2 * 8 + 2 * lane + i % 2] = counts.ones[i / 2 * 4 + i % 2];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int code = i * kWarpSize + lane;
      shared.terms.set(code, problem.measure(), shared.ones[code], details[i]);
    }
    __syncwarp();
    const WarpSieve::Tile tile(shared.terms, first_row);
    WarpSieve(problem, shared.queries, tile, counts.common, first_query).sift(worker, round.seeds);
  });
  shared.queries.finish(problem, first_query, worker);
}

}  // namespace

void sieve(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int groups = ceil_div(problem.queries.count, kWarpQueries);
  launch(sieve_kernel, {ceil_div(groups * round.workers, kSieveWarps), kSieveWarps * kWarpSize},
         queue.stream, problem, round, groups);
}

void scan(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int groups = ceil_div(problem.queries.count, kWarpQueries);
  launch(scan_kernel, {ceil_div(groups * round.workers, kWarps), kWarps * kWarpSize}, queue.stream,
         problem, round, groups);
}

}  // namespace rabbet::detail::gpu
