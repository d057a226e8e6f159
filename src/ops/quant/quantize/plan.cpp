#include "ops/quant/quantize/plan.h"

#include <algorithm>
#include <array>
#include <bit>

namespace rabbet::detail {
namespace {

using quant::Block;

constexpr int kWarp = 32;
constexpr int kLeastBlock = 128;
constexpr int kHalfSm = kLargestTeam / 2;

int power_of_two_from(int64_t least) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(least)));
}

/// The most neighbours that every array can move in one access.
int widest_pack(const QuantizeProblem& problem) {
  const auto suits = [&](int width) {
    const auto is_aligned = [&](const Rows& rows) {
      return rows.data == nullptr || (rows.dtype != DType::kFloat64 &&
                                      rows.rows_aligned(smaller(width * size_of(rows.dtype), 16)));
    };
    return problem.x.length % width == 0 && width * size_of(problem.x.dtype) <= 16 &&
           std::ranges::all_of(
               std::array{problem.x, problem.q, problem.factor, problem.residual, problem.total},
               is_aligned);
  };
  return suits(8) ? 8 : suits(4) ? 4 : 1;
}

/// With little work, latency counts and not throughput, so it is spread over more threads. Half of
/// each SM is left for the next kernel to move into.
int values_for_each_thread(const QuantizeProblem& problem, bool needs_row, const DeviceCaps& caps) {
  if (problem.block == Block::k128x128) return kHeldValues;
  // Each further warp delays the agreement on a row, which only more arithmetic makes up for.
  const bool is_light = problem.formula != Formula::kGated && problem.x.length <= 8192;
  const int least = !needs_row ? 8 : is_light ? kHeldValues : 16;
  const int64_t even_share =
      ceil_div(problem.x.count * problem.x.length, int64_t{caps.sm_count} * kHalfSm);
  return power_of_two_from(std::clamp<int64_t>(even_share, least, kHeldValues));
}

/// The blocks among which a row of this many threads is divided: enough for two to share an SM, and
/// more while SMs are idle.
int cluster_for(int64_t threads, int64_t rows, const DeviceCaps& caps) {
  if (!caps.hopper || threads <= kHalfSm) return 1;
  int cluster = 2;
  while (cluster < kLargestCluster &&
         (threads > int64_t{cluster} * kHalfSm || rows * cluster * 2 <= caps.sm_count)) {
    cluster *= 2;
  }
  return cluster;
}

int team_of_at_least(int64_t threads) {
  return threads <= kWarp ? power_of_two_from(threads) : static_cast<int>(round_up(threads, kWarp));
}

}  // namespace

QuantizePlan plan_quantize(const QuantizeProblem& problem, const DeviceCaps& caps) {
  const int64_t length = larger(problem.x.length, 1);
  const bool by_row = problem.block == Block::kRow;
  QuantizePlan plan{};
  plan.width = widest_pack(problem);
  const bool needs_row =
      problem.formula == Formula::kRmsNorm || (by_row && problem.scales != nullptr);
  int values = values_for_each_thread(problem, needs_row, caps);
  plan.cluster = needs_row ? cluster_for(ceil_div(length, values), problem.x.count, caps) : 1;
  plan.holds_row = needs_row && length <= int64_t{kLongestHeldRow} * plan.cluster;
  if (!plan.holds_row) plan.cluster = 1;
  while (plan.holds_row && length > int64_t{values} * kLargestTeam * plan.cluster) values *= 2;

  if (by_row) {
    // A short row still gets the threads to write a whole sector of 32 bytes at a time.
    const int64_t least = smaller(ceil_div(length, 8), 32 / plan.width);
    const int64_t wanted = larger(ceil_div(length, int64_t{values} * plan.cluster), least);
    plan.team = plan.group = team_of_at_least(plan.holds_row ? wanted : smaller(wanted, 256));
  } else {
    plan.group = kBlockSide / values;
    const int64_t groups =
        plan.holds_row ? ceil_div(length, int64_t{kBlockSide} * plan.cluster) : 1;
    plan.team = team_of_at_least(groups * plan.group);
  }
  plan.rounds = values / plan.width;
  plan.spans = plan.holds_row ? plan.cluster : ceil_div(length, int64_t{plan.team} * values);

  if (problem.block == Block::k128x128) {
    plan.block_threads = kBlockSide * plan.team;
    plan.blocks = problem.bands() * plan.spans;
  } else {
    plan.block_threads = plan.team > kWarp ? plan.team : kLeastBlock;
    plan.blocks = ceil_div(problem.x.count * plan.spans, plan.block_threads / plan.team);
  }
  return plan;
}

}  // namespace rabbet::detail
