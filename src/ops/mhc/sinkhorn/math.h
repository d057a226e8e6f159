// The Sinkhorn iteration and its gradient on a tile of a matrix, for a GPU thread's scalars and for
// SIMD vectors.
#pragma once

#include <cfloat>

#ifdef __CUDACC__
#include "cuda/scalar.cuh"
#define RABBET_TILE_FUNCTION __device__ __forceinline__
#else
#include "cpu/simd.h"
#define RABBET_TILE_FUNCTION RABBET_HOST_DEVICE
#endif

namespace rabbet::detail::RABBET_TARGET {

template <class T>
inline constexpr T kTiny = sizeof(T) == 4 ? FLT_MIN : DBL_MIN;

/// Where the iteration does not converge, a scale can move by a factor of n a round. This many
/// rounds stay far inside float32's range.
inline constexpr int kRoundsAtOnce = 10;

/// Rounds of rows then columns, which leave p alone and update a divisor for each row and column:
/// the matrix so far is p[r][c] / (row[r] * column[c]). Dividing row r by its sum plus eps is then
///
///   row[r] = eps * row[r] + sum over c of p[r][c] / column[c]
///
/// which is one multiply-add an entry, where scaling the entries as well would be two.
/// Adding kTiny keeps a row or column of zeros at zero.
template <class V, int kRows, int kCols, class Team>
RABBET_TILE_FUNCTION void scale_rounds(V (&p)[kRows][kCols], int rounds, LaneOf<V> eps,
                                       const Team& team) {
  const V tiny = splat<V>(kTiny<LaneOf<V>>);
  // Each term of a sum adds an equal share of eps; their number is a power of two.
  const V row_eps = splat<V>(eps / Team::kRowTerms);
  const V column_eps = splat<V>(eps / Team::kColumnTerms);
  V row[kRows];
  V row_scale[kRows];
  V column[kCols];
  V column_scale[kCols];
  RABBET_UNROLL
  for (int r = 0; r < kRows; ++r) row[r] = row_scale[r] = splat<V>(1);
  RABBET_UNROLL
  for (int c = 0; c < kCols; ++c) column[c] = column_scale[c] = splat<V>(1);

  for (int round = 0; round < rounds; ++round) {
    RABBET_UNROLL
    for (int r = 0; r < kRows; ++r) {
      V sum = multiply_add(row_eps, row[r], tiny);
      RABBET_UNROLL
      for (int c = 0; c < kCols; ++c) sum = multiply_add(p[r][c], column_scale[c], sum);
      row[r] = team.row_sum(sum);
      row_scale[r] = reciprocal(row[r]);
    }
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) column[c] = multiply_add(column_eps, column[c], tiny);
    RABBET_UNROLL
    for (int r = 0; r < kRows; ++r) {
      RABBET_UNROLL
      for (int c = 0; c < kCols; ++c) column[c] = multiply_add(p[r][c], row_scale[r], column[c]);
    }
    team.column_sums(column);
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) column_scale[c] = reciprocal(column[c]);
  }

  RABBET_UNROLL
  for (int r = 0; r < kRows; ++r) {
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) p[r][c] = p[r][c] * row_scale[r] * column_scale[c];
  }
}

/// Replaces each row with its softmax, plus floor(r, c).
template <class V, int kRows, int kCols, class Team, class Floor>
RABBET_TILE_FUNCTION void softmax_rows(V (&p)[kRows][kCols], const Team& team, const Floor& floor) {
  using T = LaneOf<V>;
  constexpr T kLowest = sizeof(T) == 4 ? -FLT_MAX : -DBL_MAX;
  RABBET_UNROLL
  for (int r = 0; r < kRows; ++r) {
    V top = splat<V>(kLowest);
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) top = larger(top, p[r][c]);
    top = team.row_max(top);
    V sum{};
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) sum += p[r][c] = exp_nonpositive(p[r][c] - top);
    // Dividing by at least kTiny keeps a row of zeros at zero. `larger` keeps a NaN.
    const V scale = reciprocal(larger(team.row_sum(sum), splat<V>(kTiny<T>)));
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) p[r][c] = multiply_add(p[r][c], scale, floor(r, c));
  }
}

template <class V, int kRows, int kCols, class Team>
RABBET_TILE_FUNCTION void sum_columns(const V (&p)[kRows][kCols], const Team& team,
                                      V (&sums)[kCols]) {
  RABBET_UNROLL
  for (int c = 0; c < kCols; ++c) {
    sums[c] = p[0][c];
    RABBET_UNROLL
    for (int r = 1; r < kRows; ++r) sums[c] += p[r][c];
  }
  team.column_sums(sums);
}

template <class V, int kCols, class Team>
RABBET_TILE_FUNCTION V sum_row(const V (&row)[kCols], const Team& team) {
  V sum = row[0];
  RABBET_UNROLL
  for (int c = 1; c < kCols; ++c) sum += row[c];
  return team.row_sum(sum);
}

