// foreach.h.
#include "rabbet/foreach.h"

#include <cmath>

#include "harness.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Lists);

using foreach::Number;

TEST_P(Lists, EachElementwiseOperator) {
  const auto filled = [&](float value) {
    return std::vector{put(std::vector<float>(8195, value)), put(std::vector<float>()),
                       put(std::vector<double>(3, value))};
  };
  const auto x = filled(1);
  const auto twos = filled(2);
  const auto fours = filled(4);
  const auto holds = [&](float value) {
    return get<float>(x[0]) == std::vector<float>(8195, value) &&
           get<double>(x[2]) == std::vector<double>(3, value);
  };
  const std::vector<Number> threes(3, 3);

  run(foreach::add_workspace, foreach::add_, {x, TensorList(twos), 3});
  EXPECT_TRUE(holds(7));
  run(foreach::sub_workspace, foreach::sub_, {x, Number(1)});
  EXPECT_TRUE(holds(6));
  run(foreach::mul_workspace, foreach::mul_, {x, std::span<const Number>(threes)});
  EXPECT_TRUE(holds(18));
  run(foreach::div_workspace, foreach::div_, {x, put(std::vector<double>{2}, {})});
  EXPECT_TRUE(holds(9));
  run(foreach::sqrt_workspace, foreach::sqrt_, {x});
  EXPECT_TRUE(holds(3));
  run(foreach::lerp_workspace, foreach::lerp_, {x, fours, Number(0.75)});
  EXPECT_TRUE(holds(3.75));
  run(foreach::addcmul_workspace, foreach::addcmul_, {x, twos, fours});
  EXPECT_TRUE(holds(11.75));
  run(foreach::addcdiv_workspace, foreach::addcdiv_, {x, twos, fours, Number(-3)});
  EXPECT_TRUE(holds(10.25));
  run(foreach::clamp_workspace, foreach::clamp_, {x, {}, 5.0});
  EXPECT_TRUE(holds(5));
  run(foreach::copy_workspace, foreach::copy_, {x, fours});
  EXPECT_TRUE(holds(4));
  run(foreach::zero_workspace, foreach::zero_, {x});
  EXPECT_TRUE(holds(0));
  EXPECT_EQ(foreach::add_workspace({x, TensorList(twos)}), 0U);
}

TEST_P(Lists, Functions) {
  using Args = foreach::UnaryArgs;
  const auto of = [&](size_t (*workspace)(const Args&),
                      void (*function)(const Args&, const Context&), double x) {
    const std::vector tensors = {put(std::vector<float>(8195, static_cast<float>(x))),
                                 put(std::vector<double>(3, x))};
    run(workspace, function, {tensors});
    const double result = get<double>(tensors[1])[2];
    EXPECT_FLOAT_EQ(get<float>(tensors[0])[8194], static_cast<float>(result));
    return result;
  };
  EXPECT_DOUBLE_EQ(of(foreach::exp_workspace, foreach::exp_, 0.75), std::exp(0.75));
  EXPECT_DOUBLE_EQ(of(foreach::log_workspace, foreach::log_, 0.75), std::log(0.75));
  EXPECT_DOUBLE_EQ(of(foreach::sin_workspace, foreach::sin_, 0x1p100), std::sin(0x1p100));
  EXPECT_DOUBLE_EQ(of(foreach::erf_workspace, foreach::erf_, -1.5), std::erf(-1.5));
  EXPECT_EQ(of(foreach::round_workspace, foreach::round_, -2.5), -2);

  const std::vector x = {put(std::vector<float>{-2, 0, 3})};
  const std::vector y = {put(std::vector<float>{3, 0, 2})};
  run(foreach::pow_workspace, foreach::pow_, {x, TensorList(y)});
  EXPECT_EQ(get<float>(x[0]), (std::vector<float>{-8, 1, 9}));
  run(foreach::maximum_workspace, foreach::maximum_, {x, Number(-1)});
  run(foreach::minimum_workspace, foreach::minimum_, {x, TensorList(y)});
  EXPECT_EQ(get<float>(x[0]), (std::vector<float>{-1, 0, 2}));
  run(foreach::lerp_workspace, foreach::lerp_, {.tensors = x, .ends = y, .weights = y});
  EXPECT_EQ(get<float>(x[0]), (std::vector<float>{11, 0, 2}));
}

TEST_P(Lists, SlicesOfColumnsNeedNoWorkspace) {
  const TensorView matrix = put(std::vector<float>(3 * 20, 1), {3, 20});
  std::vector slice = {matrix};
  slice[0].shape[1] = 12;
  EXPECT_EQ(foreach::add_workspace({slice, TensorList(slice)}), 0U);
  run(foreach::add_workspace, foreach::add_, {slice, TensorList(slice)});
  const std::vector<float> after = get<float>(matrix);
  for (size_t i = 0; i < after.size(); ++i) EXPECT_EQ(after[i], i % 20 < 12 ? 2 : 1);
}

TEST_P(Lists, NormsAndClipping) {
  const std::vector tensors = {put(std::vector<float>{3, 4}), put(std::vector<float>()),
                               put(std::vector<float>(9216, 0.125))};
  const TensorView each = poisoned<float>({3});
  const TensorView total = poisoned<double>({});
  run(foreach::norm_workspace, foreach::norm, {tensors, each});
  run(foreach::total_norm_workspace, foreach::total_norm, {tensors, total});
  EXPECT_EQ(get<float>(each), (std::vector<float>{5, 0, 12}));
  EXPECT_EQ(get<double>(total)[0], 13);
  run(foreach::clip_workspace, foreach::clip_, {tensors, total, 6.5});
  EXPECT_NEAR(get<float>(tensors[0])[1], 2, 1e-6);
}

}  // namespace
}  // namespace rabbet::test
