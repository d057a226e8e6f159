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

  const int64_t most_each = TokenPlan::kMostRows / (problem.is_gated ? 2 : 1);
  const int64_t waves = ceil_div(problem.outputs, most_each * plan.warps * caps.sm_count);
  // Each block reads the whole token, so a small layer takes no more of them than it can fill.
  plan.blocks =
      static_cast<int>(smaller(ceil_div(problem.outputs, plan.warps), waves * caps.sm_count));
  return plan;
}

}  // namespace rabbet::detail
