// The loop bodies that scale a level, make its prolongation, and invert the last one.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// For each of a list of symmetric blocks D, the lower triangular W with W D W^T = identity. A row
/// that is fixed, or whose pivot is too small to be trusted, is zero.
struct InvertFactors {
  Bsr matrix;  ///< Its diagonal blocks are the list. Without offsets, all its values are.
  const uint8_t* fixed;
  double least_share;  ///< Of the pivot in its diagonal entry.
  double least_pivot;
  double* weights;

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    const int64_t side = matrix.block_rows;
    const int64_t block =
        matrix.offsets == nullptr ? node : find_block(matrix.offsets, matrix.columns, node, node);
    const auto entry = [&](int64_t r, int64_t c) -> double {
      if (block < 0 || is_set(fixed, node * side + r) || is_set(fixed, node * side + c)) return 0;
      const int64_t at = (block * side + r) * side + c;
      return load_float<double>(matrix.values, matrix.dtype, at);
    };
    double* w = weights + node * side * side;
    for (int64_t k = 0; k < side; ++k) {
      for (int64_t c = 0; c < side; ++c) w[k * side + c] = c == k ? 1 : 0;
      double pivot = entry(k, k);
      for (int64_t earlier = 0; earlier < k; ++earlier) {
        double overlap = 0;
        for (int64_t c = 0; c <= earlier; ++c) overlap += w[earlier * side + c] * entry(k, c);
        for (int64_t c = 0; c <= earlier; ++c) w[k * side + c] -= overlap * w[earlier * side + c];
        pivot -= overlap * overlap;
      }
      const bool kept = pivot > larger(least_pivot, least_share * entry(k, k));
      const double scale = kept ? 1 / __builtin_sqrt(pivot) : 0;
      for (int64_t c = 0; c <= k; ++c) w[k * side + c] = kept ? w[k * side + c] * scale : 0;
    }
  }
};

/// Line r of block (i, j) becomes that of W_i times the block times W_j^T. What meets a weight of 0
/// is never used, so the rows of fixed unknowns may hold anything.
struct WeighBlocks {
  Bsr matrix;
  Reals values;
  const int32_t* rows;  ///< Null if there are weights only on the right.
  const double* weights;
  double* out;     ///< These two may each be null.
  float* rounded;  ///< With `rows`, `out` must be there.

  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t r) const {
    const int64_t height = matrix.block_rows;
    const int64_t width = matrix.block_cols;
    if (height * width == 1) return weigh_scalar(block);
    const int64_t line = (block * height + r) * width;
    if (rows != nullptr) {
      const double* left = weights + (rows[block] * height + r) * height;
      for (int64_t c = 0; c < width; ++c) {
        double sum = 0;
        for (int64_t k = 0; k <= r; ++k) {
          sum += left[k] == 0 ? 0 : left[k] * values[(block * height + k) * width + c];
        }
        out[line + c] = sum;
      }
    }
    // W is triangular, so from the last element back the line can be replaced in place.
    const double* right = weights + matrix.columns[block] * width * width;
    for (int64_t c = width - 1; c >= 0; --c) {
      double sum = 0;
      for (int64_t k = 0; k <= c; ++k) {
        const double value = rows != nullptr ? out[line + k] : values[line + k];
        sum += right[c * width + k] == 0 ? 0 : right[c * width + k] * value;
      }
      if (out != nullptr) out[line + c] = sum;
      if (rounded != nullptr) rounded[line + c] = static_cast<float>(sum);
    }
  }

  /// The same without loops, which takes a CPU a fraction of the time.
  RABBET_HOST_DEVICE void weigh_scalar(int64_t block) const {
    const double left = rows != nullptr ? weights[rows[block]] : 1;
    const double right = weights[matrix.columns[block]];
    const double value = left == 0 || right == 0 ? 0 : left * values[block] * right;
    if (out != nullptr) out[block] = value;
    if (rounded != nullptr) rounded[block] = static_cast<float>(value);
  }
};

