// How the GPU's threads share out the values of a quantiser.
//
// A thread holds up to kHeldValues of them, in packs of `width` neighbours. A team of threads holds
// a span of one row, and all spans are worked on side by side. Within a team, each group of threads
// holds an unbroken run of packs, which its threads take in turns. A group is the whole team, or
// with block scales the threads that hold 128 columns, so no thread ever needs two scales.
#pragma once

#include <cstdint>

#include "ops/quant/quantize/kernels.h"

namespace rabbet::detail {

inline constexpr int kHeldValues = 32;
inline constexpr int kLargestTeam = kLongestHeldRow / kHeldValues;
inline constexpr int kLargestCluster = 8;

struct QuantizePlan {
  int width;          ///< 8, 4 or 1.
  int rounds;         ///< The most packs that a thread holds.
  int group;          ///< Threads.
  int team;           ///< Threads: a power of two up to a warp, or else a whole block.
  int64_t spans;      ///< In each row.
  int cluster;        ///< Blocks. If more than one, a cluster holds a row.
  bool holds_row;     ///< A team or a cluster does, and can sum it or find its extent alone.
  int block_threads;  ///< With square blocks, a team for each of the 128 rows.
  int64_t blocks;
};

/// For a problem with at least one scale to compute or one value to write.
QuantizePlan plan_quantize(const QuantizeProblem& problem, const DeviceCaps& caps);

}  // namespace rabbet::detail
