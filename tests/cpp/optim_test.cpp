#include "rabbet/optim.h"

#include <algorithm>

#include "harness.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Optim);

constexpr int64_t kSize = 8195;

TEST_P(Optim, AdamWMovesByTheLearningRateUnderAConstantGradient) {
  const auto filled = [&](float value) {
    return std::vector{put(std::vector<float>(8195, value))};
  };
  const auto params = filled(1);
  const auto grads = filled(5);
  const auto exp_avgs = filled(0);
  const auto exp_avg_sqs = filled(0);
  const std::vector steps = {put(std::vector<float>{0})};
  optim::AdamWArgs args{.params = params,
                        .grads = grads,
                        .exp_avgs = exp_avgs,
                        .exp_avg_sqs = exp_avg_sqs,
                        .steps = steps,
                        .lr = 0.1,
                        .weight_decay = 0};
  for (int step = 0; step < 3; ++step) run(optim::adamw_workspace, optim::adamw, args);
  for (const float param : get<float>(params[0])) ASSERT_NEAR(param, 0.7, 1e-6);

  args.beta2 = 1;
  EXPECT_THROW(optim::adamw(args, context(0)), ValueError);
  EXPECT_EQ(get<float>(steps[0])[0], 3);
}

TEST_P(Optim, AdamAddsTheDecayToTheGradient) {
  const auto filled = [&](double value) { return std::vector{put(std::vector(kSize, value))}; };
  const auto params = filled(2);
  const auto exp_avgs = filled(0);
  const auto maxima = filled(100);
  const std::vector steps = {put(std::vector<float>{0})};
  run(optim::adam_workspace, optim::adam,
      {.params = params,
       .grads = filled(-4),
       .exp_avgs = exp_avgs,
       .exp_avg_sqs = filled(0),
       .steps = steps,
       .max_exp_avg_sqs = maxima,
       .lr = put(std::vector<float>{0.5}),
       .beta1 = 0.75,
       .beta2 = 0.75,
       .eps = 0,
       .weight_decay = 0.5});
  // g = -4 + 0.5 * 2, and the root of the corrected maximum is 20.
  EXPECT_EQ(get<double>(exp_avgs[0]), std::vector(kSize, -0.75));
  EXPECT_EQ(get<double>(maxima[0]), std::vector(kSize, 100.0));
  for (const double param : get<double>(params[0])) ASSERT_NEAR(param, 2 + 0.5 * 3 / 20, 1e-15);
}

TEST_P(Optim, SgdUnscalesClipsSkipsAndAverages) {
  const auto pair = [&](float a, float b) {
    return std::vector{put(std::vector{a}), put(std::vector{b})};
  };
  const auto params = pair(1, 1);
  const auto grads = pair(24, 32);
  const auto buffers = pair(0, 0);
  const auto steps = pair(0, 0);
  const auto emas = pair(1, 1);
  const TensorView scale = put(std::vector<float>{8});
  const TensorView norm = poisoned<float>({});
  run(optim::grad_norm_workspace, optim::grad_norm, {grads, norm, scale});
  EXPECT_EQ(get<float>(norm)[0], 5);

  optim::SgdArgs args{.params = params,
                      .grads = grads,
                      .momentum_buffers = buffers,
                      .steps = steps,
                      .lr = 0.1,
                      .momentum = 0.9,
                      .dampening = 0.5,
                      .extras = {.grad_scale = scale,
                                 .grad_norm = norm,
                                 .max_grad_norm = 1.25,
                                 .emas = emas,
                                 .ema_decay = 0.5}};
  for (const float found_inf : {1.0F, 0.0F, 0.0F}) {
    args.extras.found_inf = put(std::vector{found_inf});
    run(optim::sgd_workspace, optim::sgd, args);
  }
  // The second gradient is clipped to 1, so its parameter goes to 0.9 and then 0.76.
  EXPECT_NEAR(get<float>(params[1])[0], 0.76, 1e-6);
  EXPECT_NEAR(get<float>(emas[1])[0], 0.855, 1e-6);
  EXPECT_EQ(get<float>(steps[1])[0], 2);
  EXPECT_EQ(get<float>(grads[1])[0], 32);
}

