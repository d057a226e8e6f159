// Building a structure on the CPU, with no atomics and nothing that depends on the thread count.
//
// Slices of the input are dealt into bands of rows, in order. A thread then takes a band: it deals
// the band's triplets into rows, sorts each row by column, and counts its blocks. Once every band's
// count is known, a last pass writes the columns.
#include <algorithm>

#include "cpu/simd.h"
#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

constexpr int kMostSlices = 64;
constexpr int kMostBands = 256;
constexpr int kRankSortKeys = 32 * kLanes<int32_t>;

/// Sorts a row's keys, which must be in order of position. In a short row, a key's place is the
/// number of keys that come before it. Counting those takes vector comparisons, and no branch that
/// could be mispredicted.
void sort_row(uint64_t* keys, int length) {
  if (length > kRankSortKeys) {
    std::sort(keys, keys + length, [](uint64_t a, uint64_t b) { return a < b; });
    return;
  }
  using Ints = Vec<int32_t>;
  uint64_t unsorted[kRankSortKeys];
  int32_t columns[kRankSortKeys];
  store(columns + (length - 1) / kLanes<int32_t> * kLanes<int32_t>, Ints{});
  for (int i = 0; i < length; ++i) {
    unsorted[i] = keys[i];
    columns[i] = column_of(keys[i]);
  }
  Ints lanes;
  for (int lane = 0; lane < kLanes<int32_t>; ++lane) lanes[lane] = lane;
  for (int first = 0; first < length; first += kLanes<int32_t>) {
    // A true comparison is -1. An equal column comes before this one only from an earlier place.
    const auto mine = load<Ints>(columns + first);
    const int last = smaller(first + kLanes<int32_t>, length);
    Ints ranks{};
    for (int j = 0; j < first; ++j) ranks -= mine + 1 > columns[j];
    for (int j = first; j < last; ++j) ranks -= mine - (lanes > j - first) > columns[j];
    for (int j = last; j < length; ++j) ranks -= mine > columns[j];
    for (int i = first; i < last; ++i) keys[ranks[i - first]] = unsorted[i];
  }
}

class Builder {
 public:
  explicit Builder(const StructureProblem& problem)
      : problem_(problem),
        rows_(problem.triplets.grid_rows),
        real_(problem.triplets.real_count()),
        slices_(smaller(real_ / kGrain + 1, kMostSlices)),
        row_of_(reinterpret_cast<int32_t*>(problem.scratch.spare_keys)),
        by_band_(row_of_ + problem.triplets.n) {
    const int64_t wanted_bands = smaller((real_ + rows_) / kGrain + 1, kMostBands);
    while ((wanted_bands << band_shift_) < rows_) ++band_shift_;
    bands_ = ceil_div(rows_, int64_t{1} << band_shift_);
  }

  void run() {
    each(slices_, [&](int64_t slice) { count_slice(slice); });
    int32_t total = 0;
    for (int64_t band = 0; band < bands_; ++band) {
      band_starts_[band] = total;
      for (int64_t slice = 0; slice < slices_; ++slice) {
        total += std::exchange(places_[slice][band], total);
      }
    }
    band_starts_[bands_] = total;
    each(slices_, [&](int64_t slice) { deal_slice(slice); });

    each(bands_, [&](int64_t band) { sort_band(band); });
    int32_t blocks = 0;
    for (int64_t band = 0; band < bands_; ++band)
      blocks += std::exchange(band_blocks_[band], blocks);
    each(bands_, [&](int64_t band) { write_band(band); });
    problem_.offsets[rows_] = blocks;
    problem_.source_offsets[blocks] = total;

    if (problem_.first_outside == nullptr) return;
    int32_t first = 0;
    while (first < real_ && row_of_[first] != TripletFilter::kOutside) ++first;
    *problem_.first_outside = first < real_ ? first : -1;
  }

