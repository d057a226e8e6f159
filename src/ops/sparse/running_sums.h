// Turns counts into offsets, on either back end.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// One pass over runs of kLength counts. A sum that int32 cannot hold becomes INT32_MAX.
struct SumRuns {
  static constexpr int64_t kLength = 32;

  int32_t* counts;
  int64_t size;
  const int32_t* starts;  ///< Null, or the sum of all that comes before each run.
  int32_t* run_totals;    ///< If this is null, the counts are replaced instead.

  RABBET_HOST_DEVICE void operator()(int64_t run, int32_t /*part*/) const {
    int64_t sum = starts == nullptr ? 0 : starts[run];
    for (int64_t i = run * kLength; i < smaller((run + 1) * kLength, size); ++i) {
      const int32_t count = counts[i];
      if (run_totals == nullptr) counts[i] = static_cast<int32_t>(sum);
      sum = smaller<int64_t>(sum + count, INT32_MAX);
    }
    if (run_totals != nullptr) run_totals[run] = static_cast<int32_t>(sum);
  }
};

constexpr int64_t running_sums_scratch(int64_t size) { return size / (SumRuns::kLength - 1) + 8; }

/// Replaces each count with the sum of those before it.
inline void running_sums(const Queue& queue, int32_t* counts, int64_t size, int32_t* scratch) {
  const int64_t runs = ceil_div(size, SumRuns::kLength);
  if (runs > 1) {
    for_each(queue, runs, 1, SumRuns{counts, size, nullptr, scratch});
    running_sums(queue, scratch, runs, scratch + runs);
  }
  for_each(queue, runs, 1, SumRuns{counts, size, runs > 1 ? scratch : nullptr, nullptr});
}

}  // namespace rabbet::detail
