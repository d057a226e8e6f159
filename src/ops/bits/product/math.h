// The per-element arithmetic of the 1-bit family.
#pragma once

#include <cstdint>

#include "core/dtypes.h"
#include "product/per_index.h"

namespace rabbet::detail {

/// Which bit patterns of a dtype count as +1. Working on the bits gives every dtype of one size the
/// same kernel, and keeps a subnormal positive whatever the processor's flush-to-zero mode.
struct SignRule {
  uint64_t first;
  uint64_t last;
  uint64_t also;  ///< -0.0 when zero counts as +1; otherwise a repeat of `last`.

  template <class Bits>
  [[nodiscard]] RABBET_HOST_DEVICE bool positive(Bits bits) const {
    const bool within =
        static_cast<Bits>(bits - static_cast<Bits>(first)) <= static_cast<Bits>(last - first);
    return static_cast<bool>(int{within} | int{bits == static_cast<Bits>(also)});
  }
};

/// The bit of its byte that holds element `index` of a row.
RABBET_HOST_DEVICE int bit_of(int index, bool big_endian) { return big_endian ? 7 - index : index; }

/// out = offset + factor * (the Hamming distance).
///
/// The CPU, and a GPU with few rows, count differing bits directly. Tensor cores count common ones,
/// and there the distance is popcount(a) + popcount(b) - 2 * sum.
struct DistanceEpilogue {
  using Outputs = TypeList<int32_t, int16_t, float>;
  using RowTerm = int32_t;
  using ColumnTerm = int32_t;

  int32_t offset;
  int32_t factor;
  int32_t sum_factor;
  int32_t* a_popcounts;  ///< Null where differing bits are counted.
  int32_t* b_popcounts;

  [[nodiscard]] RABBET_HOST_DEVICE RowTerm row(int64_t m) const {
    return offset + (a_popcounts == nullptr ? 0 : factor * a_popcounts[m]);
  }
  [[nodiscard]] RABBET_HOST_DEVICE ColumnTerm column(int64_t n) const {
    return b_popcounts == nullptr ? 0 : factor * b_popcounts[n];
  }

  template <class Out>
  [[nodiscard]] RABBET_HOST_DEVICE Out apply(int32_t sum, RowTerm row, ColumnTerm column) const {
    return static_cast<Out>(row + column + sum_factor * sum);
  }
};

/// out = fma(scale, what DistanceEpilogue gives, bias), in float32.
struct ScaledDotEpilogue : DistanceEpilogue {
  using Outputs = TypeList<BFloat16, Float16, float, double>;
  struct alignas(16) ColumnTerm {
    int32_t offset;
    float scale;
    float bias;
  };

  PerIndex<float> scale;
  PerIndex<float> bias;

  [[nodiscard]] RABBET_HOST_DEVICE ColumnTerm column(int64_t n) const {
    return {DistanceEpilogue::column(n), scale[n], bias[n]};
  }

  template <class Out>
  [[nodiscard]] RABBET_HOST_DEVICE Out apply(int32_t sum, RowTerm row, ColumnTerm column) const {
    const auto dot = DistanceEpilogue::apply<float>(sum, row, column.offset);
    return static_cast<Out>(__builtin_fmaf(column.scale, dot, column.bias));
  }
};

/// A bit for whether what DistanceEpilogue gives reaches the column's threshold. A column's flip
/// inverts its bits.
struct ThresholdEpilogue : DistanceEpilogue {
  /// One word, because reading these from shared memory is much of the epilogue's time on a GPU.
  using ColumnTerm = uint32_t;

  PerIndex<int32_t> threshold;
  PerIndex<uint8_t> flip;

  [[nodiscard]] RABBET_HOST_DEVICE ColumnTerm column(int64_t n) const {
    // This is beyond every dot product, and yet far from overflowing.
    constexpr int32_t kFar = 1 << 28;
    const int32_t bound = smaller(larger(threshold[n], -kFar), kFar) - DistanceEpilogue::column(n);
    // Adding 2^31 turns the margin's sign over.
    return (flip[n] != 0 ? 0U : 1U << 31) - bound;
  }

  [[nodiscard]] RABBET_HOST_DEVICE int32_t margin(int32_t sum, RowTerm row,
                                                  ColumnTerm column) const {
    return static_cast<int32_t>(row + sum_factor * sum + column);
  }
};

}  // namespace rabbet::detail
