#include "ops/quant/token/plan.h"

#include "product/plan.h"
#include "product/portable_plan.h"

namespace rabbet::detail {

TokenPlan plan_token(const TokenProblem& problem, const DeviceCaps& caps) {
  constexpr int kWarpBytes = TokenPlan::kStages * TokenPlan::kStageBytes;
  const int room =
      (caps.hopper ? HopperPlan::kMaxSharedBytes : kPortableSharedBytes) - TokenPlan::kStaticBytes;
  TokenPlan plan{};
  plan.padded_length = static_cast<int>(round_up(problem.length, TokenPlan::kStepBytes));
  plan.token_bytes = (problem.gain == nullptr ? 2 : 4) * plan.padded_length;
  // Memory keeps working through the gap between two launches, and while the token is quantised,
  // only if each SM has asked for microseconds' worth of weights. So a block takes all that it can.
  plan.warps = smaller((room - plan.token_bytes) / kWarpBytes, TokenPlan::kMostWarps);
  plan.shared_bytes = plan.token_bytes + plan.warps * kWarpBytes;

  // Every warp has the same number of outputs, so that all end together.
  const int64_t most_each = TokenPlan::kMostRows / (problem.is_gated ? 2 : 1);
  const int64_t in_wave = int64_t{plan.warps} * caps.sm_count;
  const int64_t waves = larger(ceil_div(problem.outputs, most_each * in_wave), 1);
  const int64_t each = larger(ceil_div(problem.outputs, waves * in_wave), 1);
  plan.blocks = static_cast<int>(ceil_div(problem.outputs, each * plan.warps));
  return plan;
}

}  // namespace rabbet::detail
