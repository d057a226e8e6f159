// From a warp's tensor-core results to its queries' lists. The Hopper and the direct scan end in
// this for a plain Hamming search, and in sieve.cuh for any other.
//
// The warp has 16 queries and a tile of 64 kChains codes. As both matrix instructions leave them, a
// thread holds codes 8 j + 2 (lane % 4) + {0, 1} for queries lane / 4 + {0, 8}, in
// scores[4 j + 2 * (which query) + (which code)].
//
// Its codes for one query form kChains chains of 16, by j % kChains. A score is
// 16 * (distance - the query's offset) + (place in the chain), so the least score of a chain also
// says which code it is, and no register need be indexed at run time.
#pragma once

#include "ops/bits/search/kernels.h"
#include "ops/bits/search/select.cuh"

namespace rabbet::detail::gpu {

inline constexpr int kChainRows = GpuSearchPlan::kChainRows;

/// The score, give or take a distance's worth, of a row that is masked or past the end.
inline constexpr int32_t kExcluded = 1 << 30;
static_assert(kExcluded / kChainRows - 2 * bits::kMaxBits > bits::kMaxBits + 1);

/// In shared memory, and used by one warp only.
struct alignas(16) QueryState {
  Key bound;
  int32_t offset;
  int32_t count;

  /// Nothing is under the bound of a query that only pads its group.
  __device__ static QueryState starting(const SearchProblem& problem, const SearchRound& round,
                                        int64_t query, int32_t offset) {
    if (query >= problem.queries.count) return {0, 0, 0};
    return {round.first ? kNoBound : round.standings[query].bound, offset, 0};
  }
};

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ int64_t first_tile_of(const SearchRound& round, int worker) {
  return wrapped_sum(round.first_tile, round.order.at(worker), round.order.count);
}

/// Calls function(first row, first row of the next tile) for each tile of a worker.
template <class Index, class Function>
__device__ __forceinline__ void for_each_tile(const SearchRound& round, int worker, int tile_rows,
                                              const Function& function) {
  const auto count = static_cast<Index>(round.order.count);
  const auto step = static_cast<Index>(round.worker_step);
  auto tile = static_cast<Index>(first_tile_of(round, worker));
#pragma unroll 1
  for (auto left = static_cast<Index>(round.tiles - worker); left > 0; left -= round.workers) {
    const Index next = wrapped_sum(tile, step, count);
    function(tile * tile_rows, next * tile_rows);
    tile = next;
  }
}

/// From one query's list to the same worker's for the next query.
__device__ __forceinline__ int list_pitch(const SearchProblem& problem) {
  return problem.workers * problem.capacity;
}

__device__ __forceinline__ bool is_full(int count, int capacity) {
  return count + GpuSearchPlan::kListLanes > capacity;
}

/// Cuts each full list of a warp down to its best keys, which also tightens its query's bound.
template <int kQueries>
__device__ __forceinline__ void make_room(const SearchProblem& problem, QueryState* states,
                                          Key* lists) {
  const int lane = WarpTeam::member();
  const unsigned full =
      __ballot_sync(kAllLanes, lane < kQueries && is_full(states[lane].count, problem.capacity));
#pragma unroll 1
  for (unsigned left = full; left != 0; left &= left - 1) {
    const int query = __ffs(left) - 1;
    QueryState state = states[query];
    keep_smallest(WarpTeam{}, lists + query * list_pitch(problem), problem.k,
                  problem.k + (problem.capacity - problem.k) / 4, state.count, state.bound);
    if (lane == 0) states[query] = state;
  }
  __syncwarp();
}

template <int kChains>
class Filter {
 public:
  using Scores = uint32_t[2 * kChainRows * kChains];

  /// The place in its chain of a tile's code.
  __device__ static constexpr int place_of(int code) { return code / (8 * kChains) * 2 + code % 2; }

