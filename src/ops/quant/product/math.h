// The per-element arithmetic of the 8-bit products. Every back end runs these very lines, which is
// what makes their bits equal.
#pragma once

#include <cstdint>

#include "core/dtypes.h"
#include "product/per_index.h"

namespace rabbet::detail {

/// An int32 output takes the sum as it is.
struct ScaledEpilogue {
  using Outputs = TypeList<BFloat16, Float16, float, int32_t>;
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
  [[nodiscard]] RABBET_HOST_DEVICE Out apply(int32_t sum, RowTerm row, ColumnTerm column) const {
    if constexpr (std::is_same_v<Out, int32_t>) {
      return sum;
    } else {
      return scale<Out>(static_cast<float>(sum), row, column);
    }
  }

  template <class Out>
  RABBET_HOST_DEVICE static Out scale(float sum, RowTerm row, ColumnTerm column) {
    return static_cast<Out>(__builtin_fmaf(row, column.scale * sum, column.bias));
  }
};

/// The sum's 32 bits are a float.
struct Float8Epilogue : ScaledEpilogue {
  using Outputs = TypeList<BFloat16, Float16, float>;

  template <class Out>
  [[nodiscard]] RABBET_HOST_DEVICE Out apply(int32_t sum, RowTerm row, ColumnTerm column) const {
    return scale<Out>(bit_cast<float>(sum), row, column);
  }
};

}  // namespace rabbet::detail