/// The modes of W A W^T, which are W^-T times those of A.
struct WeighModes {
  Reals modes;  ///< Without data, mode u is 1 on line u of every block.
  int64_t side;
  int64_t mode_count;
  const double* weights;
  double* out;

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t u) const {
    const double* w = weights + node * side * side;
    const auto at = [&](int64_t r) { return (node * side + r) * mode_count + u; };
    for (int64_t r = side - 1; r >= 0; --r) {
      double rest = modes.data != nullptr ? modes[at(r)] : r == u ? 1 : 0;
      for (int64_t later = r + 1; later < side; ++later) {
        rest -= w[later * side + r] * out[at(later)];
      }
      out[at(r)] = w[r * side + r] == 0 ? 0 : rest / w[r * side + r];
    }
  }
};

/// The dot products of the modes with each other, within each aggregate.
struct OverlapModes {
  Bsr restriction;  ///< Each row lists at least the nodes of its aggregate.
  const int32_t* aggregates;
  const double* modes;
  double* overlaps;

  RABBET_HOST_DEVICE void operator()(int64_t aggregate, int32_t element) const {
    const auto count = static_cast<int32_t>(restriction.block_rows);
    const int64_t side = restriction.block_cols;
    const int32_t u = element / count;
    const int32_t v = element % count;
    double sum = 0;
    for (int32_t at = restriction.offsets[aggregate]; at < restriction.offsets[aggregate + 1];
         ++at) {
      const int64_t node = restriction.columns[at];
      if (aggregates[node] != aggregate) continue;
      for (int64_t i = node * side; i < (node + 1) * side; ++i) {
        sum += modes[i * count + u] * modes[i * count + v];
      }
    }
    overlaps[aggregate * count * count + element] = sum;
  }
};

/// The modes on the next level: their coordinates in each aggregate's orthonormal basis.
struct CoarsenModes {
  const double* weights;
  const double* overlaps;
  int32_t count;
  double* out;

  RABBET_HOST_DEVICE void operator()(int64_t aggregate, int32_t element) const {
    const int64_t first = aggregate * count * count;
    const int32_t r = element / count;
    const int32_t u = element % count;
    double sum = 0;
    for (int64_t k = 0; k <= r; ++k) {
      sum += weights[first + int64_t{r} * count + k] * overlaps[first + k * count + u];
    }
    out[first + element] = sum;
  }
};

/// One step of damped Jacobi on the modes, each cut off outside an aggregate. A weak neighbour
/// counts as a part of the node's own aggregate. That keeps the result sparse, and its parts still
/// add up to the smoothed modes.
struct SmoothModes {
  Bsr matrix;
  Bsr prolongation;
  const int32_t* targets;  ///< As AimAtAggregates leaves them.
  const int32_t* aggregates;
  const double* modes;
  double damping;
  double* out;

  /// A GPU gives each element of a block a thread. A CPU would repeat the search for each, so its
  /// one part is the whole block.
  [[nodiscard]] int64_t parts(const Queue& queue) const {
    return queue.caps.cuda ? matrix.block_rows * prolongation.block_cols : 1;
  }

  RABBET_HOST_DEVICE void operator()(int64_t node, [[maybe_unused]] int32_t part) const {
    const int64_t side = matrix.block_rows;
    const auto count = static_cast<int32_t>(prolongation.block_cols);
#ifdef __CUDA_ARCH__
    const int64_t r = part / count;
    const int64_t u = part % count;
    smooth(node, side, count, r, r + 1, u, u + 1);
#else
    // The loops unroll for scalars and for elasticity.
    if (side == 1 && count == 1) return smooth(node, 1, 1, 0, 1, 0, 1);
    if (side == 3 && count == 6) return smooth(node, 3, 6, 0, 3, 0, 6);
    smooth(node, side, count, 0, side, 0, count);
#endif
  }

