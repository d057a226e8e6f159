// How the GPU's warps share out the rows of the weights, and a block its shared memory.
#pragma once

#include <cstdint>

#include "ops/quant/token/kernels.h"

namespace rabbet::detail {

struct TokenPlan {
  /// A warp reads a row in steps of this many bytes, and keeps several steps in flight.
  static constexpr int kStepBytes = 2048;
  static constexpr int kStages = 4;
  /// A stage holds a step, and then a line with a float for each 128 bytes of it.
  static constexpr int kStageBytes = kStepBytes + 128;
  static constexpr int kMostWarps = 16;
  /// A warp's lanes each finish one row.
  static constexpr int kMostRows = 32;
  /// Room for what the kernel declares besides `shared_bytes`.
  static constexpr int kStaticBytes = 6 * 1024;

  int padded_length;  ///< The token's, in whole steps.
  int token_bytes;    ///< For the token and the gain, which come before the stages.
  int warps;          ///< In a block.
  int shared_bytes;
  int blocks;
};

TokenPlan plan_token(const TokenProblem& problem, const DeviceCaps& caps);

}  // namespace rabbet::detail
