// From a warp's tensor-core results to its queries' lists, for any search: by any score of
// scores.h, with a mask or a tag for each query, or within a radius.
//
// The sums lie in a thread's registers as filter.cuh describes. Under Overlap its two rows of sums
// are two queries, and under Estimate they are the two digits of one.
#pragma once

#include <type_traits>

#include "ops/bits/search/filter.cuh"

namespace rabbet::detail::gpu {

/// Where a query's packed mask has the 64 bits for one quarter of the lanes, of the
/// ScanLayout::kTileRows rows around `row`. They are in the order of those lanes' sums.
__device__ __forceinline__ uint8_t* mask_bits_at(const SearchProblem& problem, int64_t query,
                                                 int64_t row, int quarter) {
  const int64_t tiles = ceil_div(problem.codes.count, ScanLayout::kTileRows);
  const int64_t tile = query * tiles + static_cast<uint64_t>(row) / ScanLayout::kTileRows;
  return problem.options.mask_bits + tile * GpuSearchPlan::kMaskTileBytes + 8 * quarter;
}

/// What the scores need to know of a tile's rows, in shared memory. Each quarter of the lanes has
/// its own rows' terms together, padded so that the four start in different banks.
template <class Score, int kChains>
struct TileTerms {
  static constexpr bool kEstimates = std::is_same_v<Score, Estimate>;
  enum Kind : uint8_t { kOnes, kLength, kShift, kTag };

  alignas(16) uint32_t of[kEstimates ? ScanLayout::kEstimateTerms : 1][4][kChainRows * kChains + 4];

  /// What `set` needs from global memory. It is a step of its own, to be taken early.
  struct Details {
    RowFactors factors;
    int32_t tag;
    uint32_t kept;
  };

  __device__ static Details read(const SearchProblem& problem, int64_t row) {
    Details details = {{__builtin_nanf(""), 0}, 0, 0};
    if (row >= problem.codes.count) return details;
    if constexpr (kEstimates) {
      details.factors = problem.options.factors[row];
      if (problem.options.row_tags != nullptr) details.tag = problem.options.row_tags[row];
    } else {
      details.kept = problem.mask == nullptr ? 1 : problem.mask[row];
    }
    return details;
  }

  /// Sets the terms of `code + skipped`. Where `skipped` is a constant multiple of 8, a thread's
  /// codes share one address register.
  __device__ void set(unsigned code, Measure measure, int32_t ones, const Details& details,
                      int skipped = 0) {
    const auto at = [&](Kind kind) -> uint32_t& {
      return (&of[kind][code / 2 % 4][code / 8 * 2 + code % 2])[skipped / 4];
    };
    if constexpr (kEstimates) {
      at(kOnes) = Estimate::kTopLevel * ones;
      at(kLength) = __float_as_uint(details.factors.length);
      at(kShift) = __float_as_uint(details.factors.shift);
      at(kTag) = details.tag;
    } else {
      at(kOnes) = Overlap::term(measure, ones) + (details.kept != 0 ? 0 : Overlap::kExcludedTerm);
    }
  }

  /// This lane's terms from `first` on.
  __device__ Pack<uint32_t, 4> four(int kind, int first) const {
    return *reinterpret_cast<const Pack<uint32_t, 4>*>(&of[kind][threadIdx.x % 4][first]);
  }
};

template <class Score, int kChains>
class Sieve {
 public:
  static constexpr int kQueries = GpuSearchPlan::kWarpQueries / Score::kDigits;
  using Sums = uint32_t[2 * kChainRows * kChains];
  using Terms = TileTerms<Score, kChains>;

  /// The warp's queries, in shared memory.
  struct Queries {
    QueryState states[kQueries];
    /// An Estimate's offset moves to its state, which frees that field for the bits of its tag.
    alignas(16) Score scores[kQueries];

    /// Called by a lane for each query. An Overlap needs the query's set bits.
    __device__ void start(const SearchProblem& problem, const SearchRound& round,
                          int64_t first_query, int32_t ones) {
      const SearchOptions& options = problem.options;
      const int64_t query = first_query + lane();
      const bool exists = query < problem.queries.count;
      QueryState state = QueryState::starting(problem, round, query, ones);
      // A row that only pads its group may repeat a query. Its limit admits nothing only if it
      // counts that query's bits.
      state.offset = ones;
      if (exists && problem.has_radius()) state.bound = options.matches.bound;
      if constexpr (kEstimates) {
        Estimate estimate = exists ? options.estimates[options.first_query + query] : Estimate{};
        state.offset = static_cast<int32_t>(estimate.offset);
        if (exists && options.query_tags != nullptr) {
          estimate.offset = __int_as_float(options.query_tags[options.first_query + query]);
        }
        scores[lane()] = estimate;
      }
      states[lane()] = state;
      follow_bound(problem);
    }

    /// Called by a lane for each query.
    __device__ void follow_bound(const SearchProblem& problem) {
      if constexpr (!kEstimates) {
        const QueryState state = states[lane()];
        scores[lane()] = Overlap::of(problem.measure(), state.bound, state.offset);
      }
    }

