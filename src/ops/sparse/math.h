// What the sparse kernels of every back end agree on: which triplets count, how they are ordered,
// and in which type and order they are summed.
#pragma once

#include <cstdint>

#include "core/dtypes.h"
#include "core/layout.h"

namespace rabbet::detail {

RABBET_HOST_DEVICE int64_t index_at(const Strided& indices, int64_t i) {
  return indices.dtype == DType::kInt32
             ? static_cast<const int32_t*>(indices.data)[i * indices.stride]
             : static_cast<const int64_t*>(indices.data)[i * indices.stride];
}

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

/// The block at (row, column), or -1.
RABBET_HOST_DEVICE int32_t find_block(const int32_t* offsets, const int32_t* columns, int64_t row,
                                      int64_t column) {
  const int32_t end = offsets[row + 1];
  const int32_t at = lower_bound(columns, offsets[row], end, static_cast<int32_t>(column));
  return at < end && columns[at] == column ? at : -1;
}

struct TripletFilter {
  static constexpr int32_t kSkipped = -1;
  static constexpr int32_t kOutside = -2;

  Strided rows;
  Strided cols;
  int64_t n;
  int64_t grid_rows;
  int64_t grid_cols;
  int64_t count;              ///< Unless there is a device_count.
  Strided device_count = {};  ///< One integer of any dtype.
  const int32_t* mask_offsets = nullptr;
  const int32_t* mask_columns = nullptr;
  Rows prune = {};  ///< The values, a block to a row, when zero blocks are to be skipped.
  /// When not 0, rows and cols are both the cells of a mesh, with this many nodes to an element.
  uint32_t element_nodes = 0;

  [[nodiscard]] RABBET_HOST_DEVICE int64_t row_at(int64_t i) const {
    return index_at(rows, element_nodes == 0 ? i : static_cast<uint32_t>(i) / element_nodes);
  }

  [[nodiscard]] RABBET_HOST_DEVICE int64_t col_at(int64_t i) const {
    if (element_nodes == 0) return index_at(cols, i);
    const uint32_t corner = static_cast<uint32_t>(i) / element_nodes;
    return index_at(cols, corner - corner % element_nodes + i - corner * element_nodes);
  }

  [[nodiscard]] RABBET_HOST_DEVICE int64_t real_count() const {
    int64_t value = count;
    if (const void* at = device_count.data; at != nullptr) {
      const int bits = 8 * static_cast<int>(size_of(device_count.dtype));
      const uint64_t raw = raw_bits(at, bits, 0);
      const bool negative = device_count.dtype <= DType::kInt64 && raw >> (bits - 1) != 0;
      value = negative ? 0 : static_cast<int64_t>(smaller<uint64_t>(raw, INT64_MAX));
    }
    return smaller(larger(value, 0), n);
  }

  /// The row of a real triplet, or why it has none.
  [[nodiscard]] RABBET_HOST_DEVICE int32_t row_of(int64_t i) const {
    const int64_t row = row_at(i);
    const int64_t col = col_at(i);
    if (row >= grid_rows || col >= grid_cols) return kOutside;
    if (row < 0 || col < 0) return kSkipped;
    if (mask_offsets != nullptr && find_block(mask_offsets, mask_columns, row, col) < 0) {
      return kSkipped;
    }
    return prune.data != nullptr && is_zero_block(i) ? kSkipped : static_cast<int32_t>(row);
  }

 private:
  RABBET_HOST_DEVICE static uint64_t raw_bits(const void* data, int bits, int64_t index) {
    if (bits == 32) return static_cast<const uint32_t*>(data)[index];
    if (bits == 64) return static_cast<const uint64_t*>(data)[index];
    return bits == 16 ? static_cast<const uint16_t*>(data)[index]
                      : static_cast<const uint8_t*>(data)[index];
  }

  [[nodiscard]] RABBET_HOST_DEVICE bool is_zero_block(int64_t i) const {
    const int bits = 8 * static_cast<int>(size_of(prune.dtype));
    const uint64_t ignored = prune.dtype >= DType::kFloat16 ? uint64_t{1} << (bits - 1) : 0;
    for (int64_t e = 0; e < prune.length; ++e) {
      if ((raw_bits(prune.row(i), bits, e) & ~ignored) != 0) return false;
    }
    return true;
  }
};

// Within a row, triplets are sorted by a key of column, then position. Keys are unique, so any sort
// gives the one order, and the repeats of a block stay in input order.

RABBET_HOST_DEVICE uint64_t make_key(int64_t column, int64_t position) {
  return static_cast<uint64_t>(column << 32 | position);
}
RABBET_HOST_DEVICE int32_t column_of(uint64_t key) { return static_cast<int32_t>(key >> 32); }
RABBET_HOST_DEVICE int32_t position_of(uint64_t key) { return static_cast<int32_t>(key); }

/// A block with more repeats than this is summed as kPartialSums interleaved partial sums, which a
/// GPU can form in parallel, and those are then added in order.
inline constexpr int kMostInOrder = 1024;
inline constexpr int kPartialSums = 256;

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
