#include <algorithm>
#include <bit>
#include <cmath>

#include "harness.h"
#include "ops/quant/quantize/plan.h"
#include "rabbet/quant.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Quantizers);

// Rows for a few threads, a block, a cluster, and more than one launch.
constexpr int64_t kLengths[] = {3, 260, 4104, 32771};

std::vector<float> random_values(int64_t count, unsigned seed) {
  return random_integers<float>(count, -8, 8, seed);
}

/// Checks one row of int8 results against its exact values.
void expect_quantized(const std::vector<double>& y, const std::vector<int8_t>& q, float scale) {
  const double largest = std::max(std::ranges::max(y), -std::ranges::min(y));
  EXPECT_NEAR(scale, largest / 127, 1e-5 * scale);
  for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(q[i], y[i] / scale, 0.501) << i;
}

TEST_P(Quantizers, EachBlockGetsItsOwnScale) {
  constexpr int64_t kRows = 130;
  for (const int64_t k : {131, 132}) {
    std::vector<float> x(kRows * k, 448);
    x.back() = -896;
    for (const auto block : {quant::Block::k1x128, quant::Block::k128x128}) {
      TensorView q = poisoned<int8_t>({kRows, k});
      q.dtype = DType::kFloat8E4M3FN;
      const TensorView scale = poisoned<float>({block == quant::Block::k1x128 ? kRows : 2, 2});
      run(quant::quantize_workspace, quant::quantize, {put(x, q.shape), q, scale, {}, block});
      std::vector<float> expected(scale.numel(), 1);
      expected.back() = 2;
      EXPECT_EQ(get<float>(scale), expected);
      EXPECT_EQ(get<uint8_t>(q).front(), Float8E4M3FN(448).bits);
      EXPECT_EQ(get<uint8_t>(q).back(), Float8E4M3FN(-448).bits);
    }
  }
}

TEST_P(Quantizers, RmsNormMayOverwriteItsResidual) {
  for (const int64_t k : kLengths) {
    const auto x = random_values(k, 0);
    const auto weight = random_values(k, 1);
    std::vector<float> total = random_values(k, 2);
    const TensorView residual = put(total);
    const TensorView q = poisoned<int8_t>({k});
    const TensorView scale = poisoned<float>({1});
    run(quant::rms_norm_quantize_workspace, quant::rms_norm_quantize,
        {put(x), put(weight), q, scale, 1, residual, residual});

    double mean = 0;
    for (int64_t i = 0; i < k; ++i) {
      total[i] += x[i];
      mean += total[i] * total[i] / static_cast<double>(k);
    }
    std::vector<double> y(k);
    for (int64_t i = 0; i < k; ++i) y[i] = total[i] / std::sqrt(mean + 1) * weight[i];
    EXPECT_EQ(get<float>(residual), total);
    expect_quantized(y, get<int8_t>(q), get<float>(scale)[0]);
  }
}

TEST_P(Quantizers, GatedByGelu) {
  for (const int64_t k : kLengths) {
    const auto gate = random_values(k, 0);
    const auto up = random_values(k, 1);
    const TensorView q = poisoned<int8_t>({k});
    const TensorView scale = poisoned<float>({1});
    run(quant::gated_quantize_workspace, quant::gated_quantize,
        {put(gate), put(up), q, scale, quant::Activation::kGelu});
    std::vector<double> y(k);
    for (int64_t i = 0; i < k; ++i) y[i] = std::erfc(-gate[i] / std::sqrt(2)) / 2 * gate[i] * up[i];
    expect_quantized(y, get<int8_t>(q), get<float>(scale)[0]);
  }
}

TEST_P(Quantizers, AResidualNeedsATotal) {
  const TensorView x = put(std::vector<float>{1, 2});
  const quant::RmsNormQuantizeArgs args{x, x, poisoned<int8_t>({2}), poisoned<float>({1}), 0, x};
  EXPECT_THROW((void)quant::rms_norm_quantize_workspace(args), ValueError);
}

void expect_a_sound_plan(const detail::QuantizeProblem& problem, bool hopper) {
  const auto plan = plan_quantize(problem, {.cuda = true, .hopper = hopper, .sm_count = 132});
  const int64_t k = problem.x.length;
  SCOPED_TRACE(testing::Message() << problem.x.count << " x " << k);
  const int values = plan.rounds * plan.width;
  EXPECT_LE(values, detail::kHeldValues);
  EXPECT_GE(plan.spans * plan.team * values, k);
  EXPECT_GE(plan.blocks * plan.block_threads, problem.x.count * plan.spans * plan.team);
  EXPECT_LE(plan.block_threads, detail::kLargestTeam);
  EXPECT_EQ(plan.block_threads % 32, 0);
  EXPECT_TRUE(plan.team > 32 ? plan.team == plan.block_threads
                             : std::has_single_bit<unsigned>(plan.team));
  EXPECT_EQ(plan.team % plan.group, 0);
  EXPECT_TRUE(problem.block == quant::Block::kRow || plan.group * values == detail::kBlockSide);
  EXPECT_TRUE(plan.cluster == 1 || (hopper && plan.team > 32 && plan.spans == plan.cluster));
  // Shorter rows are given no scratch memory for a second launch.
  EXPECT_TRUE(plan.holds_row || k > detail::kLongestHeldRow);
}

TEST(QuantizePlan, HoldsEveryValueInBlocksThatCanBeLaunched) {
  float scale = 0;
  for (const int64_t rows : {1, 16, 100, 9000}) {
    for (int64_t edge = 8; edge <= 1 << 19; edge *= 2) {
      for (const int64_t k : {edge - 1, edge, edge + 4, edge + 8}) {
        detail::QuantizeProblem problem{.x = {nullptr, DType::kBFloat16, rows, k, 2 * k},
                                        .formula = detail::Formula::kRmsNorm,
                                        .scales = &scale};
        for (const auto block : {quant::Block::kRow, quant::Block::k1x128}) {
          problem.block = block;
          for (const bool hopper : {false, true}) expect_a_sound_plan(problem, hopper);
        }
      }
    }
  }
}

}  // namespace
}  // namespace rabbet::test
