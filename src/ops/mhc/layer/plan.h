// How a GPU divides the projection and its gradient. The columns are cut into slices, and a block
// owns one. A group is one block for each slice, and the groups share out the tokens.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/mhc/shape.h"

namespace rabbet::detail {

inline constexpr int kTileTokens = 16;
inline constexpr int kHalfTile = kTileTokens / 2;
/// The pieces of each stream that a warp multiplies.
inline constexpr int kWarpPieces = 4;

/// Into how many parts to cut the `steps` of each of `blocks` blocks, so that they end soonest when
/// the GPU runs `resident` blocks at a time. A part takes `overhead` steps to start and to end.
inline int64_t best_parts(int64_t blocks, int64_t steps, int64_t overhead, int64_t most,
                          int64_t resident) {
  constexpr int kMostWaves = 8;
  const auto time = [&](int64_t parts) {
    return ceil_div(blocks * parts, resident) * (ceil_div(steps, parts) + overhead);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t parts = smaller(waves * resident / larger(blocks, 1), most);
    if (parts > best && time(parts) < time(best)) best = parts;
  }
  return best;
}

struct MhcForwardPlan {
  static constexpr int kMostWarps = 8;
  static constexpr int kTilesAhead = 3;
  static constexpr int kExchangedFloats = 8;  ///< One 32-byte sector for a token and a slice.
  // A block of the general kernel takes this many tokens, and this many bytes of each at a time.
  static constexpr int kGeneralTokens = 256;
  static constexpr int kGeneralStepBytes = 128;

  bool tuned = false;  ///< Whether the kernel for few streams runs, or else the general one.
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
  // The tuned kernel always does the work of four streams. With half as many it is still the
  // quicker to start, but no longer the quicker to run.
  const bool half_idle =
      2 * shape.n <= kFewStreams && shape.tokens >= 4 * int64_t{Plan::kGeneralTokens};
  plan.tuned = shape.n <= kFewStreams && shape.whole_pieces() && !half_idle;
  if (!plan.tuned) {
    const int64_t steps = ceil_div(shape.length() * size_of(shape.dtype), Plan::kGeneralStepBytes);
    // A block waits for its first step, and its shares are written and read again.
    const int overhead = 2 + mix_rows(shape.n) / 16;
    plan.groups = ceil_div(shape.tokens, Plan::kGeneralTokens);
    plan.slices = best_parts(plan.groups, steps, overhead, steps, caps.sm_count);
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
  static constexpr int kGeneralSliceBytes = 512;
  /// The weight of few streams leaves registers for a second block.
  static constexpr int blocks_on_an_sm(int n) { return n <= kFewStreams ? 2 : 1; }

  int64_t slices = 1;
  int64_t groups = 1;
  bool tuned = false;  ///< Whether the kernel for few streams runs, or else the general one.
};

inline MhcBackwardPlan plan_mhc_backward(const MhcShape& shape, int rows, const DeviceCaps& caps) {
  using Plan = MhcBackwardPlan;
  if (!caps.cuda) return {};
  // Each group sums the weight's gradient in scratch of its own. With this many tokens a group,
  // that is at most a fifth of the size of the streams.
  const int64_t least_tokens = 5 * rows * size_of(shape.sum_dtype()) / size_of(shape.dtype);
  const int64_t most_groups = shape.tokens / least_tokens;
  if (shape.n == kFewStreams && shape.whole_pieces() && shape.width > 0) {
    // The tuned kernel is a tenth quicker, but only where its one wave of blocks fills the GPU.
    const int64_t slices = ceil_div(shape.pieces(), Plan::kSlicePieces);
    const int64_t groups = smaller(caps.sm_count / slices, most_groups);
    if (20 * slices * groups >= 19 * int64_t{caps.sm_count}) return {slices, groups, true};
  }
  const int64_t slices =
      shape.n * ceil_div(shape.width * size_of(shape.dtype), Plan::kGeneralSliceBytes);
  // A block waits for the weight and its first tile, and its sums are written and read again.
  const int overhead = 2 * kTileTokens + 2 * rows;
  return {slices, best_parts(slices, shape.tokens, overhead, most_groups,
                             caps.sm_count * Plan::blocks_on_an_sm(shape.n))};
}

}  // namespace rabbet::detail
