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
  // A sieve takes longer than the plain filter, so it gains from turns on longer rows too.
  const int most_bytes = shape.sieves() ? ScanLayout::kBlockBytes : ScanLayout::kMostBytesInTurns;
  if (plan.group_queries == step && shape.bytes <= most_bytes &&
      2 * list_bytes <= kListBudgetBytes) {
    plan.worker_lists = 2;
  }
  return true;
}

/// How many workers of each kind of portable scan an SM holds, and the queries that each has.
struct PortableWorkers {
  int per_sm;
  int queries;
};

PortableWorkers workers_of(GpuScan scan, const SearchShape& shape) {
  const int digits = digits_of(shape);
  switch (scan) {
    case GpuScan::kShortRows: return {16, GpuSearchPlan::kMostShortQueries};
    case GpuScan::kHeld: return {12, GpuSearchPlan::kBlockQueries / digits};
    case GpuScan::kStaged: return {3, GpuSearchPlan::kBlockQueries / planes_of(shape.measure)};
    default:
      // A sieve's warps have more registers, so fewer fit.
      return {shape.sieves() ? 12 : 16, GpuSearchPlan::kWarpQueries};
  }
}

int64_t most_lists(const GpuSearchPlan& plan) {
  return kListBudgetBytes / (plan.capacity * int64_t{sizeof(Key)});
}

/// Whether counting bits without the tensor cores is the faster.
bool has_short_rows(const SearchShape& shape) {
  // A query's share of the time for a row, as bytes, is the row's length and eight more.
  constexpr int kMostWork = 160;
  static_assert(kMostWork / (4 + 8) <= GpuSearchPlan::kMostShortQueries);
  return !shape.sieves() && shape.alignment >= 4 && shape.bytes > 0 && shape.bytes % 4 == 0 &&
         shape.bytes <= GpuSearchPlan::kMostShortBytes &&
         shape.queries <= kMostWork / (shape.bytes + 8);
}

GpuScan choose_portable(const SearchShape& shape, int sm_count, const GpuSearchPlan& plan) {
  if (shape.alignment < 16 || shape.bytes == 0) return GpuScan::kDirect;
  // A small search is over sooner if it is spread over many workers with few queries each.
  const double work = static_cast<double>(round_up(shape.queries, GpuSearchPlan::kWarpQueries)) *
                      static_cast<double>(shape.codes) *
                      static_cast<double>(larger(shape.bytes, 128));
  if (!shape.sieves() && work < 0x1p32) return GpuScan::kDirect;
  // The more queries a worker has, the more lists it takes to keep every SM busy. The plain search
  // has the direct scan to fall back on, and so also keeps them under half a byte for each
  // distance.
  const auto has_lists = [&](GpuScan scan) {
    const auto [per_sm, queries] = workers_of(scan, shape);
    const int64_t lists = int64_t{per_sm} * sm_count * smaller<int64_t>(queries, shape.queries);
    const int64_t bytes_each = lists * plan.capacity * int64_t{sizeof(Key)} / shape.queries;
    return lists <= 2 * most_lists(plan) && (shape.sieves() || bytes_each <= shape.codes / 2);
  };
  if (shape.bytes <= GpuSearchPlan::kMostHeldBytes && has_lists(GpuScan::kHeld)) {
    return GpuScan::kHeld;
  }
  const bool stages = shape.measure == Measure::kEstimate || has_lists(GpuScan::kStaged);
  return stages ? GpuScan::kStaged : GpuScan::kDirect;
}

void divide_for_portable(const SearchShape& shape, int sm_count, GpuSearchPlan& plan) {
  plan.tile_rows = plan.scan == GpuScan::kShortRows ? GpuSearchPlan::kShortTileRows
                                                    : GpuSearchPlan::kPortableTileRows;
  const auto [per_sm, queries] = workers_of(plan.scan, shape);
  const int64_t all_workers = int64_t{per_sm} * sm_count;
  // Groups share the workers equally, and few groups leave few workers over.
  const int64_t least_workers = std::clamp<int64_t>(ceil_div(shape.codes, plan.tile_rows), 1, 8);
  const int64_t most_groups =
      larger(all_workers / (plan.scan == GpuScan::kHeld ? 8 : least_workers), 1);
  plan.group_queries = queries;
  plan.batch_queries =
      even_part(shape.queries, smaller(most_groups * queries, most_lists(plan) / 8));
  plan.workers = static_cast<int>(smaller(all_workers / ceil_div(plan.batch_queries, queries),
                                          most_lists(plan) / plan.batch_queries));
  // One block too many would run after all the others.
  if (plan.scan == GpuScan::kHeld && plan.workers > GpuSearchPlan::kHeldWorkers) {
    plan.workers -= plan.workers % GpuSearchPlan::kHeldWorkers;
  }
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

bool FewCodes::suits(const SearchShape& shape) {
  // A warp goes through the tiles alone, at about a microsecond for every 128 bytes of their rows.
  // That pays only with queries enough to keep the GPU busy meanwhile.
  const int64_t steps = ceil_div(shape.codes, GpuSearchPlan::kPortableTileRows) *
                        larger(ceil_div(shape.bytes, 128), 1);
  return !shape.sieves() && shape.k <= kMostNeighbors && shape.bytes <= kMostBytes &&
         steps <= (1 << kIdBits) / GpuSearchPlan::kPortableTileRows &&
         shape.queries >= 128 * larger(steps, 4);
}

int64_t code_alignment(Measure measure, int64_t queries, int64_t codes, const DeviceCaps& caps) {
  // The direct scan reads any rows but an index's, though slowly for more than two warps of
  // queries. On Hopper a small copy costs less than that scan's longer start.
  const bool in_place = measure != Measure::kEstimate &&
                        queries <= 2 * GpuSearchPlan::kWarpQueries &&
                        (!caps.hopper || codes >= 1 << 19);
  return caps.cuda && !in_place ? 16 : 1;
}

GpuSearchPlan plan_gpu_search(const SearchShape& shape, const DeviceCaps& caps) {
  GpuSearchPlan plan{};
  plan.capacity = shape.k + larger(shape.k / 2, 64);
  // TMA takes no empty matrix, and its coordinates have 32 bits.
  if (!has_short_rows(shape) && caps.hopper && shape.alignment == 16 && shape.bytes > 0 &&
      shape.codes > 0 && shape.codes <= INT32_MAX - ScanLayout::kTileRows &&
      divide_for_hopper(shape, caps.sm_count, plan)) {
    plan.scan = GpuScan::kHopper;
    plan.tile_rows = ScanLayout::kTileRows;
  } else {
    plan.scan =
        has_short_rows(shape) ? GpuScan::kShortRows : choose_portable(shape, caps.sm_count, plan);
    divide_for_portable(shape, caps.sm_count, plan);
  }

  const int tile_rows = plan.tile_rows;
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
