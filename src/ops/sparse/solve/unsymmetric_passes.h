// The loop bodies that prepare and precondition a system which need not be symmetric.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// The largest entry of each equation. Such a system's diagonal may be tiny, or 0.
struct FindStiffness {
  Bsr matrix;
  Reals values;
  double* out;

  RABBET_HOST_DEVICE void operator()(int64_t row, int32_t line) const {
    const int64_t side = matrix.block_rows;
    double largest = 0;
    for (int64_t block = matrix.offsets[row]; block < matrix.offsets[row + 1]; ++block) {
      for (int64_t c = 0; c < side; ++c) {
        largest = larger(largest, __builtin_fabs(values[(block * side + line) * side + c]));
      }
    }
    out[row * side + line] = largest;
  }
};

/// Gauss-Jordan elimination with row pivoting, on a diagonal block that has identity in the rows
/// and columns of fixed unknowns. A block that is missing or singular gets identity.
struct InvertDiagonal {
  Bsr matrix;
  Reals values;
  const uint8_t* fixed;
  double* elimination;  ///< Scratch, as large as `inverses`.
  double* inverses;

  RABBET_HOST_DEVICE void operator()(int64_t row, int32_t /*part*/) const {
    const auto side = static_cast<int32_t>(matrix.block_rows);
    const int32_t size = side * side;
    const int64_t block = find_block(matrix.offsets, matrix.columns, row, row);
    double* work = elimination + row * size;
    double* inverse = inverses + row * size;
    // Each row is divided by its largest entry, so that the units of an equation do not matter.
    for (int32_t r = 0; r < side; ++r) {
      double largest = 0;
      for (int32_t c = 0; c < side; ++c) {
        const bool held =
            block < 0 || is_set(fixed, row * side + r) || is_set(fixed, row * side + c);
        work[r * side + c] = held ? (r == c ? 1 : 0) : values[(block * side + r) * side + c];
        largest = larger(largest, __builtin_fabs(work[r * side + c]));
      }
      for (int32_t c = 0; c < side; ++c) {
        work[r * side + c] /= largest;
        inverse[r * side + c] = r == c ? 1 / largest : 0;
      }
    }
    if (eliminate(work, inverse, side)) return;
    for (int32_t e = 0; e < size; ++e) inverse[e] = e % (side + 1) == 0 ? 1 : 0;
  }

  RABBET_HOST_DEVICE bool eliminate(double* work, double* inverse, int32_t side) const {
    const double least_pivot = values.is_float64 ? 0x1p-50 : 0x1p-23;
    for (int32_t k = 0; k < side; ++k) {
      int32_t best = k;
      for (int32_t r = k + 1; r < side; ++r) {
        if (__builtin_fabs(work[r * side + k]) > __builtin_fabs(work[best * side + k])) best = r;
      }
      const double pivot = work[best * side + k];
      if (!(__builtin_fabs(pivot) > least_pivot)) return false;
      const auto raise = [&](double* rows, int32_t c) {
        const double value = rows[best * side + c] / pivot;
        rows[best * side + c] = rows[k * side + c];
        rows[k * side + c] = value;
      };
      for (int32_t c = 0; c < side; ++c) {
        raise(work, c);
        raise(inverse, c);
      }
      for (int32_t r = 0; r < side; ++r) {
        const double factor = work[r * side + k];
        for (int32_t c = 0; c < side && r != k; ++c) {
          work[r * side + c] -= factor * work[k * side + c];
          inverse[r * side + c] -= factor * inverse[k * side + c];
        }
      }
    }
    return true;
  }
};

struct ApplyInverses {
  const double* inverses;
  int64_t side;
  Reals r;
  Reals z;

  RABBET_HOST_DEVICE void operator()(int64_t row, int32_t line) const {
    const int64_t i = row * side + line;
    double sum = 0;
    for (int64_t c = 0; c < side; ++c) sum += inverses[i * side + c] * r[row * side + c];
    z.set(i, sum);
  }
};

}  // namespace rabbet::detail