  /// `states` are those of the warp's queries.
  __device__ Filter(QueryState* states, int64_t first_row)
      : states_(states), first_row_(first_row) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const QueryState state = states[query_of(which)];
      limits_[which] = (distance_limit(state.bound, first_row) - state.offset) * kChainRows;
    }
  }

  /// Whether any code may be under its query's bound. This is all that most tiles cost.
  __device__ __forceinline__ bool finds_any(const Scores& scores) {
    bool found = false;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      int32_t least = INT32_MAX;
#pragma unroll
      for (int chain = 0; chain < kChains; ++chain) {
        int32_t best = min(static_cast<int32_t>(scores[index(which, chain, 0)]),
                           static_cast<int32_t>(scores[index(which, chain, 1)]));
#pragma unroll
        for (int place = 2; place < kChainRows; place += 2) {
          best = __vimin3_s32(best, scores[index(which, chain, place)],
                              scores[index(which, chain, place + 1)]);
        }
        best_[which][chain] = best;
        least = min(least, best);
      }
      found |= least < limits_[which];
    }
    return __any_sync(kAllLanes, found);
  }

  /// After finds_any: lists those codes. `lists` is the worker's for the warp's first query.
  __device__ __forceinline__ void collect(const Scores& scores, const SearchProblem& problem,
                                          Key* lists, bool seeds) {
    for (;;) {
      unsigned own = 0;
#pragma unroll
      for (int i = 0; i < 2 * kChains; ++i) {
        own |= best_[i / kChains][i % kChains] < limits_[i / kChains] ? 1U << i : 0;
      }
      const unsigned chains = __reduce_or_sync(kAllLanes, own);
      bool filled = false;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        if ((chains >> which * kChains & ((1 << kChains) - 1)) == 0) continue;
        QueryState state = states_[query_of(which)];
        Key* list = lists + query_of(which) * list_pitch(problem);
#pragma unroll
        for (int chain = 0; chain < kChains; ++chain) {
          if ((chains >> (which * kChains + chain) & 1) == 0) continue;
          drain(scores, which, chain, state, list, problem.capacity, seeds);
        }
        __syncwarp();
        if (lane() % 4 == 0) states_[query_of(which)].count = state.count;
        filled |= is_full(state.count, problem.capacity);
      }
      __syncwarp();
      if (!__any_sync(kAllLanes, filled)) return;
      make_room<GpuSearchPlan::kWarpQueries>(problem, states_, lists);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int query_of(int which) { return lane() / 4 + 8 * which; }
  __device__ static constexpr int index(int which, int chain, int place) {
    return 4 * (place / 2 * kChains + chain) + 2 * which + place % 2;
  }

  /// Takes a chain's codes, best first, until they reach the bound or the list is full.
  __device__ __forceinline__ void drain(const Scores& scores, int which, int chain,
                                        QueryState& state, Key* list, int capacity, bool seeds) {
    int32_t& best = best_[which][chain];
#pragma unroll 1
    do {
      const int place = best & (kChainRows - 1);
      const int code = 8 * (place / 2 * kChains + chain) + lane() % 4 * 2 + place % 2;
      const Key key = make_key(state.offset + (best >> 4), first_row_ + code);
      const bool wanted = best < limits_[which] && key < state.bound;
      const bool takes = wanted && !is_full(state.count, capacity);
      const unsigned takers = __ballot_sync(kAllLanes, takes) >> (lane() & ~3) & 15;
      if (takes) list[state.count + __popc(takers & ((1U << lane() % 4) - 1))] = key;
      state.count += __popc(takers);

      // The chain's next best score is the least that is above the one taken. In unsigned
      // arithmetic, the differences of all the others wrap round to huge numbers.
      const uint32_t passed = ~static_cast<uint32_t>(best);
      uint32_t gaps[2] = {kExcluded + passed, kExcluded + passed};
#pragma unroll
      for (int i = 0; i < kChainRows; ++i) {
        gaps[i % 2] = __viaddmin_u32(scores[index(which, chain, i)], passed, gaps[i % 2]);
      }
      if (takes) best = static_cast<int32_t>(min(gaps[0], gaps[1]) - passed);
      if (!wanted || (takes && seeds)) best = kExcluded;
    } while (__any_sync(kAllLanes, best < limits_[which] && !is_full(state.count, capacity)));
  }

  QueryState* states_;
  int64_t first_row_;
  int32_t limits_[2];
  int32_t best_[2][kChains];
};

}  // namespace rabbet::detail::gpu
