// How the sparse kernels of the CPU divide and unroll their loops.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "ops/sparse/gather.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {

// The indices, and the elements of values, that are worth waking a thread for.
inline constexpr int64_t kGrain = 1 << 14;
inline constexpr int64_t kGrainElements = 1 << 15;
/// This many sums are kept at once. A larger block, or a wider x, takes several passes.
inline constexpr int kSpan = 64;

/// Calls function(rows, cols), with constants for the square blocks that simulations use, so that
/// their loops unroll into registers.
template <class T, class Function>
void with_block_shape(int64_t rows, int64_t cols, const Function& function) {
  const auto square = [&]<int64_t kSide>(std::integral_constant<int64_t, kSide> side) {
    return rows == kSide && cols == kSide && (function(side, side), true);
  };
  if (square(std::integral_constant<int64_t, 1>())) return;
  // Simulations use float32 and float64. Kernels that only copy see those as unsigned integers.
  if constexpr (std::is_floating_point_v<T> || (std::is_unsigned_v<T> && sizeof(T) >= 4)) {
    if (square(std::integral_constant<int64_t, 2>())) return;
    if (square(std::integral_constant<int64_t, 3>())) return;
    if (square(std::integral_constant<int64_t, 4>())) return;
    if (square(std::integral_constant<int64_t, 6>())) return;
  }
  function(rows, cols);
}

/// Calls function(i) for each i below `count`, in parallel.
template <class Function>
void each(int64_t count, const Function& function) {
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) function(i);
  });
}

/// Calls body(begin, end) on ranges of the blocks of problem.out, in parallel.
inline void for_blocks(const GatherProblem& problem, FunctionRef<void(int64_t, int64_t)> body) {
  parallel_for(problem.blocks.size(),
               ceil_div(kGrainElements, problem.block_rows * problem.block_cols + 4), body);
}

/// Calls body(begin, end) on ranges of rows that hold about equal work, however it is spread.
inline void for_rows(const Bsr& matrix, int64_t width, FunctionRef<void(int64_t, int64_t)> body) {
  // Rows and blocks count alike; a row belongs to the range that holds its first item.
  const auto first_row_from = [&](int64_t item) {
    int64_t low = 0;
    for (int64_t high = matrix.grid_rows; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (middle + matrix.offsets[middle] < item) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  };
  parallel_for(
      matrix.grid_rows + matrix.offsets[matrix.grid_rows],
      ceil_div(ceil_div(kGrainElements, matrix.block_rows * matrix.block_cols), width),
      [&](int64_t begin, int64_t end) { body(first_row_from(begin), first_row_from(end)); });
}

}  // namespace rabbet::detail::RABBET_TARGET