    __device__ void finish(const SearchProblem& problem, int64_t first_query, int worker) const {
      if (lane() < kQueries && first_query + lane() < problem.queries.count) {
        problem.size(first_query + lane(), worker) = states[lane()].count;
      }
    }
  };

  /// A tile's terms, with the lane's share of those that every score needs in registers.
  struct Tile {
    const Terms& terms;
    int64_t first_row;
    Pack<uint32_t, 4> ones[kChainRows * kChains / 4];

    __device__ __forceinline__ Tile(const Terms& terms, int64_t first_row)
        : terms(terms), first_row(first_row) {
#pragma unroll
      for (int i = 0; i < kCodes / 4; ++i) ones[i] = terms.four(Terms::kOnes, 4 * i);
    }
  };

  /// Reads all that it can without `sums`, so that this may overlap their product.
  __device__ __forceinline__ Sieve(const SearchProblem& problem, Queries& queries, const Tile& tile,
                                   Sums& sums, int first_query)
      : problem_(problem), queries_(queries), tile_(tile), sums_(sums), first_query_(first_query) {
    const int64_t first_row = tile.first_row;
#pragma unroll
    for (int which = 0; which < kOwn; ++which) {
      scores_[which] = queries.scores[query_of(which)];
      if constexpr (kEstimates) {
        limits_[which] = Estimate::limit_from(queries.states[query_of(which)].bound, first_row);
      } else {
        limits_[which] = scores_[which].limit_from(first_row);
        kept_[which] = 0;
      }
    }
    if (masks()) [[unlikely]] {
#pragma unroll
      for (int which = 0; which < kOwn; ++which) kept_[which] = *mask_at(which, first_row);
    }
  }

  /// Asks L2 for the masks of a later tile.
  __device__ __forceinline__ void prefetch(int64_t first_row) const {
    if (!masks()) return;
#pragma unroll
    for (int which = 0; which < kOwn; ++which) {
      prefetch_to_l2(mask_at(which, first_row));
    }
  }

  /// Lists the codes that are under their query's bound. With `seeds`, only each chain's best.
  __device__ __forceinline__ void sift(int worker, bool seeds) {
    find_costs();
    bool found = false;
#pragma unroll
    for (int chain = 0; chain < kOwn * kChains; ++chain) {
      best_[chain] = least_of(chain);
      found |= best_[chain] < limits_[chain / kChains];
    }
    if (__any_sync(kAllLanes, found)) [[unlikely]] {
      collect(worker, seeds);
    }
  }

 private:
  using Cost = typename Score::Cost;
  using MaskBits = std::conditional_t<kChains == 1, uint16_t, uint64_t>;
  static_assert(sizeof(MaskBits) * 8 == kChainRows * kChains);

  static constexpr bool kEstimates = Terms::kEstimates;
  static constexpr int kOwn = kQueries / 8;            ///< A thread's queries.
  static constexpr int kCodes = kChainRows * kChains;  ///< A thread's codes.

  __device__ static Cost excluded() {
    return kEstimates ? static_cast<Cost>(__builtin_huge_valf()) : static_cast<Cost>(INT32_MAX);
  }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int query_of(int which) { return lane() / 4 + 8 * which; }

  __device__ bool masks() const { return !kEstimates && problem_.options.mask_bits != nullptr; }

  __device__ const MaskBits* mask_at(int which, int64_t first_row) const {
    const int64_t query = smaller<int>(first_query_ + query_of(which), problem_.queries.count - 1);
    return reinterpret_cast<const MaskBits*>(mask_bits_at(problem_, query, first_row, lane() % 4)) +
           static_cast<uint64_t>(first_row) % ScanLayout::kTileRows / (4 * kCodes);
  }

  __device__ __forceinline__ uint32_t& sum(int row, int code) const {
    return sums_[code / 2 * 4 + 2 * row + code % 2];
  }

  /// Cost `which * kCodes + code` replaces its sum. There are no registers for both.
  __device__ __forceinline__ Cost cost_at(int i) const {
    return bit_cast<Cost>(sum(i / kCodes, i % kCodes));
  }
  __device__ __forceinline__ void set_cost(int i, Cost cost) const {
    sum(i / kCodes, i % kCodes) = bit_cast<uint32_t>(cost);
  }

  __device__ __forceinline__ void find_costs() {
    if constexpr (kEstimates) {
      const int32_t offset = queries_.states[query_of(0)].offset;
#pragma unroll
      for (int i = 0; i < kCodes; ++i) {
        const int32_t common = sum(0, i) + Estimate::kBase * sum(1, i);
        set_cost(i, scores_[0].cost(
                        tile_.ones[i / 4].values[i % 4] + offset - 2 * common,
                        __uint_as_float(tile_.terms.four(Terms::kLength, i & ~3).values[i % 4]),
                        __uint_as_float(tile_.terms.four(Terms::kShift, i & ~3).values[i % 4])));
      }
      if (problem_.options.query_tags == nullptr) return;
      const uint32_t tag = __float_as_uint(scores_[0].offset);
#pragma unroll
      for (int i = 0; i < kCodes; i += 4) {
        const Pack<uint32_t, 4> tags = tile_.terms.four(Terms::kTag, i);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (tags.values[j] != tag) set_cost(i + j, excluded());
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCodes; ++i) {
#pragma unroll
        for (int which = 0; which < kOwn; ++which) {
          set_cost(which * kCodes + i,
                   scores_[which].cost(tile_.ones[i / 4].values[i % 4], sum(which, i)));
        }
      }
      if (!masks()) return;
#pragma unroll
      for (int i = 0; i < kOwn * kCodes; ++i) {
        if ((kept_[i / kCodes] >> i % kCodes & 1) == 0) set_cost(i, excluded());
      }
    }
  }

