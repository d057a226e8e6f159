#include "product/plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <optional>

#include "product/groups.h"
#include "product/portable_plan.h"

namespace rabbet::detail {
namespace {

constexpr int64_t kL2Bytes = 50 << 20;

thread_local std::optional<HopperTiles> forced_tiles;

/// TMA's coordinates and the kernel's tile counts are 32-bit, and it cannot describe an empty row.
bool fits_hopper(const ProductShape& shape) {
  constexpr int64_t kLimit = INT32_MAX / 2;
  return shape.m > 0 && shape.n > 0 && shape.k_bytes > 0 && shape.m < kLimit &&
         shape.n * larger(shape.out_bytes, 1) < kLimit &&
         shape.groups * shape.b_rows_apart < kLimit &&
         (ceil_div(shape.m, 64) + shape.groups) * ceil_div(shape.n, 16) < kLimit;
}

/// With one row of tiles, every SM loads the same rows of a at the same time. From about half a
/// warpgroup's rows that slows each step, and the rows crowd b out of the stages.
bool has_many_common_rows(const ProductShape& shape) {
  return shape.m > 32 && shape.m <= HopperPlan::kWarpgroupRows;
}

/// Cycles from launch to the last store, by whichever resource limits a step of K. The rates are
/// fitted to benchmarks/sweep_tiles.py on an H100.
double estimated_cycles(const ProductShape& shape, const HopperPlan& plan, int sm_count) {
  constexpr double kSharedBytesPerCycle = 128;
  constexpr double kLoadBytesPerCycle = 56;          // Into one SM.
  constexpr double kL2BytesPerCycle = 7000;          // Out of L2, for all of them.
  constexpr double kUnsharedL2BytesPerCycle = 4500;  // When splits ask for different lines.
  constexpr double kMemoryBytesPerCycle = 1700;
  constexpr double kStoreBytesPerCycle = 32;
  constexpr double kStepCycles = 200;
  constexpr double kCommonRowCycles = 3;  // For each row; see has_many_common_rows.
  constexpr double kTileCycles = 600;
  constexpr double kJoinCycles = 1000;
  // What sharing a's tile adds to each step of the first wave, with several rows of tiles.
  constexpr double kSharedACycles = 150;
  constexpr double kIdleSmWeight = 0.2;  // Memory is slower when few SMs ask for it.
  // Limits that are not the tightest still cost something, in contention and in power.
  constexpr double kSlackWeight = 0.2;

  const double rows = plan.tile_rows();
  const double columns = plan.tile_columns;
  // The widest tile goes through the hook in two halves.
  const int hook = shape.traits.hook_cycles * (plan.tile_columns == TileWidths::kMost ? 2 : 1);
  const double multiply = rows * columns / 32 + hook;
  const double latency =
      kStepCycles + (has_many_common_rows(shape) ? kCommonRowCycles * plan.loaded_rows : 0);
  const double shared =
      plan.warpgroups * (HopperPlan::kWarpgroupRows + columns) * kBlockBytes / kSharedBytesPerCycle;
  const double load = plan.stage_bytes() / kLoadBytesPerCycle;
  const double l2 =
      (double(plan.loaded_rows) / plan.cluster_columns + columns / plan.cluster_rows) *
      kBlockBytes * plan.blocks / (plan.splits > 1 ? kUnsharedL2BytesPerCycle : kL2BytesPerCycle);
  const double step = std::max({multiply, shared, load, l2, latency}) + kSlackWeight * l2;
  const double join = plan.splits > 1 ? kJoinCycles + plan.inbox_bytes(0) / kStoreBytesPerCycle : 0;
  const double store =
      kTileCycles + join +
      plan.loaded_rows * columns * double(shape.out_bytes) / plan.splits / kStoreBytesPerCycle;

  const auto steps = double(plan.k_bytes) / kBlockBytes;
  const auto waves = static_cast<double>(
      ceil_div(int64_t{plan.units.down} * plan.units.across * plan.cluster_blocks(), plan.blocks));
  const double first_wave = plan.cluster_columns > 1 && shape.m > 128 ? steps * kSharedACycles : 0;
  const double on_chip = waves * (steps * step + store) - store + first_wave;
  const double memory = double(shape.n + shape.m) * double(shape.k_bytes) / kMemoryBytesPerCycle *
                        (1 + kIdleSmWeight * (sm_count - plan.blocks) / sm_count);
  return std::max(on_chip, memory) + kSlackWeight * std::min(on_chip, memory) + store;
}

/// With few rows a launch is short, and leaving half of each SM free lets the next one move in and
/// set itself up meanwhile.
int shared_budget(const ProductShape& shape, int columns) {
  return shape.m <= HopperPlan::kWarpgroupRows && columns <= 128 ? 112 * 1024
                                                                 : HopperPlan::kMaxSharedBytes;
}

/// Splitting K pays only if all blocks run in one wave. A cluster lies within one group of SMs, so
/// clusters of four leave some SMs of each group unused.
bool splits_fit(const HopperPlan& plan, int sm_count) {
  return plan.tile_columns <= HopperPlan::kWidestSplitTile && plan.stages >= 2 &&
         plan.blocks <= (plan.splits == 2 ? sm_count : sm_count * 7 / 8);
}

HopperPlan cheapest_hopper(const ProductShape& shape, int sm_count) {
  constexpr int kClusters[][3] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {1, 1, 2}, {1, 1, 4}};
  HopperPlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int warpgroups = 1; warpgroups <= (shape.m > 64 ? 2 : 1); ++warpgroups) {
    for (int columns = TileWidths::kStep; columns <= TileWidths::kMost;
         columns += TileWidths::kStep) {
      if (!shape.traits.widths.contains(columns)) continue;
      for (const auto [down, across, splits] : kClusters) {
        if (down > ceil_div(shape.m, int64_t{warpgroups} * 64)) continue;
        if (across > ceil_div(shape.n, columns)) continue;
        HopperTiles tiles{warpgroups, columns, down, across, shared_budget(shape, columns), splits};
        HopperPlan plan = lay_out_hopper(shape, tiles, sm_count);
        // If a takes much of each stage, half an SM may keep too little of b in flight.
        if (has_many_common_rows(shape) && plan.stages < 6) {
          tiles.shared_budget = HopperPlan::kMaxSharedBytes;
          plan = lay_out_hopper(shape, tiles, sm_count);
        }
        if (splits > 1 && !splits_fit(plan, sm_count)) continue;
        const double cycles = estimated_cycles(shape, plan, sm_count);
        if (cycles < least) {
          least = cycles;
          best = plan;
        }
      }
      if (columns >= shape.n) break;
    }
  }
  return best;
}