  /// Makes these lines and modes of each block in the node's row.
  RABBET_HOST_DEVICE void smooth(int64_t node, int64_t side, int64_t count, int64_t first_line,
                                 int64_t last_line, int64_t first_mode, int64_t last_mode) const {
    const int32_t length = prolongation.offsets[node + 1] - prolongation.offsets[node];
    const int32_t* columns = prolongation.columns + prolongation.offsets[node];
    const int64_t size = side * count;
    double* __restrict row = out + prolongation.offsets[node] * size;
    for (int32_t place = 0; place < length; ++place) {
      const double* own = columns[place] == aggregates[node] ? modes + node * size : nullptr;
      for (int64_t r = first_line; r < last_line; ++r) {
        for (int64_t at = r * count + first_mode; at < r * count + last_mode; ++at) {
          row[place * size + at] = own != nullptr ? own[at] : 0;
        }
      }
    }
    for (int64_t block = matrix.offsets[node]; block < matrix.offsets[node + 1]; ++block) {
      const int32_t aggregate = targets[block] - 1;
      if (aggregate < 0) continue;
      // Unlike lower_bound's, the branches of this search depend on the length alone.
      int32_t place = 0;
      for (int32_t left = length; left > 1; left -= left / 2) {
        place += columns[place + left / 2] <= aggregate ? left / 2 : 0;
      }
      const double* mode = modes + matrix.columns[block] * size;
      for (int64_t r = first_line; r < last_line; ++r) {
        const double* line = static_cast<const double*>(matrix.values) + (block * side + r) * side;
        for (int64_t u = first_mode; u < last_mode; ++u) {
          double sum = line[0] * mode[u];
          for (int64_t c = 1; c < side; ++c) sum += line[c] * mode[c * count + u];
          row[place * size + r * count + u] -= damping * sum;
        }
      }
    }
  }
};

/// One step of Gauss-Jordan elimination on a dense symmetric matrix whose diagonal was 1. Stepping
/// through all the pivots leaves the inverse, without the unknowns on which the matrix is singular.
struct Eliminate {
  static constexpr double kLeastPivot = 1e-11;

  const double* before;
  double* after;
  int64_t size;
  int64_t k;

  RABBET_HOST_DEVICE void operator()(int64_t r, int32_t c) const {
    const double pivot = before[k * size + k];
    const double scale = pivot > kLeastPivot ? 1 / pivot : 0;
    const double above = c == k ? scale : before[k * size + c] * scale;
    after[r * size + c] =
        r == k ? above : (c == k ? 0 : before[r * size + c]) - before[r * size + k] * above;
  }
};

/// Rounds values to float16, and returns 1 for one that is too large for it, or NaN.
struct Narrow {
  const float* values;
  Float16* out;

  RABBET_HOST_DEVICE double operator()(int64_t i, int32_t /*sum*/) const {
    out[i] = Float16(values[i]);
    return __builtin_fabsf(values[i]) <= 65504 ? 0 : 1;
  }
};

/// The terms in a @ b that come from each row of b, for an a whose structure is symmetric.
struct CountTerms {
  const int32_t* a_offsets;
  const int32_t* b_offsets;

  RABBET_HOST_DEVICE double operator()(int64_t row, int32_t /*sum*/) const {
    return static_cast<double>(a_offsets[row + 1] - a_offsets[row]) *
           (b_offsets[row + 1] - b_offsets[row]);
  }
};

/// Returns 1 for a row of more than `most` blocks.
struct CountLongRows {
  const int32_t* offsets;
  int64_t most;

  RABBET_HOST_DEVICE double operator()(int64_t row, int32_t /*sum*/) const {
    return offsets[row + 1] - offsets[row] > most ? 1 : 0;
  }
};

/// Returns 1 where two arrays of indices differ.
struct CompareIndices {
  const int32_t* left;
  const int32_t* right;

  RABBET_HOST_DEVICE double operator()(int64_t i, int32_t /*sum*/) const {
    return left[i] != right[i] ? 1 : 0;
  }
};

}  // namespace rabbet::detail
