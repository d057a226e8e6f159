// What the back ends of the product of two matrices are given.
//
// A row of the result is normally made by adding multiples of b's rows to it, one after the other.
// That is one team's work, and needs its sums in memory. The other way, DotProducts, gives each
// element of the result a thread. It serves very long rows on a GPU, dtypes that are narrower than
// their sums, and the gradients. Both ways add the terms in the same order.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// The dtypes whose sums can be kept in the result.
using WideTypes = TypeList<int32_t, int64_t, float, double>;

struct ProductProblem {
  Bsr a;
  Bsr b;
  int32_t* offsets;  ///< Of the result, as the next two are.
  int32_t* columns = nullptr;
  void* values = nullptr;
  int32_t* long_rows = nullptr;  ///< On a GPU, scratch for a count and then a list of a's rows.

  /// Whether a GPU leaves the row's values to DotProducts. A few rows cannot fill it with teams.
  [[nodiscard]] RABBET_HOST_DEVICE bool is_long(int64_t row) const {
    return a.offsets[row + 1] - a.offsets[row] > (a.grid_rows < 4096 ? 32 : 2048) ||
           offsets[row + 1] - offsets[row] > 4096;
  }
};

/// A matrix by its rows, or by its columns.
struct Lists {
  const int32_t* offsets;
  const int32_t* indices;
  const int32_t* sources;  ///< The block of each index, or null if they are in order.
  const void* values;
  int64_t block_size;
  int64_t line_stride;  ///< Within a block, from one line of a list to the next,
  int64_t term_stride;  ///< and along a line.

  template <class T>
  [[nodiscard]] RABBET_HOST_DEVICE const T* line(int32_t place, int32_t index) const {
    return static_cast<const T*>(values) +
           (sources == nullptr ? place : sources[place]) * block_size + index * line_stride;
  }
};

struct DotProblem {
  Lists left;
  Lists right;
  int64_t terms;        ///< In a line of a block.
  Bsr pattern;          ///< Block (i, j) of it is from list i of left and list j of right.
  const int32_t* rows;  ///< The row of each of those blocks.
  void* out;            ///< The blocks past the pattern's last are set to zero.
  bool only_long_rows = false;
  ProductProblem product = {};  ///< Says which those are.
};

template <class T>
struct DotProducts : DotProblem {
  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t element) const {
    Sum<T> sum = 0;
    if (block < pattern.offsets[pattern.grid_rows]) {
      if (only_long_rows && !product.is_long(rows[block])) return;
      const auto width = static_cast<int32_t>(pattern.block_cols);
      sum = dot(rows[block], element / width, pattern.columns[block], element % width);
    }
    static_cast<T*>(out)[block * pattern.block_rows * pattern.block_cols + element] =
        static_cast<T>(sum);
  }

  /// Whichever list is behind leaps to the other's index, so the shorter one sets the cost.
  [[nodiscard]] RABBET_HOST_DEVICE Sum<T> dot(int32_t row, int32_t r, int32_t column,
                                              int32_t c) const {
    const int32_t left_end = left.offsets[row + 1];
    const int32_t right_end = right.offsets[column + 1];
    Sum<T> sum = 0;
    for (int32_t i = left.offsets[row], j = right.offsets[column]; i < left_end && j < right_end;) {
      if (left.indices[i] < right.indices[j]) {
        i = leap(left.indices, i + 1, left_end, right.indices[j]);
      } else if (right.indices[j] < left.indices[i]) {
        j = leap(right.indices, j + 1, right_end, left.indices[i]);
      } else {
        const T* from_left = left.line<T>(i++, r);
        const T* from_right = right.line<T>(j++, c);
        for (int64_t term = 0; term < terms; ++term) {
          sum += static_cast<Sum<T>>(from_left[term * left.term_stride]) *
                 static_cast<Sum<T>>(from_right[term * right.term_stride]);
        }
      }
    }
    return sum;
  }

  /// lower_bound, for a value that is likely to be near the beginning.
  RABBET_HOST_DEVICE static int32_t leap(const int32_t* sorted, int32_t begin, int32_t end,
                                         int32_t value) {
    int64_t step = 1;
    for (; begin + step <= end && sorted[begin + step - 1] < value; step *= 2) {
      begin += static_cast<int32_t>(step);
    }
    return lower_bound(sorted, begin, static_cast<int32_t>(smaller<int64_t>(begin + step - 1, end)),
                       value);
  }
};

// These two find the product's structure alone, so a's rows may have their columns in any order and
// with repeats.

/// Fills in the offsets and returns the last. Waits for the device. `scratch` is for running_sums.
int64_t count_columns(const ProductProblem& problem, int32_t* scratch, const Queue& queue);
void find_columns(const ProductProblem& problem, const Queue& queue);

// Without `columns`, find_columns stores each row's number of blocks in `offsets`, and a 0 after
// them. make_rows finds the columns and the values. It takes only WideTypes, and on a GPU leaves
// out the values of the long rows.
namespace host {
void find_columns(const ProductProblem& problem);
void make_rows(const ProductProblem& problem);
}  // namespace host
namespace gpu {
void find_columns(const ProductProblem& problem, const Queue& queue);
void make_rows(const ProductProblem& problem, const Queue& queue);
}  // namespace gpu

}  // namespace rabbet::detail