ProductPlan cheapest_plan(const ProductShape& shape, bool hopper, int sm_count) {
  if (hopper) {
    const HopperPlan plan = cheapest_hopper(shape, sm_count);
    // A cluster splits K at most four ways, which leaves most SMs idle during a long sum for a
    // small result. The portable kernel splits it as often as pays.
    const bool is_starved = 4 * plan.blocks <= sm_count && plan.k_bytes > 4096;
    if (!is_starved || shape.classes > 1) return {ProductPath::kHopper, plan};
  }
  return {ProductPath::kPortable, {}, plan_portable(shape, sm_count)};
}

/// The rows of a group that has any, if the rows are spread evenly. The true sizes are on the GPU.
int64_t typical_group_rows(const ProductShape& shape) {
  return ceil_div(shape.m, smaller<int64_t>(shape.groups, shape.m));
}

HopperPlan grouped_hopper(const ProductShape& shape, int sm_count) {
  const int64_t rows = typical_group_rows(shape);
  // Groups vary in size, so many pass 64 rows before the typical one does.
  const int warpgroups = rows > 48 ? 2 : 1;
  const int64_t tiles_down = ceil_div(shape.m, smaller(rows, int64_t{warpgroups} * 64));
  // With one warpgroup memory is the limit, and 128 columns do best if they keep most SMs busy.
  // With two, the widest tile does best if it leaves each SM several tiles.
  const int widest = warpgroups == 1 ? 128 : TileWidths::kMost;
  const int64_t least_tiles = warpgroups == 1 ? sm_count * 3 / 4 : 3 * sm_count;
  int columns = 0;
  for (int width = TileWidths::kStep; width <= widest; width += TileWidths::kStep) {
    const bool enough = tiles_down * ceil_div(shape.n, width) >= least_tiles;
    if (shape.traits.group_widths.contains(width) && (columns == 0 || enough)) columns = width;
  }
  return lay_out_hopper(shape, {warpgroups, columns, 1, 1}, sm_count);
}

}  // namespace