 private:
  struct Range {
    int64_t begin;
    int64_t end;
  };

  [[nodiscard]] Range slice_range(int64_t slice) const {
    return {real_ * slice / slices_, real_ * (slice + 1) / slices_};
  }
  [[nodiscard]] Range band_rows(int64_t band) const {
    return {band << band_shift_, smaller((band + 1) << band_shift_, rows_)};
  }

  void count_slice(int64_t slice) {
    const TripletFilter triplets = problem_.triplets;
    std::memset(places_[slice], 0, bands_ * sizeof(int32_t));
    const auto [begin, end] = slice_range(slice);
    for (int64_t i = begin; i < end; ++i) {
      const int32_t row = row_of_[i] = triplets.row_of(i);
      if (row >= 0) ++places_[slice][row >> band_shift_];
    }
  }

  void deal_slice(int64_t slice) {
    const auto [begin, end] = slice_range(slice);
    for (auto i = static_cast<int32_t>(begin); i < end; ++i) {
      if (row_of_[i] >= 0) by_band_[places_[slice][row_of_[i] >> band_shift_]++] = i;
    }
  }

  /// Sorts the band's keys and counts its blocks. It leaves each row's end, not its start, in
  /// row_starts.
  void sort_band(int64_t band) {
    const auto [first_row, last_row] = band_rows(band);
    const int32_t begin = band_starts_[band];
    const int32_t end = band_starts_[band + 1];
    const TripletFilter triplets = problem_.triplets;
    int32_t* next = problem_.scratch.row_starts;
    uint64_t* keys = problem_.scratch.keys;

    std::memset(next + first_row, 0, (last_row - first_row) * sizeof(int32_t));
    for (int32_t at = begin; at < end; ++at) ++next[row_of_[by_band_[at]]];
    int32_t start = begin;
    for (int64_t row = first_row; row < last_row; ++row) start += std::exchange(next[row], start);
    for (int32_t at = begin; at < end; ++at) {
      const int32_t i = by_band_[at];
      keys[next[row_of_[i]]++] = make_key(triplets.col_at(i), i);
    }

    int32_t blocks = 0;
    start = begin;
    for (int64_t row = first_row; row < last_row; start = next[row++]) {
      if (next[row] == start) continue;
      if (next[row] - start > 1) sort_row(keys + start, next[row] - start);
      ++blocks;
      for (int32_t at = start + 1; at < next[row]; ++at) {
        blocks += column_of(keys[at]) != column_of(keys[at - 1]) ? 1 : 0;
      }
    }
    band_blocks_[band] = blocks;
  }

  void write_band(int64_t band) const {
    const auto [first_row, last_row] = band_rows(band);
    const uint64_t* keys = problem_.scratch.keys;
    int32_t block = band_blocks_[band];
    int32_t at = band_starts_[band];
    for (int64_t row = first_row; row < last_row; ++row) {
      problem_.offsets[row] = block;
      for (int32_t previous = -1; at < problem_.scratch.row_starts[row]; ++at) {
        problem_.sources[at] = position_of(keys[at]);
        if (column_of(keys[at]) == previous) continue;
        problem_.columns[block] = previous = column_of(keys[at]);
        problem_.source_offsets[block++] = at;
      }
    }
  }

  const StructureProblem& problem_;
  int64_t rows_;
  int64_t real_;
  int64_t slices_;
  int32_t* row_of_;
  int32_t* by_band_;
  int band_shift_ = 0;
  int64_t bands_;
  int32_t places_[kMostSlices][kMostBands];  ///< First counts, then where the next triplet goes.
  int32_t band_starts_[kMostBands + 1];
  int32_t band_blocks_[kMostBands];  ///< First counts, then each band's first block.
};

}  // namespace

void build_structure(const StructureProblem& problem, const Queue& /*queue*/) {
  Builder(problem).run();
}

}  // namespace rabbet::detail::RABBET_TARGET