template <class V, int kRows, int kCols, class Team>
RABBET_TILE_FUNCTION void normalise_columns(V (&p)[kRows][kCols], LaneOf<V> eps, const Team& team,
                                            V (&divisors)[kCols]) {
  sum_columns(p, team, divisors);
  RABBET_UNROLL
  for (int c = 0; c < kCols; ++c) {
    divisors[c] = larger(divisors[c] + eps, splat<V>(kTiny<LaneOf<V>>));
    const V scale = reciprocal(divisors[c]);
    RABBET_UNROLL
    for (int r = 0; r < kRows; ++r) p[r][c] *= scale;
  }
}

/// Runs `iters` rounds on logits in `p`. Padding must hold -inf, and comes out as 0.
///
/// `team` joins the tiles of one matrix:
///   V row_max(V), V row_sum(V)       over the tiles that share these rows
///   void column_sums(V (&)[kCols])   over the tiles that share these columns
///   V floor(int r, int c)            the floor, or 0 for padding
///   int kRowTerms, kColumnTerms      how many terms those two sums have
template <class V, int kRows, int kCols, class Team>
RABBET_TILE_FUNCTION void sinkhorn_tile(V (&p)[kRows][kCols], int iters, LaneOf<V> eps,
                                        const Team& team) {
  softmax_rows(p, team, [&](int r, int c) { return team.floor(r, c); });
  V divisors[kCols];
  normalise_columns(p, eps, team, divisors);
  for (int left = iters - 1; left > 0; left -= kRoundsAtOnce) {
    scale_rounds(p, smaller(left, kRoundsAtOnce), eps, team);
  }
}

/// How many rounds the backward pass can undo before it has to start again from the logits.
template <class T>
inline constexpr int kRoundsKept = 80 / sizeof(T);

/// Replaces `grad`, the gradient of sinkhorn_tile's result, with that of its logits. Padding must
/// hold -inf in `logits`, which is overwritten, and 0 in `grad`.
///
/// With h the gradient of log p, undoing the division of a row or column by d is
///
///   h -= p * (the sum of h along it);  p *= d
///
/// so the divisors are all that a round leaves behind. `history` keeps them:
///   void keep_row(int slot, int r, V), keep_column(int slot, int c, V)
///   V row(int slot, int r), column(int slot, int c)
///   void sync()   called before kept divisors are read, and before they are replaced
template <class V, int kRows, int kCols, class Team, class History>
RABBET_TILE_FUNCTION void sinkhorn_backward_tile(V (&logits)[kRows][kCols], V (&grad)[kRows][kCols],
                                                 int iters, LaneOf<V> eps, const Team& team,
                                                 History& history) {
  constexpr int kKept = kRoundsKept<LaneOf<V>>;
  const V tiny = splat<V>(kTiny<LaneOf<V>>);
  const auto for_each_entry = [](const auto& visit) {
    RABBET_UNROLL
    for (int r = 0; r < kRows; ++r) {
      RABBET_UNROLL
      for (int c = 0; c < kCols; ++c) visit(r, c);
    }
  };
  auto& softmax = logits;
  auto& h = grad;
  softmax_rows(softmax, team, [](int, int) { return V{}; });

  for (int end = iters; end > 0;) {
    V p[kRows][kCols];
    V columns[kCols];
    for_each_entry([&](int r, int c) { p[r][c] = softmax[r][c] + team.floor(r, c); });
    for (int round = 0; round < end; ++round) {
      RABBET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (round == 0) break;
        const V divisor = larger(sum_row(p[r], team) + eps, tiny);
        const V scale = reciprocal(divisor);
        history.keep_row(round % kKept, r, divisor);
        RABBET_UNROLL
        for (int c = 0; c < kCols; ++c) p[r][c] *= scale;
      }
      normalise_columns(p, eps, team, columns);
      RABBET_UNROLL
      for (int c = 0; c < kCols; ++c) history.keep_column(round % kKept, c, columns[c]);
    }
    if (end == iters) for_each_entry([&](int r, int c) { h[r][c] *= p[r][c]; });

    history.sync();
    for (const int begin = larger(end - kKept, 0); end > begin; --end) {
      const int slot = (end - 1) % kKept;
      sum_columns(h, team, columns);
      for_each_entry([&](int r, int c) {
        h[r][c] = multiply_add(-p[r][c], columns[c], h[r][c]);
        p[r][c] *= history.column(slot, c);
      });
      RABBET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (end == 1) break;
        const V sum = sum_row(h[r], team);
        RABBET_UNROLL
        for (int c = 0; c < kCols; ++c) {
          h[r][c] = multiply_add(-p[r][c], sum, h[r][c]);
          p[r][c] *= history.row(slot, r);
        }
      }
    }
    history.sync();
  }

  for_each_entry([&](int r, int c) {
    h[r][c] *= softmax[r][c] * reciprocal(larger(softmax[r][c] + team.floor(r, c), tiny));
  });
  RABBET_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const V sum = sum_row(h[r], team);
    RABBET_UNROLL
    for (int c = 0; c < kCols; ++c) h[r][c] = multiply_add(-softmax[r][c], sum, h[r][c]);
  }
}

}  // namespace rabbet::detail::RABBET_TARGET
