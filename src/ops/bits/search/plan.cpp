#include "ops/bits/search/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rabbet::detail {
namespace {

/// What a GPU's lists may take before groups of queries, or workers, are made fewer.
constexpr int64_t kListBudgetBytes = int64_t{256} << 20;

/// The size of the fewest equal parts of `total` that are no larger than `most`.
int64_t even_part(int64_t total, int64_t most) { return ceil_div(total, ceil_div(total, most)); }

/// How many of a matrix instruction's rows one query takes.
int digits_of(const SearchShape& shape) {
  return shape.measure == Measure::kEstimate ? Estimate::kDigits : 1;
}

ScanLayout lay_out_scan(const SearchShape& shape, int group_queries, int blocks) {
  constexpr int kTermBytes = 4 * ScanLayout::kTermPitch * sizeof(int32_t);
  const int term_bytes =
      kTermBytes * (shape.measure == Measure::kEstimate ? ScanLayout::kEstimateTerms : 1);
  const int state_size = shape.sieves() ? 32 : 16;
  constexpr int kBarrierBytes = 256;
  const int query_bytes =
      group_queries * planes_of(shape.measure) * blocks * ScanLayout::kBlockBytes;
  const int state_bytes = larger(group_queries, 2 * ScanLayout::kStepQueries) * state_size;
  const int fixed_bytes = query_bytes + state_bytes + kBarrierBytes;
  ScanLayout layout{};
  layout.stages =
      (ScanLayout::kMaxSharedBytes - fixed_bytes) / (ScanLayout::kStageBytes + term_bytes);
  layout.queries_offset = layout.stages * ScanLayout::kStageBytes;
  layout.terms_offset = layout.queries_offset + query_bytes;
  layout.states_offset = layout.terms_offset + layout.stages * term_bytes;
  layout.barriers_offset = layout.states_offset + state_bytes;
  layout.shared_bytes = layout.barriers_offset + kBarrierBytes;
  return layout;
}

/// Fills in the groups and workers, unless a block cannot hold even one step of queries.
bool divide_for_hopper(const SearchShape& shape, int sm_count, GpuSearchPlan& plan) {
  const int step = ScanLayout::kStepQueries / digits_of(shape);
  const int pair = 2 * step;  // A step for each warpgroup.
  const int blocks = static_cast<int>(ceil_div(shape.bytes, ScanLayout::kBlockBytes));
  const int64_t tiles = ceil_div(shape.codes, ScanLayout::kTileRows);
  const auto suits = [&](int queries) {
    const int stages = lay_out_scan(shape, queries, blocks).stages;
    if (queries <= pair) return stages >= 3;
    // A tile stays whole for a warpgroup's further steps, while the next one loads. Large groups
    // read the codes less often, which pays only when each block has many tiles.
    return stages >= 2 * blocks &&
           int64_t{sm_count} * queries * plan.capacity * int64_t{sizeof(Key)} <= kListBudgetBytes &&
           ceil_div(shape.queries, queries) * tiles >= int64_t{16} * sm_count;
  };
  int most = 4 * pair;
  while (most > step && !suits(most)) most -= most > pair ? pair : step;
  if (!suits(most)) return false;

  // Groups share the SMs equally, and few groups leave few SMs over.
  const int64_t most_groups = larger(sm_count / smaller<int64_t>(tiles, 11), 1);
  plan.batch_queries = even_part(shape.queries, most_groups * most);
  const int64_t group = even_part(plan.batch_queries, most);
  plan.group_queries = static_cast<int>(group <= step ? step : round_up(group, pair));
  plan.workers = static_cast<int>(sm_count / ceil_div(plan.batch_queries, plan.group_queries));
  plan.layout = lay_out_scan(shape, plan.group_queries, blocks);
  const int64_t list_bytes =
      plan.batch_queries * plan.workers * plan.capacity * int64_t{sizeof(Key)};
  if (!shape.sieves() && plan.group_queries == step &&
      shape.bytes <= ScanLayout::kMostBytesInTurns && 2 * list_bytes <= kListBudgetBytes) {
    plan.worker_lists = 2;
  }
  return true;
}

void divide_for_portable(const SearchShape& shape, int sm_count, GpuSearchPlan& plan) {
  // A sieve's warps have more registers, so fewer fit.
  const int64_t warps = int64_t{shape.sieves() ? 12 : 16} * sm_count;
  const int64_t lists = kListBudgetBytes / (plan.capacity * int64_t{sizeof(Key)});
  plan.group_queries = GpuSearchPlan::kWarpQueries / digits_of(shape);
  plan.batch_queries = even_part(shape.queries, smaller(2 * warps, lists / 8));
  plan.workers = static_cast<int>(smaller(warps / ceil_div(plan.batch_queries, plan.group_queries),
                                          lists / plan.batch_queries));
}

/// A round that makes the scanned rows `growth` times as many lists about k (growth - 1) keys for a
/// query. More rounds list fewer keys in all, and each has a cost of its own.
int count_rounds(const SearchShape& shape, const GpuSearchPlan& plan, int sm_count, double ratio) {
  const auto queries = static_cast<double>(plan.batch_queries);
  const double round_us = 10 + queries / sm_count;
  const double key_us = 0.001 + 0.05 * queries / sm_count;
  const double most_growth = larger(0.5 * plan.workers * plan.capacity / shape.k, 4);
  const auto growth = [&](int rounds) { return std::pow(ratio, 1.0 / rounds); };
  const auto cost = [&](int rounds) {
    return rounds * (round_us + key_us * shape.k * (growth(rounds) - 1));
  };
  int rounds = 1;
  while (rounds < GpuSearchPlan::kMostRounds - 1 &&
         (growth(rounds) > most_growth || cost(rounds + 1) < cost(rounds))) {
    ++rounds;
  }
  return rounds;
}

void schedule_rounds(const SearchShape& shape, int tile_rows, int sm_count, GpuSearchPlan& plan) {
  const int64_t tiles = plan.order.count;
  const int64_t least_rows = int64_t{2} * GpuSearchPlan::kChainRows * shape.k;
  if (shape.codes > least_rows && !shape.has_radius) {
    const auto wanted = larger<int64_t>(16384 / tile_rows, plan.workers);
    plan.seed_tiles = larger(smaller(wanted, tiles / 8), ceil_div(least_rows, tile_rows));
    const double ratio = static_cast<double>(tiles) / static_cast<double>(plan.seed_tiles);
    // The seed sees one row of each chain, so on sorted rows its bound lets kChainRows times too
    // many keys through. With a large k that is costly, and the seed's tiles get a round to
    // themselves.
    if (least_rows > 4 * tile_rows && ratio >= 2) plan.round_ends[plan.rounds++] = plan.seed_tiles;
    const int rounds = count_rounds(shape, plan, sm_count, ratio);
    for (int round = 1; round < rounds; ++round) {
      const double share = std::pow(ratio, static_cast<double>(round - rounds) / rounds);
      plan.round_ends[plan.rounds++] = std::llround(share * static_cast<double>(tiles));
    }
  }
  plan.round_ends[plan.rounds++] = tiles;
}

}  // namespace

