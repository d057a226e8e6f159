// The block-Jacobi preconditioner: the inverses of the diagonal blocks, for the CPU and the GPU.
#pragma once

#include <cstdint>

#include "ops/sparse/solve/kernels.h"

namespace rabbet::detail {

/// One thread, as a team for invert_diagonal_block.
struct Alone {
  RABBET_HOST_DEVICE static int32_t member() { return 0; }
  RABBET_HOST_DEVICE static int32_t size() { return 1; }
  /// Waits for the team, and tells whether all its members passed true.
  RABBET_HOST_DEVICE static bool agree(bool verdict) { return verdict; }
};

/// Gauss-Jordan elimination in float64, on the block's lower triangle with identity in the rows and
/// columns of fixed unknowns. The pivots are all positive just when the block is positive definite.
/// If they are not, identity is stored.
template <class T, class Team>
RABBET_HOST_DEVICE void invert_diagonal_block(const SolveProblem& problem, int64_t row) {
  // A pivot that has lost all of T's digits is rounding noise on a singular block.
  constexpr double kLeastPivot = sizeof(T) == 4 ? 0x1p-23 : 0x1p-50;
  const Bsr& matrix = problem.matrix;
  const auto side = static_cast<int32_t>(matrix.block_rows);
  const int32_t size = side * side;
  const int64_t block = find_block(matrix.offsets, matrix.columns, row, row);
  const auto entry = [&](int32_t r, int32_t c) -> double {
    const uint8_t* fixed = problem.fixed;
    if (block < 0 || (fixed != nullptr && (fixed[row * side + r] | fixed[row * side + c]) != 0)) {
      return r == c ? 1 : 0;
    }
    return static_cast<const T*>(matrix.values)[block * size + larger(r, c) * side + smaller(r, c)];
  };

  double* work = problem.elimination + row * size;
  for (int32_t e = Team::member(); e < size; e += Team::size()) work[e] = entry(e / side, e % side);
  bool definite = Team::agree(true);
  for (int32_t k = 0; k < side && definite; ++k) {
    const double pivot = work[k * side + k];
    for (int32_t e = Team::member(); e < size; e += Team::size()) {
      const int32_t r = e / side;
      const int32_t c = e % side;
      if (r != k && c != k) work[e] -= work[r * side + k] * (work[k * side + c] / pivot);
    }
    Team::agree(true);
    for (int32_t j = Team::member(); j < side; j += Team::size()) {
      work[k * side + j] = (j == k ? 1 : work[k * side + j]) / pivot;
      if (j != k) work[j * side + k] /= -pivot;
    }
    definite = Team::agree(pivot > 0 && pivot > kLeastPivot * entry(k, k));
  }
  for (int32_t e = Team::member(); e < size; e += Team::size()) {
    definite = definite && static_cast<T>(work[e]) * 0 == 0;
  }
  definite = Team::agree(definite);
  T* inverse = static_cast<T*>(problem.inverses) + row * size;
  for (int32_t e = Team::member(); e < size; e += Team::size()) {
    const int32_t r = e / side;
    const int32_t c = e % side;
    inverse[e] = definite ? static_cast<T>(work[larger(r, c) * side + smaller(r, c)]) : r == c;
  }
}

}  // namespace rabbet::detail