TEST_P(Optim, AdagradDividesByTheRootOfAllSquaresSoFar) {
  const auto filled = [&](float value) { return std::vector{put(std::vector(kSize, value))}; };
  const auto params = filled(1);
  const auto grads = filled(4);
  const auto sums = filled(9);
  const std::vector steps = {put(std::vector<float>{0})};
  optim::AdagradArgs args{
      .params = params, .grads = grads, .sums = sums, .steps = steps, .lr = 0.5, .lr_decay = 1};
  run(optim::adagrad_workspace, optim::adagrad, args);
  for (const float param : get<float>(params[0])) ASSERT_NEAR(param, 1 - 0.5 * 4 / 5, 1e-6);

  // Now g = -(-9) + 5 * 0.6 = 12, and the learning rate has halved.
  const auto uphill = filled(-9);
  args.grads = uphill;
  args.maximize = true;
  args.weight_decay = 5;
  run(optim::adagrad_workspace, optim::adagrad, args);
  for (const float sum : get<float>(sums[0])) ASSERT_NEAR(sum, 169, 1e-4);
  for (const float param : get<float>(params[0])) ASSERT_NEAR(param, 0.6 - 0.25 * 12 / 13, 1e-6);

  args.lr_decay = -1;
  EXPECT_THROW(optim::adagrad(args, context(0)), ValueError);
  args.lr_decay = 0;
  args.sums = {};
  EXPECT_THROW(optim::adagrad(args, context(0)), ValueError);
  EXPECT_EQ(get<float>(steps[0])[0], 2);
}

TEST_P(Optim, MastersAndStochasticRoundingKeepSmallUpdates) {
  const auto ones = [&] { return std::vector{put(std::vector(kSize, BFloat16(1)))}; };
  const auto stepped = [&](const optim::Extras& extras) {
    const auto params = ones();
    const std::vector steps = {put(std::vector<float>{0})};
    run(optim::sgd_workspace, optim::sgd,
        {.params = params, .grads = ones(), .steps = steps, .lr = 0x1p-10, .extras = extras});
    std::vector<float> values;
    for (const BFloat16 value : get<BFloat16>(params[0]))
      values.push_back(static_cast<float>(value));
    return values;
  };
  const std::vector masters = {put(std::vector(kSize, 1.0F))};
  EXPECT_EQ(stepped({.precision = optim::Precision::kMaster, .masters = masters}),
            std::vector(kSize, 1.0F));
  EXPECT_EQ(get<float>(masters[0]), std::vector(kSize, 1 - 0x1p-10F));

  const std::vector<int64_t> seven = {7};
  const auto values = stepped({.precision = optim::Precision::kStochastic});
  // A quarter move down, give or take five standard deviations.
  EXPECT_NEAR(static_cast<double>(std::ranges::count(values, 1 - 0x1p-8F)), kSize / 4.0, 200);
  EXPECT_EQ(stepped({.precision = optim::Precision::kStochastic}), values);
  EXPECT_NE(stepped({.precision = optim::Precision::kStochastic, .indices = seven}), values);
}

TEST_P(Optim, WhatAnOptionNeedsMustBeThere) {
  const std::vector params = {put(std::vector{Float16(1)})};
  const std::vector<int64_t> negative = {-1};
  const auto step = [&](double momentum, const optim::Extras& extras) {
    optim::sgd(
        {.params = params, .grads = params, .lr = 0.5, .momentum = momentum, .extras = extras},
        context(0));
  };
  EXPECT_THROW(step(0.9, {}), ValueError);
  EXPECT_THROW(step(0, {.max_grad_norm = 1}), ValueError);
  EXPECT_THROW(step(0, {.grad_scale = put(std::vector<float>(2))}), ValueError);
  EXPECT_THROW(step(0, {.emas = params}), TypeError);
  EXPECT_THROW(step(0, {.precision = optim::Precision::kMaster}), ValueError);
  EXPECT_THROW(step(0, {.precision = optim::Precision::kStochastic}), ValueError);
  EXPECT_THROW(step(0, {.indices = negative}), ValueError);
  step(0, {});
  EXPECT_EQ(static_cast<float>(get<Float16>(params[0])[0]), 0.5);
}

}  // namespace
}  // namespace rabbet::test