TileOrder spread_order(int64_t tiles) {
  if (tiles <= 1) return {tiles, 0};
  int64_t step = std::llround(0.6180339887498949 * static_cast<double>(tiles));
  while (std::gcd(step, tiles) != 1) ++step;
  return {tiles, step};
}

CpuSearchPlan plan_cpu_search(const SearchShape& shape, int threads) {
  // A thread is worth waking to compare about a megabyte, and turning a row into a panel's column
  // costs as much as comparing it with four queries.
  const int planes = planes_of(shape.measure);
  const double megabytes = static_cast<double>(shape.codes) *
                           static_cast<double>(shape.queries * planes + 4) *
                           static_cast<double>(shape.bytes + 16) / (1 << 20);
  const int tasks = static_cast<int>(std::clamp<double>(megabytes, 1, threads));
  // Sharing out the queries repeats the panels, and sharing out the rows repeats the finding of a
  // tight bound. The first is the cheaper from about 64 queries a thread.
  int groups = tasks;
  while (groups > 1 && (tasks % groups != 0 || shape.queries * planes / groups < 64)) --groups;

  CpuSearchPlan plan{};
  plan.sieves = shape.sieves();
  plan.workers = static_cast<int>(std::clamp<int64_t>(
      shape.codes / larger(8 * shape.k, CpuSearchPlan::kPanelRows), 1, tasks / groups));
  groups = tasks / plan.workers;
  plan.batch_queries =
      even_part(shape.queries, int64_t{groups} * CpuSearchPlan::kMostGroupQueries / planes);
  plan.group_queries = static_cast<int>(ceil_div(plan.batch_queries, groups));
  // A worker's tiles are few enough to be read as streams, and many enough to be a fair sample.
  constexpr int64_t kTiles = 128;
  plan.tile_rows =
      round_up(ceil_div(shape.codes + 1, kTiles * plan.workers), CpuSearchPlan::kPanelRows);
  plan.worker_rows = ceil_div(shape.codes, plan.tile_rows * plan.workers) * plan.tile_rows;
  plan.capacity =
      static_cast<int>(smaller<int64_t>(shape.k + larger(shape.k, 16), plan.worker_rows + 1));
  plan.query_bytes = round_up(2 * shape.bytes + 1, 64);
  return plan;
}

int64_t code_alignment(int64_t queries, int64_t codes, const DeviceCaps& caps) {
  // The portable scan reads any rows, but slowly for more than two warps of queries. On Hopper a
  // small copy costs less than that scan's longer start.
  const bool in_place =
      queries <= 2 * GpuSearchPlan::kWarpQueries && (!caps.hopper || codes >= 1 << 19);
  return caps.cuda && !in_place ? 16 : 1;
}

GpuSearchPlan plan_gpu_search(const SearchShape& shape, const DeviceCaps& caps) {
  GpuSearchPlan plan{};
  plan.capacity = shape.k + larger(shape.k / 2, 64);
  // TMA takes no empty matrix, and its coordinates have 32 bits.
  plan.hopper = caps.hopper && shape.aligned && shape.bytes > 0 && shape.codes > 0 &&
                shape.codes <= INT32_MAX - ScanLayout::kTileRows &&
                divide_for_hopper(shape, caps.sm_count, plan);
  if (!plan.hopper) divide_for_portable(shape, caps.sm_count, plan);

  const int tile_rows = plan.hopper ? ScanLayout::kTileRows : GpuSearchPlan::kPortableTileRows;
  plan.order = spread_order(ceil_div(shape.codes, tile_rows));
  plan.workers = static_cast<int>(std::clamp<int64_t>(
      smaller<int64_t>(plan.workers, plan.order.count), 1, GpuSearchPlan::kMostWorkers));
  const int64_t worker_rows = ceil_div(plan.order.count, plan.workers) * tile_rows;
  plan.capacity =
      static_cast<int>(smaller<int64_t>(plan.capacity, worker_rows + GpuSearchPlan::kListLanes));
  schedule_rounds(shape, tile_rows, caps.sm_count, plan);
  return plan;
}

}  // namespace rabbet::detail