  /// A chain is kChainRows neighbouring costs. The minimum of floats passes over NaN.
  __device__ __forceinline__ Cost least_of(int chain) const {
    const auto cost = [&](int i) { return cost_at(chain * kChainRows + i); };
    Cost least = min(cost(0), cost(1));
#pragma unroll
    for (int i = 2; i < kChainRows; i += 2) {
      if constexpr (kEstimates) {
        least = min(least, min(cost(i), cost(i + 1)));
      } else {
        least = __vimin3_s32(least, cost(i), cost(i + 1));
      }
    }
    return least;
  }

  /// Takes a chain's best cost out of it, and returns its place there.
  __device__ __forceinline__ int take_best(int chain, bool seeds) {
    const int first = chain * kChainRows;
    int place = 0;
#pragma unroll
    for (int i = kChainRows - 1; i >= 0; --i)
      place = cost_at(first + i) == best_[chain] ? i : place;
#pragma unroll
    for (int i = 0; i < kChainRows; ++i)
      set_cost(first + i, i == place ? excluded() : cost_at(first + i));
    best_[chain] = seeds ? excluded() : least_of(chain);
    return place;
  }

  /// Each turn takes the best code of one chain, the same chain in every lane.
  __device__ __forceinline__ void collect(int worker, bool seeds) {
#pragma unroll 1
    for (;;) {
      unsigned own = 0;
#pragma unroll
      for (int i = 0; i < kOwn * kChains; ++i) own |= best_[i] < limits_[i / kChains] ? 1U << i : 0;
      const unsigned chains = __reduce_or_sync(kAllLanes, own);
      if (chains == 0) return;
      const int chain = __ffs(chains) - 1;
      Cost cost = 0;
      int place = 0;
#pragma unroll
      for (int i = 0; i < kOwn * kChains; ++i) {
        if (i != chain) continue;
        cost = best_[i];
        place = take_best(i, seeds);
      }
      const int which = chain / kChains;
      const bool passes = (own >> chain & 1) != 0;
      add(query_of(which),
          passes ? key_of(which, chain % kChains * kChainRows + place, cost) : kNoBound, worker);
    }
  }

  __device__ __forceinline__ Key key_of(int which, int code, Cost cost) const {
    const int64_t row = tile_.first_row + code / 2 * 8 + lane() % 4 * 2 + code % 2;
    if constexpr (kEstimates) {
      return Estimate::key(cost, row);
    } else {
      const uint32_t term = tile_.terms.of[Terms::kOnes][lane() % 4][code];
      const uint32_t weight = which == 0 ? scores_[0].weight : scores_[1].weight;
      return Overlap::key(problem_.measure(), queries_.states[query_of(which)].offset, term,
                          (term - cost) / weight, row);
    }
  }

  /// Lists each lane's key if it is under the bound. Four neighbouring lanes have one query.
  __device__ __forceinline__ void add(int query, Key key, int worker) const {
    QueryState state = queries_.states[query];
    const bool takes = key < state.bound;
    if (!kEstimates && problem_.has_radius()) {
      if (!takes) return;
      const Matches& matches = problem_.options.matches;
      const int64_t at = atomicAdd(reinterpret_cast<unsigned long long*>(matches.count), 1);
      if (at < matches.capacity) {
        matches.found[at] = {problem_.options.first_query + first_query_ + query, key};
      }
      return;
    }
    Key* lists = problem_.list(first_query_, worker);
    const unsigned takers = __ballot_sync(kAllLanes, takes) >> (lane() & ~3) & 15;
    const int at = state.count + __popc(takers & ((1U << lane() % 4) - 1));
    if (takes) lists[query * list_pitch(problem_) + at] = key;
    state.count += __popc(takers);
    __syncwarp();
    if (lane() % 4 == 0) queries_.states[query].count = state.count;
    __syncwarp();
    if (!__any_sync(kAllLanes, is_full(state.count, problem_.capacity))) return;
    make_room<kQueries>(problem_, queries_.states, lists);
    if (lane() < kQueries) queries_.follow_bound(problem_);
    __syncwarp();
  }

  const SearchProblem& problem_;
  Queries& queries_;
  const Tile& tile_;
  Sums& sums_;
  int first_query_;
  Score scores_[kOwn];
  Cost limits_[kOwn];
  MaskBits kept_[kOwn];
  Cost best_[kOwn * kChains];
};

}  // namespace rabbet::detail::gpu
