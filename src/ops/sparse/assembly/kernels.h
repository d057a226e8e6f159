// What the back ends of assembly are given.
#pragma once

#include <cstdint>

#include "ops/sparse/assembly/plan.h"
#include "ops/sparse/gather.h"

namespace rabbet::detail {

/// From triplets to a matrix's offsets and columns, and the sparse::SummationMap of its blocks.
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

RABBET_DECLARE_KERNELS(void build_structure(const StructureProblem& problem, const Queue& queue);
                       /// Each block of the result is the sum of its sources.
                       void sum_blocks(const GatherProblem& problem, const Queue& queue);)

namespace gpu {
/// Fills scratch.row_starts, and scratch.keys with each row's keys in any order. The scratch must
/// have been cleared. Overwrites the problem's sources and source_offsets.
void deal_into_rows(const StructureProblem& problem, const Queue& queue);
/// Sorts each row of scratch.keys into sources and sorted_columns, and fills scratch.heads.
void sort_rows(const StructureProblem& problem, const Queue& queue);
}  // namespace gpu

}  // namespace rabbet::detail
