#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/sparse/math.h"
#include "ops/sparse/plan.h"

namespace rabbet::detail {

struct StructureProblem {
  TripletFilter triplets;
  StructureScratch scratch;
  int32_t* offsets;
  int32_t* columns;
  int32_t* source_offsets;
  int32_t* sources;
  int32_t* first_outside;  ///< May be null.
  /// On a GPU, [n]: the column of each source. Without repeats this may be `columns` itself.
  int32_t* sorted_columns;
};

/// Segment s holds the items offsets[s] to offsets[s + 1]: a row its blocks, a block its triplets.
struct Segments {
  const int32_t* offsets;  ///< Null when each segment is one item.
  int64_t most;            ///< The number of segments,
  const int32_t* count;    ///< unless this is not null and holds a smaller one.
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
  int64_t block_rows;  ///< Of `values`.
  int64_t block_cols;
};

/// x and out are dense, with `width` columns.
struct BsrProductProblem {
  Bsr matrix;
  const void* x;
  void* out;
  int64_t width;
  BsrProductPlan plan;
  bool cut_already = false;          ///< The plan has been used on this structure before.
  const int32_t* stopped = nullptr;  ///< Nothing is done if this is there and not 0.
};

/// Block (r, c) of `out` is left[r] right[c]^T, where each has `width` columns.
struct OuterProblem {
  Bsr matrix;           ///< Its values are not read.
  const int32_t* rows;  ///< The row of each block.
  const void* left;
  const void* right;
  int64_t width;
  bool negates;
  void* out;
  int64_t out_room;  ///< Blocks that the matrix lacks are zero.
};

RABBET_DECLARE_KERNELS(
    void build_structure(const StructureProblem& problem, const Queue& queue);
    /// The problem's triplets are the matrix's blocks; `rows`, their columns, is for a GPU to fill.
    void transpose_structure(const Bsr& matrix, int32_t* rows, StructureProblem problem,
                             const Queue& queue);
    /// labels[i] = the segment of item i.
    void label_items(const Segments& segments, int32_t* labels, const Queue& queue);
    /// labels[places[i]] = the segment of item i, and the rest of the `size` labels are -1.
    void label_places(const Segments& segments, const int32_t* places, int32_t* labels,
                      int64_t size, const Queue& queue);
    /// blocks[r] = the block at (r, r), or -1.
    void find_diagonal(const Bsr& matrix, int32_t* blocks, const Queue& queue);
    void sum_blocks(const GatherProblem& problem, const Queue& queue);
    /// For segments of one source. A source of -1 gives zeros.
    void copy_blocks(const GatherProblem& problem, bool transposes, const Queue& queue);
    void multiply(const BsrProductProblem& problem, const Queue& queue);
    void outer_blocks(const OuterProblem& problem, const Queue& queue);
    void to_dense(const Bsr& matrix, void* out, const Queue& queue);)

namespace gpu {
/// Fills scratch.row_starts, and scratch.keys with each row's keys in any order. The scratch must
/// have been cleared. Overwrites the problem's sources and source_offsets.
void deal_into_rows(const StructureProblem& problem, const Queue& queue);
/// Sorts each row of scratch.keys into sources and sorted_columns, and fills scratch.heads.
void sort_rows(const StructureProblem& problem, const Queue& queue);
}  // namespace gpu

}  // namespace rabbet::detail
