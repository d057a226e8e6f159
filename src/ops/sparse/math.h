// A matrix as the sparse kernels of every back end see it, and the types that they sum in.
#pragma once

#include <cstdint>

#include "core/dtypes.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {

/// The first position in [begin, end) whose value is not below `value`.
template <class T>
RABBET_HOST_DEVICE int32_t lower_bound(const T* sorted, int32_t begin, int32_t end, T value) {
  while (begin < end) {
    const int32_t middle = begin + (end - begin) / 2;
    if (sorted[middle] < value) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

/// The dense arrays of a sparse::BsrView. A block's own rows are called lines, to tell them from
/// the rows of the grid.
struct Bsr {
  int64_t grid_rows;
  int64_t grid_cols;
  int64_t room;
  const int32_t* offsets;
  const int32_t* columns;
  const void* values = nullptr;
  DType dtype = DType::kFloat32;
  int64_t block_rows = 1;
  int64_t block_cols = 1;
};

/// Returns the index of the block at (row, column), or -1 if none is stored there.
RABBET_HOST_DEVICE int32_t find_block(const int32_t* offsets, const int32_t* columns, int64_t row,
                                      int64_t column) {
  const int32_t end = offsets[row + 1];
  const int32_t at = lower_bound(columns, offsets[row], end, static_cast<int32_t>(column));
  return at < end && columns[at] == column ? at : -1;
}

/// Integers are summed without sign, which wraps and leaves the same low bits.
template <class T>
using Sum = std::conditional_t<std::is_integral_v<T>,
                               std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, Compute<T>>;

/// The type of a product's result, when T is summed in S.
template <class T, class S>
using ProductResult = std::conditional_t<std::is_same_v<S, Sum<T>>, T, S>;

using FloatTypes = TypeList<Float16, BFloat16, float, double>;
using ValueTypes = TypeList<int8_t, int16_t, int32_t, int64_t, Float16, BFloat16, float, double>;

}  // namespace rabbet::detail
