// The per-element arithmetic of the 8-bit products. Every back end runs these very lines, which is
// what makes their bits equal.
#pragma once

#include <cstdint>

#include "core/dtypes.h"
#include "product/per_index.h"

namespace rabbet::detail {

/// The terms and the last step of both epilogues below.
struct ScalesAndBias {
  using RowTerm = float;
  struct ColumnTerm {
    float scale;
    float bias;
  };

  PerIndex<float> scale_a;
  PerIndex<float> scale_b;
  PerIndex<float> bias;

  [[nodiscard]] RABBET_HOST_DEVICE RowTerm row(int64_t m) const { return scale_a[m]; }
  [[nodiscard]] RABBET_HOST_DEVICE ColumnTerm column(int64_t n) const {
    return {scale_b[n], bias[n]};
  }

  template <class Out>
  RABBET_HOST_DEVICE static Out scale(float sum, RowTerm row, ColumnTerm column) {
    return static_cast<Out>(__builtin_fmaf(row, column.scale * sum, column.bias));
  }
};

/// The sum of (a - zero_point) * b is the sum of a * b, less zero_point times the sum of b.
struct ZeroPointCorrection {
  Strided zero_points;  ///< int32, for each row; without data there is nothing to correct.
  Strided column_sums;  ///< int32, for each column of b.

  [[nodiscard]] RABBET_HOST_DEVICE bool is_active() const { return zero_points.data != nullptr; }
  [[nodiscard]] RABBET_HOST_DEVICE uint32_t row(int64_t m) const {
    return static_cast<const uint32_t*>(zero_points.data)[m * zero_points.stride];
  }
  [[nodiscard]] RABBET_HOST_DEVICE uint32_t column(int64_t n) const {
    return static_cast<const uint32_t*>(column_sums.data)[n * column_sums.stride];
  }
  RABBET_HOST_DEVICE static uint32_t apply(uint32_t sum, uint32_t zero_point, uint32_t column_sum) {
    return sum - zero_point * column_sum;
  }
};

/// An int32 output takes the sum as it is.
struct Int8Epilogue : ScalesAndBias {
  using Outputs = TypeList<BFloat16, Float16, float, int32_t>;

  ZeroPointCorrection correction = {};

  template <class Out>
  [[nodiscard]] RABBET_HOST_DEVICE Out apply(int32_t sum, RowTerm row, ColumnTerm column) const {
    if constexpr (std::is_same_v<Out, int32_t>) {
      return sum;
    } else {
      return scale<Out>(static_cast<float>(sum), row, column);
    }
  }
};

/// The sum's 32 bits are a float.
struct Float8Epilogue : ScalesAndBias {
  using Outputs = TypeList<BFloat16, Float16, float>;

  template <class Out>
  [[nodiscard]] RABBET_HOST_DEVICE Out apply(int32_t sum, RowTerm row, ColumnTerm column) const {
    return scale<Out>(bit_cast<float>(sum), row, column);
  }
};

/// Hopper's tensor cores keep only about 14 bits of a float8 sum, which a long sum of one sign
/// outgrows. This hook moves the sum of each block of K to a true float32 total.
struct Promotion {
  RABBET_HOST_DEVICE static float add(float total, float sum) { return total + sum; }
};

/// The hook that multiplies the sum of each block of K by its two scales.
struct BlockScales {
  static constexpr int kTermColumns = 128;

  /// The scales along K of the first row, and of the first columns of the first group.
  Strided a;
  Strided b;
  // The bytes from those to the scales of the next row, the next 128 columns and the next group.
  int64_t row_bytes;
  int64_t column_bytes;
  int64_t group_bytes;

  [[nodiscard]] RABBET_HOST_DEVICE Strided row(int64_t m) const {
    return {static_cast<const char*>(a.data) + m * row_bytes, a.dtype, a.stride};
  }
  [[nodiscard]] RABBET_HOST_DEVICE Strided column(int group, int64_t n) const {
    const int64_t offset = group * group_bytes + n / kTermColumns * column_bytes;
    return {static_cast<const char*>(b.data) + offset, b.dtype, b.stride};
  }

  template <class Floats>
  RABBET_HOST_DEVICE static Floats add(Floats total, Floats sum, float row, float column) {
    return total + row * column * sum;
  }
};

}  // namespace rabbet::detail