HopperPlan lay_out_hopper(const ProductShape& shape, const HopperTiles& tiles, int sm_count) {
  HopperPlan plan{};

  plan.warpgroups = tiles.warpgroups;
  plan.tile_columns = tiles.tile_columns;
  plan.cluster_rows = tiles.cluster_rows;
  plan.cluster_columns = tiles.cluster_columns;
  plan.splits = tiles.splits;
  // Each block's part of a tile is whole groups of 8 rows, the period of the swizzle.
  plan.loaded_rows = static_cast<int>(
      smaller(round_up(shape.m, int64_t{8} * plan.cluster_columns), plan.tile_rows()));
  plan.units.down =
      static_cast<int>(ceil_div(shape.m, int64_t{plan.tile_rows()} * plan.cluster_rows));
  // With K split, a row's sums are added in an order that depends on its place in the tile, so two
  // tiles that overlap could store different bits.
  const bool moves_up = shape.m >= plan.tile_rows() && plan.splits == 1 && shape.groups == 0;
  plan.last_tile_row = moves_up ? static_cast<int>(shape.m) - plan.tile_rows() : INT32_MAX;
  plan.box_rows = plan.loaded_rows / plan.cluster_columns;
  if (shape.groups > 0) {
    plan.box_rows = static_cast<int>(
        std::bit_ceil<uint64_t>(std::clamp<int64_t>(typical_group_rows(shape), 8, 64)));
    plan.loaded_rows =
        static_cast<int>(smaller(round_up(shape.m, plan.box_rows), plan.tile_rows()));
    plan.units.down =
        static_cast<int>(GroupTiles::most_tile_rows(shape.m, shape.groups, plan.tile_rows()));
  }
  plan.classes = shape.classes;
  plan.k_bytes = static_cast<int>(round_up(ceil_div(shape.k_bytes, plan.splits), kBlockBytes));
  // When all of b stays in L2, low bands cost nothing, and the stores in flight are whole rows of
  // out.
  plan.units.band = (shape.n * shape.k_bytes <= kL2Bytes / 4 ? 2 : 16) / plan.cluster_rows;
  plan.out_exceeds_l2 = shape.m * shape.n * shape.out_bytes > kL2Bytes;
  const int64_t unit_columns = int64_t{plan.tile_columns} * plan.cluster_columns * shape.classes;
  plan.units.across = static_cast<int>(ceil_div(shape.n, unit_columns)) * shape.classes;
  const int units = plan.units.down * plan.units.across;
  plan.clusters = plan.splits > 1 ? units : smaller(units, sm_count / plan.cluster_blocks());
  plan.blocks =
      static_cast<int>(smaller(int64_t{plan.clusters} * plan.cluster_blocks(), INT32_MAX));

  // Memory idles at the start of a launch. That is a share of the time worth saving only in a short
  // product, which reads b once.
  constexpr int kPrefetchedBytes = 48 * 1024;
  if (plan.units.down == 1 && plan.classes == 1 && plan.splits == 1 && shape.groups == 0) {
    const int row_bytes = kPrefetchedBytes / (plan.tile_columns / plan.cluster_rows) / 128 * 128;
    plan.prefetched_bytes = static_cast<int>(smaller(shape.k_bytes / 16 * 16, row_bytes));
  }

  const int terms = 4 * plan.tile_rows() + shape.column_term_bytes * plan.tile_columns;
  const int corrections = shape.corrects ? 4 * (plan.tile_rows() + plan.tile_columns) : 0;
  const auto staging = [&](int buffers) {
    return buffers * 4 * plan.warpgroups * HopperPlan::kStagingBytes;
  };
  constexpr int kBarrierPair = 16;
  constexpr int kSingleBarriers = 24;
  constexpr int kOriginBytes = round_up(sizeof(HopperPlan::Origin), 8);
  if (shape.traits.has_block_terms) {
    const int lines = HopperPlan::kMostSpans + static_cast<int>(round_up(plan.loaded_rows, 16));
    plan.batch_bytes = 4 * lines * (HopperPlan::batch_steps(plan.tile_columns) + 4);
  }
  const int batches = HopperPlan::kBatches * plan.batch_bytes;
  const int batch_barriers = batches > 0 ? HopperPlan::kBatches * kBarrierPair : 0;
  const int groups =
      shape.groups > 0 ? 4 * (HopperPlan::kMaxStages + GroupTiles::table_size(shape.groups)) : 0;
  const auto stages_beside = [&](int buffers) {
    return (tiles.shared_budget - staging(buffers) - plan.inbox_bytes(0) - terms - corrections -
            batches - batch_barriers - groups - kOriginBytes - kSingleBarriers) /
           (plan.stage_bytes() + kBarrierPair);
  };
  // A second buffer lets a warp fill one while the other is stored, but a fourth stage matters
  // more.
  plan.staging_buffers = stages_beside(2) >= 4 ? 2 : 1;
  const int64_t steps = plan.k_bytes / kBlockBytes * ceil_div(units, plan.clusters);
  plan.stages = static_cast<int>(smaller(
      larger(steps, 2), smaller(stages_beside(plan.staging_buffers), HopperPlan::kMaxStages)));

  plan.staging_offset = plan.stages * plan.stage_bytes();
  plan.inbox_offset = plan.staging_offset + staging(plan.staging_buffers);
  plan.terms_offset = plan.inbox_offset + plan.inbox_bytes(0);
  plan.corrections_offset = plan.terms_offset + terms;
  plan.batches_offset = plan.corrections_offset + corrections;
  plan.groups_offset = plan.batches_offset + batches;
  plan.origin_offset = plan.groups_offset + groups;
  plan.batch_barriers_offset = plan.origin_offset + kOriginBytes;
  plan.barriers_offset = plan.batch_barriers_offset + batch_barriers;
  plan.shared_bytes = plan.barriers_offset + kSingleBarriers + plan.stages * kBarrierPair;
  return plan;
}

