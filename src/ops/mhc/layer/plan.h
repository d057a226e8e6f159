// How a GPU divides the projection and its gradient. The columns are cut into slices, and a block
// owns one, so that its part of the weight stays in registers. A group is one block for each slice,
// and the groups take turns at the tiles of tokens.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/mhc/shape.h"

namespace rabbet::detail {

inline constexpr int kTileTokens = 16;
inline constexpr int kHalfTile = kTileTokens / 2;
/// The pieces of each stream that a warp multiplies.
inline constexpr int kWarpPieces = 4;

struct MhcForwardPlan {
  static constexpr int kMostWarps = 8;
  static constexpr int kTilesAhead = 3;
  static constexpr int kExchangedFloats = 8;  ///< One 32-byte sector for a token and a slice.
  // Without tensor cores, a block takes this many tokens, and this many columns at a time.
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

  // Wide slices need Hopper's shared memory, and blocks that fill most of the GPU in one wave.
  divide(Plan::kMostWarps);
  const int64_t blocks = plan.slices * plan.groups;
  if (caps.hopper && blocks <= caps.sm_count && 2 * blocks > caps.sm_count &&
      2 * shape.pieces() > Plan::kMostWarps * kWarpPieces) {
    // The exchange pays once x would not stay in L2. Without an update it gains little, and would
    // more than double the time when another stream holds a few SMs.
    if (updates && tiles >= 4 * plan.groups) {
      plan.exchanges = true;
      plan.exchange_words = tiles * plan.slices * kTileTokens * Plan::kExchangedFloats;
      return plan;
    }
    // With many tokens, it counts that wide slices leave half as many shares.
    if (tiles >= 32 * plan.groups) return plan;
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
  // Each group sums the weight's gradient in scratch of its own. With this many tokens a group,
  // that is at most a fifth of the size of the streams.
  const int64_t least_tokens = 5 * rows * size_of(shape.sum_dtype()) / size_of(shape.dtype);
  return {slices, larger(smaller(resident / larger(slices, 1), shape.tokens / least_tokens), 1)};
}

}  // namespace rabbet::detail
