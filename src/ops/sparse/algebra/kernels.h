// What the back ends of the transpose, the product and the dense copies are given.
#pragma once

#include <cstdint>

#include "ops/sparse/algebra/plan.h"
#include "ops/sparse/assembly/kernels.h"

namespace rabbet::detail {

/// x and out are dense, with `width` columns.
struct BsrProductProblem {
  Bsr matrix;
  const void* x;
  void* out;
  int64_t width;
  BsrProductPlan plan;
  bool cut_already = false;          ///< An earlier product has filled plan.first_rows.
  const int32_t* stopped = nullptr;  ///< Null, or a flag on the device that skips the product.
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
  int64_t out_room;  ///< The blocks of `out` past the matrix's last are set to zero.
};

RABBET_DECLARE_KERNELS(
    /// The problem's triplets are the matrix's blocks, with rows and columns swapped. A GPU fills
    /// `rows` with the row of each block, which is then the triplet's column.
    void transpose_structure(const Bsr& matrix, int32_t* rows, StructureProblem problem,
                             const Queue& queue);
    void multiply(const BsrProductProblem& problem, const Queue& queue);
    void outer_blocks(const OuterProblem& problem, const Queue& queue);
    /// blocks[r] = the index of the block at (r, r), or -1.
    void find_diagonal(const Bsr& matrix, int32_t* blocks, const Queue& queue);
    void to_dense(const Bsr& matrix, void* out, const Queue& queue);)

}  // namespace rabbet::detail
