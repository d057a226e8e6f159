// What the assembly kernels of every back end agree on: which triplets count, how they are ordered,
// and in which order they are summed.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "ops/sparse/math.h"

namespace rabbet::detail {

RABBET_HOST_DEVICE int64_t index_at(const Strided& indices, int64_t i) {
  return indices.dtype == DType::kInt32
             ? static_cast<const int32_t*>(indices.data)[i * indices.stride]
             : static_cast<const int64_t*>(indices.data)[i * indices.stride];
}

/// Reads the triplets, and decides which of them count.
struct TripletFilter {
  static constexpr int32_t kSkipped = -1;
  static constexpr int32_t kOutside = -2;

  Strided rows;
  Strided cols;
  int64_t n;
  int64_t grid_rows;
  int64_t grid_cols;
  int64_t count;              ///< How many are real, unless device_count has data.
  Strided device_count = {};  ///< The same on the device: one integer of any dtype.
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

  /// Returns the row of a real triplet, or kSkipped or kOutside if it does not count.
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

}  // namespace rabbet::detail
