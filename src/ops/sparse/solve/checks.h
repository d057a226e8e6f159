// The passes that judge a system and its solution, whatever the method that solves it.
//
//   kKeepFixed      to = from on the fixed unknowns, and 0 elsewhere or if from is null
//   kResidual       turns A x into b - A x, which is 0 on the fixed unknowns, and sums its norm
//   kBackwardError  with r that residual, x = from and D the matrix's diagonal, sums the norms of
//                   r / D, of |b| / D + |x|, and of r / D^2
//   kAsymmetry      counts the entries that differ from their mirror images
//   kFixedGradient  to = b - from on the fixed unknowns, and 0 elsewhere
#pragma once

#include <cstdint>

#include "ops/sparse/solve/kernels.h"

namespace rabbet::detail {

/// A norm takes three sums of squares: of the values times this, as they are, and divided by this.
/// One of the three has neither overflowed nor underflowed.
inline constexpr double kNormScale = 0x1p600;
inline constexpr int kNormSums = 3;

/// Entries are mirror images if they differ by less than this share of the largest among themselves
/// and their diagonal entries. It allows for a matrix that was summed in float32, of either dtype.
inline constexpr double kMirrorTolerance = 0x1p-16;

template <class T, Pass kPass>
class CheckPass : VectorPass<T> {
 public:
  static constexpr int kSums = kPass == Pass::kResidual        ? kNormSums
                               : kPass == Pass::kBackwardError ? 3 * kNormSums
                               : kPass == Pass::kAsymmetry     ? 1
                                                               : 0;
  static constexpr bool kInStep = false;

  RABBET_HOST_DEVICE explicit CheckPass(const SolveProblem& problem) : problem_(problem) {}

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t line, double* sums) const {
    const SolveProblem& s = problem_;
    const bool fixed = s.is_fixed(i);
    if constexpr (kPass == Pass::kKeepFixed) {
      at(s.to, i) = fixed && s.from != nullptr ? at(s.from, i) : 0;
    } else if constexpr (kPass == Pass::kResidual) {
      add_to_norm(s.residual[i] = fixed ? 0 : at(s.b, i) - s.residual[i], sums);
    } else if constexpr (kPass == Pass::kBackwardError) {
      const double stiffness = fixed                    ? 0
                               : s.stiffness != nullptr ? s.stiffness[i]
                                                        : diagonal(i / s.matrix.block_rows, line);
      const auto scaled = [&](double value) { return stiffness > 0 ? value / stiffness : 0; };
      add_to_norm(scaled(s.residual[i]), sums);
      add_to_norm(scaled(magnitude(at(s.b, i))) + magnitude(at(s.from, i)), sums + kNormSums);
      add_to_norm(scaled(scaled(s.residual[i])), sums + 2 * kNormSums);
    } else if constexpr (kPass == Pass::kAsymmetry) {
      sums[0] += count_asymmetry(i);
    } else {
      at(s.to, i) = fixed ? at(s.b, i) - at(s.from, i) : 0;
    }
  }

  RABBET_HOST_DEVICE void finish(const double* sums) const {
    if constexpr (kSums > 0) {
      RABBET_UNROLL
      for (int i = 0; i < kSums; ++i) problem_.state->totals[i] = sums[i];
    }
  }

 private:
  using VectorPass<T>::at;

  RABBET_HOST_DEVICE static double magnitude(double value) { return __builtin_fabs(value); }

  RABBET_HOST_DEVICE static void add_to_norm(double value, double* sums) {
    sums[0] += (value * kNormScale) * (value * kNormScale);
    sums[1] += value * value;
    sums[2] += (value * (1 / kNormScale)) * (value * (1 / kNormScale));
  }

  /// Entry (r, c) of a block, or 0 for the block -1, which is one that is not stored.
  [[nodiscard]] RABBET_HOST_DEVICE double entry(int64_t block, int32_t r, int32_t c) const {
    const int64_t side = problem_.matrix.block_rows;
    return block < 0 ? 0 : at(problem_.matrix.values, (block * side + r) * side + c);
  }

  [[nodiscard]] RABBET_HOST_DEVICE double diagonal(int64_t row, int32_t line) const {
    const Bsr& matrix = problem_.matrix;
    return entry(find_block(matrix.offsets, matrix.columns, row, row), line, line);
  }

  /// The rows and columns of fixed unknowns do not count, nor those where `from` is there and 0.
  [[nodiscard]] RABBET_HOST_DEVICE bool counts(int64_t row, int32_t line) const {
    const int64_t i = row * problem_.matrix.block_rows + line;
    return !problem_.is_fixed(i) && (problem_.from == nullptr || at(problem_.from, i) != 0);
  }

  /// Call i takes an equal share of the blocks, and not those of its row, so that a very long row
  /// is no slower than many short ones.
  [[nodiscard]] RABBET_HOST_DEVICE int64_t count_asymmetry(int64_t i) const {
    const Bsr& matrix = problem_.matrix;
    const auto rows = static_cast<int32_t>(matrix.grid_rows);
    const auto side = static_cast<int32_t>(matrix.block_rows);
    const int64_t blocks = matrix.offsets[rows];
    const int64_t share = ceil_div(blocks, problem_.size());
    const auto end = static_cast<int32_t>(smaller((i + 1) * share, blocks));
    int64_t count = 0;
    int32_t row = 0;
    for (auto block = static_cast<int32_t>(smaller(i * share, blocks)); block < end; ++block) {
      if (matrix.offsets[row + 1] <= block) {
        row = lower_bound(matrix.offsets + 1, row, rows, block + 1);
      }
      const int32_t column = matrix.columns[block];
      const int32_t mirror = find_block(matrix.offsets, matrix.columns, column, row);
      for (int32_t r = 0; r < side; ++r) {
        for (int32_t c = 0; c < side; ++c) {
          const double own = entry(block, r, c);
          const double image = entry(mirror, c, r);
          const auto exceeds = [&](double size) {
            return magnitude(own - image) > kMirrorTolerance * magnitude(size);
          };
          count += exceeds(own) && exceeds(image) && counts(row, r) && counts(column, c) &&
                   exceeds(diagonal(row, r)) && exceeds(diagonal(column, c));
        }
      }
    }
    return count;
  }

  const SolveProblem& problem_;
};

}  // namespace rabbet::detail
