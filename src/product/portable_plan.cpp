#include "product/portable_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace rabbet::detail {
namespace {

thread_local int forced_tile = -1;
thread_local int forced_splits = 1;

/// The tiles of out. The true sizes of groups are on the GPU, so this takes them to vary about
/// their mean, which leaves the last tile of each half empty.
double tile_count(const ProductShape& shape, const PortableTile& tile, int64_t used_groups) {
  const auto across = double(ceil_div(shape.n, tile.columns));
  if (shape.groups == 0) return double(ceil_div(shape.m, tile.rows)) * across;
  const auto groups = double(used_groups);
  return std::max(groups, double(shape.m) / tile.rows + groups / 2) * across;
}

/// The rates are fitted to benchmarks/sweep_tiles.py --portable on Hopper. There the time of
/// mma.sync and that of the instructions around it add up, and do not overlap.
double estimated_cycles(const ProductShape& shape, const PortablePlan& plan, int sm_count) {
  constexpr double kIntegerTermsPerCycle = 4750;
  constexpr double kFloatTermsPerCycle = 2050;
  constexpr double kLoadBytesPerCycle = 75;  // Into one SM.
  constexpr double kWidenedBytesPerCycle = 70;
  constexpr double kResultsPerCycle = 5.7;
  constexpr double kBlockCycles = 900;
  constexpr double kAloneWeight = 1.18;  // A block alone on its SM has none to fill its stalls.
  constexpr double kMemoryBytesPerCycle = 1700;
  constexpr double kSlackWeight = 0.3;  // The looser of two limits still costs something.
  constexpr double kJoinCycles = 3300;
  constexpr double kJoinCyclesPerSplit = 150;
  constexpr double kJoinedSumsPerCycle = 700;

  const PortableTile& tile = kPortableTiles[plan.tile];
  const int64_t groups = std::clamp<int64_t>(shape.groups, 1, larger<int64_t>(shape.m, 1));
  const double area = tile.rows * tile.columns;
  const double multiply =
      shape.traits.sums_floats
          ? area / kFloatTermsPerCycle + (tile.rows + tile.columns) / kWidenedBytesPerCycle
          : area / kIntegerTermsPerCycle;
  const double load =
      double(smaller(ceil_div(shape.m, groups), tile.rows) + tile.columns) / kLoadBytesPerCycle;
  const double block = plan.k_bytes * (multiply + load) + area / kResultsPerCycle + kBlockCycles;
  const double blocks_per_sm = std::ceil(tile_count(shape, tile, groups) * plan.splits / sm_count);
  const double on_chip = block * std::max(blocks_per_sm, kAloneWeight);
  const double memory =
      double(groups) * double(shape.n) * double(shape.k_bytes) / kMemoryBytesPerCycle;
  const double each_split =
      kJoinCyclesPerSplit + double(shape.m) * double(shape.n) / kJoinedSumsPerCycle;
  const double join = plan.splits > 1 ? kJoinCycles + plan.splits * each_split : 0;
  return std::max(on_chip, memory) + kSlackWeight * std::min(on_chip, memory) + join;
}

PortablePlan lay_out_portable(const ProductShape& shape, int tile, int splits) {
  // A split is whole steps. The kernel that joins splits knows no groups.
  const int64_t step = kPortableTiles[tile].step_bytes;
  const auto steps = larger<int64_t>(ceil_div(shape.k_bytes, step), 1);
  const int64_t each = ceil_div(steps, shape.groups > 0 ? 1 : splits);
  return {tile, static_cast<int>(ceil_div(steps, each)), static_cast<int>(each * step)};
}

bool suits(const ProductShape& shape, int tile) {
  const PortableUse use = shape.traits.sums_floats ? kFloatSums : kIntegerSums;
  return (kPortableTiles[tile].uses & (shape.row_major_b ? kRowMajorB : use)) != 0;
}

}  // namespace

PortablePlan plan_portable(const ProductShape& shape, int sm_count) {
  const int64_t most_splits =
      kMostPartialSumBytes / 4 / larger<int64_t>(shape.m, 1) / larger<int64_t>(shape.n, 1);
  PortablePlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int tile = 0; tile < kPortableTileCount; ++tile) {
    if (!suits(shape, tile)) continue;
    for (const int splits : {1, 2, 3, 4, 6, 8, 16, 32, 64}) {
      if (splits > larger<int64_t>(most_splits, 1)) break;
      const PortablePlan plan = lay_out_portable(shape, tile, splits);
      const double cycles = estimated_cycles(shape, plan, sm_count);
      if (cycles < least) {
        least = cycles;
        best = plan;
      }
    }
  }
  return best;
}

bool reads_row_major_b(int64_t m, const Rows& b, const DeviceCaps& caps) {
  return caps.cuda && m <= 64 && b.count > 1 && b.length % 16 == 0 && b.rows_aligned(16);
}

std::optional<PortablePlan> forced_portable_plan(const ProductShape& shape) {
  if (forced_tile < 0 || !suits(shape, forced_tile)) return std::nullopt;
  return lay_out_portable(shape, forced_tile, forced_splits);
}

void force_portable_tile(int tile, int splits) {
  forced_tile = tile < kPortableTileCount ? tile : -1;
  forced_splits = larger(splits, 1);
}

}  // namespace rabbet::detail