int row_classes(int64_t m, const Rows& b, const DeviceCaps& caps) {
  const auto classes = static_cast<int>(16 / std::gcd(b.pitch_bytes, 16));
  const bool addressable = is_aligned(b.data, 16) && classes * b.pitch_bytes < INT32_MAX / 2;
  const bool pays = 2 * classes * larger<int64_t>(m, 1) <= b.count;
  return caps.hopper && addressable && pays && fits_hopper({m, b.count, b.length, 8}) ? classes : 1;
}

ProductPlan plan_product(const ProductShape& shape, const DeviceCaps& caps) {
  if (!caps.cuda) return {ProductPath::kCpu, {}};
  const bool hopper = caps.hopper && !shape.row_major_b && fits_hopper(shape);
  if (!hopper) {
    if (const auto forced = forced_portable_plan(shape))
      return {ProductPath::kPortable, {}, *forced};
  } else if (forced_tiles) {
    return {ProductPath::kHopper, lay_out_hopper(shape, *forced_tiles, caps.sm_count)};
  } else if (shape.groups > 0) {
    return {ProductPath::kHopper, grouped_hopper(shape, caps.sm_count)};
  }

  // The search takes a microsecond or two, and every call plans twice: to size, then to run.
  struct Remembered {
    ProductShape shape;
    int sm_count;
    bool hopper;
    ProductPlan plan;
  };
  thread_local Remembered recent[16] = {};
  Remembered& slot =
      recent[(shape.m + shape.n + 3 * shape.k_bytes) * uint64_t{0x9e3779b97f4a7c15} >> 60];
  if (slot.shape != shape || slot.sm_count != caps.sm_count || slot.hopper != hopper) {
    slot = {shape, caps.sm_count, hopper, cheapest_plan(shape, hopper, caps.sm_count)};
  }
  return slot.plan;
}

void force_hopper_tiles(const HopperTiles* tiles) {
  forced_tiles = tiles == nullptr ? std::nullopt : std::optional(*tiles);
}

}  // namespace rabbet::detail
