// From a panel's Hamming distances to the keys that may be under a query's bound, for every search
// but the plain Hamming one. It is what sieve.cuh is on a GPU.
#pragma once

#include "ops/bits/search/distances_cpu.h"
#include "ops/bits/search/kernels.h"

namespace rabbet::detail::RABBET_TARGET {

class Sieve {
 public:
  /// `first_query` is the first of a task's group, counted within the batch.
  Sieve(const SearchProblem& problem, int64_t first_query)
      : problem_(problem), options_(problem.options), first_query_(first_query) {}

  /// Must be called before a query's first panel, and again whenever its bound changes.
  void follow_bound(int query, Key bound) {
    if (problem_.measure() != Measure::kTanimoto) return;
    const auto* bytes = problem_.queries.row<uint8_t>(first_query_ + query);
    int ones = 0;
    for (int64_t i = 0; i < problem_.queries.length; ++i) ones += __builtin_popcount(bytes[i]);
    query_ones_[query] = ones;
    overlaps_[query] = Overlap::of(Measure::kTanimoto, bound, ones);
  }

  /// `kept` has a bit for each row that may be found. Only Tanimoto reads `ones`, the rows' set
  /// bits.
  void start_panel(int64_t first_row, uint64_t kept, const Distances& ones) {
    first_row_ = first_row;
    kept_ = kept;
    ones_ = ones;
    if (problem_.measure() != Measure::kEstimate) return;
    const auto rows = smaller<int64_t>(problem_.codes.count - first_row, kPanelRows);
    for (int64_t i = 0; i < rows; ++i) {
      lengths_[i] = options_.factors[first_row + i].length;
      shifts_[i] = options_.factors[first_row + i].shift;
    }
  }

  /// Returns a bit for each row that may be under the bound. An estimate's `distances` are its
  /// planes' weighted sum.
  [[nodiscard]] uint64_t find(int query, const Distances& distances, Key bound) const {
    if (problem_.measure() == Measure::kHamming) {
      return kept_ & below(distances, distance_limit(bound, first_row_));
    }
    Distances costs;
    if (problem_.measure() == Measure::kTanimoto) {
      const Overlap overlap = overlaps_[query];
      for (int row = 0; row < kPanelRows; ++row) {
        costs.of[row] = overlap.cost(term(row), common(query, distances, row));
      }
      return kept_ & below(costs, overlap.limit_from(first_row_));
    }
    const float limit = Estimate::limit_from(bound, first_row_);
    for (int row = 0; row < kPanelRows; ++row) {
      costs.of[row] = estimate(query, distances, row) < limit ? 0 : 1;
    }
    return kept_ & below(costs, 1);
  }

  /// The key of a row that `find` gave, or kNoBound if the query's mask or tag leaves it out.
  [[nodiscard]] Key key(int query, const Distances& distances, int row) const {
    const int64_t id = first_row_ + row;
    const Rows& masks = options_.query_masks;
    if ((masks.data != nullptr && masks.row(in_call(query))[id] == 0) ||
        (options_.query_tags != nullptr &&
         options_.query_tags[in_call(query)] != options_.row_tags[id])) {
      return kNoBound;
    }
    switch (problem_.measure()) {
      case Measure::kHamming: return make_key(static_cast<int32_t>(distances.of[row]), id);
      case Measure::kEstimate: return Estimate::key(estimate(query, distances, row), id);
      default:
        return Overlap::key(Measure::kTanimoto, query_ones_[query], term(row),
                            common(query, distances, row), id);
    }
  }

  /// Adds those of `rows` that are within the radius to the matches.
  [[gnu::noinline]] void match(int query, const Distances& distances, uint64_t rows) const {
    const Matches& matches = options_.matches;
    Key keys[kPanelRows];
    int count = 0;
    for (; rows != 0; rows &= rows - 1) {
      keys[count] = key(query, distances, __builtin_ctzll(rows));
      count += keys[count] < matches.bound ? 1 : 0;
    }
    const int64_t first = __atomic_fetch_add(matches.count, count, __ATOMIC_RELAXED);
    for (int i = 0; i < count && first + i < matches.capacity; ++i) {
      matches.found[first + i] = {in_call(query), keys[i]};
    }
  }

 private:
  [[nodiscard]] int64_t in_call(int query) const {
    return options_.first_query + first_query_ + query;
  }
  [[nodiscard]] int32_t term(int row) const {
    return Overlap::term(Measure::kTanimoto, static_cast<int32_t>(ones_.of[row]));
  }
  [[nodiscard]] int32_t common(int query, const Distances& distances, int row) const {
    return static_cast<int32_t>((query_ones_[query] + ones_.of[row] - distances.of[row]) / 2);
  }
  [[nodiscard]] float estimate(int query, const Distances& distances, int row) const {
    const int32_t excess =
        static_cast<int32_t>(distances.of[row]) - Estimate::middle(problem_.codes.length);
    return options_.estimates[in_call(query)].cost(excess, lengths_[row], shifts_[row]);
  }

  Distances ones_;
  alignas(kVectorBytes) float lengths_[kPanelRows] = {};
  alignas(kVectorBytes) float shifts_[kPanelRows] = {};
  Overlap overlaps_[CpuSearchPlan::kMostGroupQueries];
  int32_t query_ones_[CpuSearchPlan::kMostGroupQueries];
  const SearchProblem& problem_;
  const SearchOptions& options_;
  int64_t first_query_;
  int64_t first_row_ = 0;
  uint64_t kept_ = 0;
};

}  // namespace rabbet::detail::RABBET_TARGET
