// The structure of a transpose on the CPU.
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/cpu.h"
#include "rabbet/runtime.h"

namespace rabbet::detail::RABBET_TARGET {

// A counting sort of the blocks by column. It is stable, so the number of slices changes nothing.
void transpose_structure(const Bsr& matrix, int32_t* /*rows*/, StructureProblem problem,
                         const Queue& /*queue*/) {
  const int64_t cols = matrix.grid_cols;
  const int64_t blocks = matrix.offsets[matrix.grid_rows];
  // Each slice of the blocks has a counter for every column. The first slice keeps them in the
  // scratch's row_starts, and the others in its keys.
  const auto slices = smaller<int64_t>(blocks / larger(cols, kGrain) + 1, num_threads());
  const auto first_block = [&](int64_t slice) {
    return static_cast<int32_t>(blocks * slice / slices);
  };
  const auto counters = [&](int64_t slice) {
    return slice == 0 ? problem.scratch.row_starts
                      : reinterpret_cast<int32_t*>(problem.scratch.keys) + (slice - 1) * cols;
  };

  each(slices, [&](int64_t slice) {
    int32_t* counts = counters(slice);
    std::memset(counts, 0, cols * sizeof(int32_t));
    const int32_t end = first_block(slice + 1);
    for (int32_t block = first_block(slice); block < end; ++block) ++counts[matrix.columns[block]];
  });
  int32_t total = 0;
  for (int64_t col = 0; col < cols; ++col) {
    problem.offsets[col] = total;
    for (int64_t slice = 0; slice < slices; ++slice) {
      total += std::exchange(counters(slice)[col], total);
    }
  }
  problem.offsets[cols] = total;

  each(slices, [&](int64_t slice) {
    int32_t* next = counters(slice);
    int32_t block = first_block(slice);
    const int32_t end = first_block(slice + 1);
    const auto rows = static_cast<int32_t>(matrix.grid_rows);
    for (int32_t row = lower_bound(matrix.offsets + 1, 0, rows, block); block < end; ++row) {
      for (const int32_t last = smaller(matrix.offsets[row + 1], end); block < last; ++block) {
        const int32_t place = next[matrix.columns[block]]++;
        problem.columns[place] = row;
        problem.sources[place] = block;
      }
    }
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
