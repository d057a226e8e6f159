#include "ops/quant/token/token.h"

#include "harness.h"
#include "ops/quant/token/plan.h"
#include "product/plan.h"
#include "product/portable_plan.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Token);

template <class T>
std::vector<T> converted(const std::vector<float>& values) {
  return {values.begin(), values.end()};
}

TEST_P(Token, SumsWholeNumbersExactly) {
  if (!device.is_cuda()) GTEST_SKIP() << "it runs on a GPU alone";
  constexpr int64_t kRows = 131;
  // Five steps, so that a warp's ring comes round.
  constexpr int64_t kLength = 8208;
  constexpr int64_t kBlocks = detail::ceil_div(kLength, 128);
  const auto weight = random_integers<float>(kRows * kLength, -2, 2);
  for (const bool has_blocks : {false, true}) {
    // The largest value of each block makes its scale 1.
    std::vector<float> x = random_integers<float>(kLength, -8, 8);
    for (int64_t k = 0; k < kLength; k += 128) x[k] = has_blocks ? 448 : 127;
    const detail::TokenLayer layer =
        has_blocks ? detail::TokenLayer{put(converted<Float8E4M3FN>(weight), {kRows, kLength}),
                                        put(std::vector<float>(2 * kBlocks, 1), {2, kBlocks})}
                   : detail::TokenLayer{put(converted<int8_t>(weight), {kRows, kLength}),
                                        put(std::vector<float>(kRows, 1), {kRows, 1})};
    const TensorView out = poisoned<Float16>({kRows});
    run(detail::project_token_workspace, detail::project_token,
        {put(converted<Float16>(x)), {layer}, out, has_blocks});

    const auto actual = get<Float16>(out);
    for (int64_t n = 0; n < kRows; ++n) {
      float sum = 0;
      for (int64_t k = 0; k < kLength; ++k) sum += x[k] * weight[n * kLength + k];
      ASSERT_EQ(actual[n].bits, Float16(sum).bits) << n;
    }
  }
}

TEST(TokenPlan, FitsEveryGpuAndGivesEachRowALane) {
  using detail::TokenPlan;
  for (const bool hopper : {false, true}) {
    const int most = hopper ? detail::HopperPlan::kMaxSharedBytes : detail::kPortableSharedBytes;
    for (int length = 16; length <= detail::kLongestToken; length += 16) {
      const bool is_gated = length <= detail::kLongestToken / 2 && length % 32 == 0;
      const detail::TokenProblem problem{.dtype = DType::kFloat16,
                                         .is_gated = is_gated,
                                         .length = length,
                                         .outputs = 9 * length,
                                         .gain = is_gated ? "" : nullptr};
      const TokenPlan plan = plan_token(problem, {.cuda = true, .hopper = hopper, .sm_count = 28});
      ASSERT_LE(plan.shared_bytes + TokenPlan::kStaticBytes, most) << length;
      // The kernel's sums over a block count on a barrier, which one warp would go without.
      ASSERT_GE(plan.warps, 2) << length;
      ASSERT_GE(plan.blocks * plan.warps * (TokenPlan::kMostRows / (is_gated ? 2 : 1)),
                problem.outputs);
    }
  }
}

}  // namespace
}  // namespace rabbet::test
