#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/dtypes.h"
#include "core/interrupt.h"
#include "core/layout.h"
#include "ops/bits/search/plan.h"
#include "ops/bits/search/scores.h"

namespace rabbet::detail {

/// A query and a row within its radius.
struct alignas(16) Match {
  int64_t query;
  Key key;

  RABBET_HOST_DEVICE bool operator<(const Match& other) const {
    return query != other.query ? query < other.query : key < other.key;
  }
};

/// How many of `count` sorted matches are less than `match`.
RABBET_HOST_DEVICE int64_t count_less(const Match* sorted, int64_t count, Match match) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (sorted[middle] < match) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

/// A search within a radius has one bound for all queries. Its workers have no lists: they add to
/// one array of matches, in any order, and that is sorted at the end.
struct Matches {
  Key bound;
  int64_t* count;  ///< Null in any other search. It goes on counting past the capacity.
  int64_t capacity;
  Match* found;
  Match* spare;  ///< As large as `found`, for sorting on a GPU.
  int64_t queries;
  int64_t* offsets;

  /// How many are sorted and written.
  [[nodiscard]] RABBET_HOST_DEVICE int64_t kept() const { return *count > capacity ? 0 : *count; }

  RABBET_HOST_DEVICE void write_offset(int64_t query, const Match* sorted) const {
    offsets[query] = query == queries ? *count : count_less(sorted, kept(), {query, 0});
  }
};

/// All that a search may have beyond the k nearest by Hamming distance. An array with an entry for
/// each query starts at the first query of the call, not of the batch. Absent ones are null.
struct SearchOptions {
  int64_t first_query;  ///< The batch's.
  Rows query_masks;     ///< A row of bools for each query.
  /// On a GPU, the batch's rows of query_masks as bits; see pack_masks.
  uint8_t* mask_bits;
  const Estimate* estimates;
  const RowFactors* factors;
  const int32_t* query_tags;
  const int32_t* row_tags;
  Matches matches;
};

/// The most bytes, up to 16, at whose multiples all the rows start.
inline int alignment_of(const Rows& rows) {
  int bytes = 16;
  while (!rows.rows_aligned(bytes)) bytes /= 2;
  return bytes;
}

/// A batch of queries, and the workers' lists for them. A row of `queries` has all of a query's
/// planes, each as long as a code.
struct SearchProblem {
  Rows queries;
  Rows codes;
  const uint8_t* mask;  ///< Null to keep every row.
  int k;
  Neighbors out;
  int workers;  ///< A worker that has two lists for a query counts as two.
  int capacity;
  Key* lists;      ///< [query][worker][capacity]
  int32_t* sizes;  ///< [query][worker]
  SearchOptions options;

  [[nodiscard]] RABBET_HOST_DEVICE Measure measure() const { return out.measure; }
  [[nodiscard]] RABBET_HOST_DEVICE bool has_radius() const {
    return options.matches.count != nullptr;
  }

  [[nodiscard]] RABBET_HOST_DEVICE Key* list(int64_t query, int worker) const {
    return lists + (query * workers + worker) * capacity;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int32_t& size(int64_t query, int worker) const {
    return sizes[query * workers + worker];
  }
  [[nodiscard]] RABBET_HOST_DEVICE bool keeps(int64_t row) const {
    return row < codes.count && (mask == nullptr || mask[row] != 0);
  }
};

/// What a merge leaves for the next round.
struct Standing {
  Key bound;
  int32_t count;  ///< How many best keys the query has so far.
};

/// One scan on a GPU, and the merge after it.
struct SearchRound {
  TileOrder order;
  int64_t first_tile;
  int64_t tiles;
  int64_t worker_step;  ///< From one of a worker's tiles to its next.
  int workers;          ///< The workers that have a tile in this round.
  int lists;            ///< How many lists those workers have for each query.
  bool first;           ///< There are no standings yet.
  bool seeds;           ///< This is the seeding round; see GpuSearchPlan.
  bool last;
  Standing* standings;  ///< [query]
  Key* best;            ///< [query][k], in no order.
};

struct RescoreProblem {
  using VectorTypes = TypeList<int8_t, Float16, BFloat16, float, double>;

  Rows queries;
  const char* vectors;
  DType vector_dtype;
  int64_t vector_count;
  int64_t row_stride_bytes;
  int64_t element_stride_bytes;
  const int64_t* candidates;
  int64_t candidate_count;  ///< For each query.
  Scored* scored;           ///< [query][candidate]
  int64_t k;
  float* scores;
  int64_t* ids;
  bool by_distance;  ///< The score is minus the squared distance, and not the dot product.

  [[nodiscard]] RABBET_HOST_DEVICE bool has_row(int64_t id) const {
    return id >= 0 && id < vector_count;
  }

  /// Writes one result from a query's candidates, of which the first k are sorted.
  RABBET_HOST_DEVICE void write(int64_t query, int64_t rank, const Scored* sorted) const {
    write(query, rank, rank < candidate_count ? sorted[rank] : Scored::skipped());
  }

  RABBET_HOST_DEVICE void write(int64_t query, int64_t rank, Scored result) const {
    scores[query * k + rank] = result.score();
    ids[query * k + rank] = result.id;
  }
};

RABBET_DECLARE_KERNELS(void rescore(const RescoreProblem& problem, const Queue& queue);)

/// `prepared` has plan.query_bytes for each plane of each query, and once more.
RABBET_DECLARE_CPU_KERNELS(void search(const SearchProblem& problem, const CpuSearchPlan& plan,
                                       char* prepared, Interruption& interruption);)

// What the CPU kernels need of the standard library, compiled once for all instruction sets.
namespace cpu {
/// Moves the k smallest keys to the front, and returns the bound that they give.
Key keep_smallest(Key* keys, int count, int k);
/// Writes a query's results from its workers' lists, which it uses up.
void merge(const SearchProblem& problem, int64_t query);
/// Sorts the matches and writes them.
void write_matches(const SearchProblem& problem);
/// Writes a query's results from its scored candidates.
void rank(const RescoreProblem& problem, int64_t query);
}  // namespace cpu

namespace gpu {
void scan(const SearchProblem& problem, const SearchRound& round, const Queue& queue);
void sieve(const SearchProblem& problem, const SearchRound& round, const Queue& queue);
void scan_held(const SearchProblem& problem, const SearchRound& round, const Queue& queue);
void scan_staged(const SearchProblem& problem, const SearchRound& round, const Queue& queue);
void scan_short_rows(const SearchProblem& problem, const SearchRound& round, const Queue& queue);
/// The whole search, for a shape that FewCodes suits.
void search_few_codes(const SearchProblem& problem, const Queue& queue);
void merge(const SearchProblem& problem, const SearchRound& round, const Queue& queue);
/// Fills mask_bits from query_masks, in the order in which a Sieve's lanes want them.
void pack_masks(const SearchProblem& problem, const Queue& queue);
void clear_matches(const SearchProblem& problem, const Queue& queue);
void write_matches(const SearchProblem& problem, const Queue& queue);
}  // namespace gpu

namespace sm90 {
void scan(const SearchProblem& problem, const SearchRound& round, const GpuSearchPlan& plan,
          const Queue& queue);
void sieve(const SearchProblem& problem, const SearchRound& round, const GpuSearchPlan& plan,
           const Queue& queue);
}  // namespace sm90

}  // namespace rabbet::detail
