// Moving blocks by lists of indices, which assembly and algebra both do.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/sparse/math.h"

namespace rabbet::detail {

/// A list cut into runs: segment s holds the items offsets[s] to offsets[s + 1]. A row is such a
/// segment of the blocks, and a block is one of the sorted triplets.
struct Segments {
  const int32_t* offsets;  ///< Null when each segment is one item.
  int64_t most;            ///< The number of segments, unless `count` is smaller.
  const int32_t* count;    ///< Null, or the number of segments, on the device.
  int64_t room;            ///< At least the number of items.

  [[nodiscard]] RABBET_HOST_DEVICE int32_t size() const {
    return static_cast<int32_t>(count == nullptr ? most : smaller<int64_t>(*count, most));
  }
  [[nodiscard]] RABBET_HOST_DEVICE int32_t start(int64_t segment) const {
    return offsets == nullptr ? static_cast<int32_t>(segment) : offsets[segment];
  }
};

RABBET_HOST_DEVICE Segments rows_of(const Bsr& matrix) {
  return {matrix.offsets, matrix.grid_rows, nullptr, matrix.room};
}

/// Block i of `out` is made from the blocks of `values` that segment i of `sources` names.
struct GatherProblem {
  Segments blocks;
  const int32_t* sources;
  const void* values;
  void* out;
  DType dtype;
  int64_t block_rows;  ///< The shape of a block of `values`, before any transposing.
  int64_t block_cols;
};

RABBET_DECLARE_KERNELS(
    /// labels[i] = the segment of item i.
    void label_items(const Segments& segments, int32_t* labels, const Queue& queue);
    /// labels[places[i]] = the segment of item i, and the rest of the `size` labels are -1.
    void label_places(const Segments& segments, const int32_t* places, int32_t* labels,
                      int64_t size, const Queue& queue);
    /// Copies one source to each block, so the segments must have one item each. A source of -1
    /// gives zeros.
    void copy_blocks(const GatherProblem& problem, bool transposes, const Queue& queue);)

}  // namespace rabbet::detail
