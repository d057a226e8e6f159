// How a GPU divides the projection and its gradient. A block owns a slice of the columns, so that
// its part of the weight stays in registers, and a group of slices shares a set of tokens.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {

inline constexpr int kMaxStreams = 8;
inline constexpr int kFewStreams = 4;
inline constexpr int kPieceBytes = 16;

RABBET_HOST_DEVICE constexpr int mix_rows(int n) { return 2 * n + n * n; }
inline constexpr int kMostMixRows = mix_rows(kMaxStreams);

RABBET_HOST_DEVICE DType sum_dtype_of(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

/// Streams of shape (tokens, n, width).
struct MhcShape {
  DType dtype;
  int64_t tokens;
  int n;
  int64_t width;

  [[nodiscard]] RABBET_HOST_DEVICE int64_t length() const { return n * width; }
  [[nodiscard]] RABBET_HOST_DEVICE DType sum_dtype() const { return sum_dtype_of(dtype); }
  /// Then arrays of streams, and the weight, are also aligned to a piece.
  [[nodiscard]] RABBET_HOST_DEVICE bool whole_pieces() const {
    return dtype != DType::kFloat64 && width * size_of(dtype) % kPieceBytes == 0;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int64_t pieces() const {
    return width * size_of(dtype) / kPieceBytes;
  }
  [[nodiscard]] RABBET_HOST_DEVICE bool suits_tensor_cores() const {
    return n <= kFewStreams && whole_pieces();
  }
};

/// Where a token's record keeps the factors of
///
///   grad_x[j] = pre[j] * grad_u + shrink * x[j] + sum over r of record[r] * weight[r, j]
///
/// Unused places hold 0.
struct MhcSlopes {
  int pre;
  int shrink;
  int size;
};
RABBET_HOST_DEVICE constexpr MhcSlopes slopes_for(int n) {
  const int streams = n <= kFewStreams ? kFewStreams : kMaxStreams;
  return {mix_rows(streams), mix_rows(streams) + streams, mix_rows(streams) + 2 * streams};
}

/// The gradients of bias and scale are summed over batches of this many tokens first.
RABBET_HOST_DEVICE constexpr int gate_batch(int n) { return n <= kFewStreams ? 32 : 16; }
RABBET_HOST_DEVICE int64_t gate_batches(const MhcShape& shape) {
  return ceil_div(shape.tokens, gate_batch(shape.n));
}

inline constexpr int kTileTokens = 16;
inline constexpr int kHalfTile = kTileTokens / 2;
inline constexpr int kWarpPieces = 4;

struct MhcForwardPlan {
  static constexpr int kMostWarps = 8;
  static constexpr int kTilesAhead = 3;
  static constexpr int kExchangedFloats = 8;  ///< For a token and a slice: one 32-byte sector.
  static constexpr int kGeneralTokens = 64;
  static constexpr int kGeneralStep = 32;

  int64_t slices = 1;
  int64_t groups = 1;
  int warps = 0;
  /// Whether the projection makes u too, for which its blocks exchange their sums. Otherwise a
  /// second pass over x does.
  bool exchanges = false;
  int64_t exchange_words = 0;
};

inline MhcForwardPlan plan_mhc_forward(const MhcShape& shape, bool updates,
                                       const DeviceCaps& caps) {
  using Plan = MhcForwardPlan;
  Plan plan;
  if (!caps.cuda || shape.tokens == 0) return plan;
  if (!shape.suits_tensor_cores()) {
    constexpr int64_t kLeastSliceBytes = 4096;
    plan.groups = ceil_div(shape.tokens, Plan::kGeneralTokens);
    plan.slices = smaller(ceil_div(4 * caps.sm_count, plan.groups),
                          ceil_div(shape.length() * size_of(shape.dtype), kLeastSliceBytes));
    return plan;
  }

  const int64_t tiles = ceil_div(shape.tokens, kTileTokens);
  const auto divide = [&](int warps) {
    plan.warps = warps;
    plan.slices = ceil_div(shape.pieces(), warps * kWarpPieces);
    const int64_t resident = caps.sm_count * (Plan::kMostWarps / warps);
    plan.groups = smaller(tiles, larger(resident / larger(plan.slices, 1), 1));
  };

  // Keeping a tile on chip for the exchange takes all of a Hopper SM's shared memory. It pays when
  // the blocks fill most of the GPU, for long enough that x would not stay in L2, and only with an
  // update: without one, the time of the exchange exceeds that of reading x again.
  divide(Plan::kMostWarps);
  const int64_t blocks = plan.slices * plan.groups;
  if (updates && caps.hopper && blocks <= caps.sm_count && 2 * blocks > caps.sm_count &&
      2 * shape.pieces() > Plan::kMostWarps * kWarpPieces && tiles >= 4 * plan.groups) {
    plan.exchanges = true;
    plan.exchange_words = tiles * plan.slices * kTileTokens * Plan::kExchangedFloats;
    return plan;
  }
  divide(Plan::kMostWarps / 2);
  return plan;
}

struct MhcBackwardPlan {
  static constexpr int kSlicePieces = 16;
  static constexpr int kGeneralColumns = 128;

  int64_t slices = 1;
  int64_t groups = 1;
};

inline MhcBackwardPlan plan_mhc_backward(const MhcShape& shape, int rows, const DeviceCaps& caps) {
  using Plan = MhcBackwardPlan;
  if (!caps.cuda) return {};
  const bool tuned = shape.suits_tensor_cores();
  const int64_t slices = tuned ? ceil_div(shape.pieces(), Plan::kSlicePieces)
                               : ceil_div(shape.length(), Plan::kGeneralColumns);
  const int64_t resident = caps.sm_count * (tuned ? 1 : 8);
  // A group's sum of the weight's gradient is kept to a fifth of the size of its tokens' streams.
  const int64_t least_tokens = 5 * rows * size_of(shape.sum_dtype()) / size_of(shape.dtype);
  return {slices, larger(smaller(resident / larger(slices, 1), shape.tokens / least_tokens), 1)};
}

}  // namespace rabbet::detail
