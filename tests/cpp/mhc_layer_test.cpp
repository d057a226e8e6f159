// The layer against its formulas in double, and each backward function against the change of its
// forward function along a random direction.
#include <cmath>
#include <functional>
#include <numeric>

#include "harness.h"
#include "ops/mhc/layer/plan.h"
#include "rabbet/mhc.h"

namespace rabbet::test {
namespace {

using Views = std::vector<TensorView>;

struct Sizes {
  int64_t tokens;
  int64_t n;
  int64_t width;

  [[nodiscard]] int64_t rows() const { return 2 * n + n * n; }
  [[nodiscard]] Dims x() const { return {tokens, n, width}; }
  [[nodiscard]] Dims u() const { return {tokens, width}; }
  [[nodiscard]] Dims gate() const { return {tokens, n}; }
  [[nodiscard]] Dims mix() const { return {tokens, n, n}; }
  [[nodiscard]] Dims weight() const { return {rows(), n * width}; }
};

constexpr Sizes kSizes[] = {{19, 4, 136}, {35, 3, 7}, {2, 8, 600}, {1, 1, 1}};

class MhcLayer : public OnEveryPath {
 protected:
  template <class T>
  TensorView random(const Dims& shape, double spread = 1) {
    auto values =
        random_integers<T>(TensorView(nullptr, DType::kInt8, shape).numel(), -999, 999, ++seed_);
    for (T& value : values) value *= static_cast<T>(spread / 999);
    return put(values, shape);
  }

  template <class T>
  mhc::Parameters parameters(const Sizes& sizes, bool head = false) {
    const int64_t rows = head ? sizes.n : sizes.rows();
    const int64_t length = sizes.n * sizes.width;
    return {random<T>({rows, length}, 3 / std::sqrt(length)),
            random<T>({rows}),
            random<T>({head ? 1 : 3}),
            1,
            0.01,
            0.1};
  }

  template <class T>
  mhc::Update update(const Sizes& sizes) {
    return {random<T>(sizes.u()), random<T>(sizes.x()), random<T>(sizes.gate()),
            random<T>(sizes.mix())};
  }

  template <class T>
  mhc::Reading reading(const Sizes& sizes) {
    return {random<T>(sizes.u()), random<T>(sizes.gate()), random<T>(sizes.mix())};
  }

  mhc::ParameterGrads grads_of(const mhc::Parameters& of) {
    return {poisoned<double>(of.weight.shape), poisoned<double>(of.bias.shape),
            poisoned<double>(of.scale.shape)};
  }

  void expect_near(const TensorView& view, const std::vector<double>& expected) {
    const auto actual = get<float>(view);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 1e-4) << i;
  }

  /// `forward` makes `outputs` from `inputs`. `grad_inputs` came from `grad_outputs`.
  void expect_gradients(const std::function<void()>& forward, const Views& inputs,
                        const Views& outputs, const Views& grad_outputs, const Views& grad_inputs) {
    constexpr double kStep = 1e-6;
    const auto dot = [&](const TensorView& a, const TensorView& b) {
      const auto values = get<double>(a);
      return std::inner_product(values.begin(), values.end(), get<double>(b).begin(), 0.0);
    };
    for (size_t index = 0; index < inputs.size(); ++index) {
      const auto origin = get<double>(inputs[index]);
      const TensorView direction = random<double>(inputs[index].shape);
      const auto loss_at = [&](double step) {
        auto moved = get<double>(direction);
        for (size_t i = 0; i < moved.size(); ++i) moved[i] = origin[i] + step * moved[i];
        transfer(device, inputs[index].data, moved.data(), moved.size() * sizeof(double));
        forward();
        double loss = 0;
        for (size_t i = 0; i < outputs.size(); ++i) loss += dot(outputs[i], grad_outputs[i]);
        return loss;
      };
      const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
      loss_at(0);
      EXPECT_NEAR(dot(grad_inputs[index], direction), slope, 1e-5 * (1 + std::abs(slope))) << index;
    }
  }

  /// The same numbers for any T, since bfloat16 holds them exactly.
  template <class T>
  TensorView coarse(const Dims& shape, float unit = 0x1p-6F) {
    std::vector<T> values;
    const int64_t count = TensorView(nullptr, DType::kInt8, shape).numel();
    for (const float step : random_integers<float>(count, -127, 127, ++seed_)) {
      values.push_back(static_cast<T>(step * unit));
    }
    return put(values, shape);
  }

  /// What a sublayer and its backward pass leave in the arrays that are as wide as the streams.
  template <class T, class Sum>
  std::vector<std::vector<T>> train(const Sizes& sizes) {
    seed_ = 0;
    const mhc::Parameters learned{coarse<T>(sizes.weight(), 0x1p-11F), coarse<Sum>({sizes.rows()}),
                                  coarse<Sum>({3}), 2};
    const TensorView saved = poisoned<Sum>({sizes.tokens, sizes.rows() + 1});
    const mhc::PreArgs pre{
        coarse<T>(sizes.x()),
        learned,
        {poisoned<T>(sizes.u()), poisoned<Sum>(sizes.gate()), poisoned<Sum>(sizes.mix())},
        saved};
    const mhc::PostArgs post{{pre.out.u, pre.x, pre.out.post, pre.out.mix}, poisoned<T>(sizes.x())};
    const mhc::PostBackwardArgs post_back{
        post.update,
        coarse<T>(sizes.x(), 0x1p-9F),
        {poisoned<T>(sizes.u()), poisoned<T>(sizes.x()), poisoned<Sum>(sizes.gate()),
         poisoned<Sum>(sizes.mix())}};
    const mhc::Update& grad = post_back.grad_update;
    mhc::PreBackwardArgs pre_back{
        pre.x,
        learned,
        saved,
        {grad.f, grad.post, grad.mix},
        poisoned<T>(sizes.x()),
        {poisoned<T>(sizes.weight()), poisoned<Sum>({sizes.rows()}), poisoned<Sum>({3})}};
    pre_back.other_grad_x = grad.x;
    run(mhc::pre_workspace, mhc::pre, pre);
    run(mhc::post_workspace, mhc::post, post);
    run(mhc::post_backward_workspace, mhc::post_backward, post_back);
    run(mhc::pre_backward_workspace, mhc::pre_backward, pre_back);
    return {get<T>(post.out), get<T>(pre_back.grad_x), get<T>(pre_back.grad_parameters.weight)};
  }

  template <class T>
  std::vector<std::vector<T>> sinkhorn_gradient(int64_t n) {
    seed_ = 0;
    const Dims shape{5, n, n};
    const mhc::SinkhornBackwardArgs args{coarse<T>(shape), coarse<T>(shape), poisoned<T>(shape), 3};
    run(mhc::sinkhorn_backward_workspace, mhc::sinkhorn_backward, args);
    return {get<T>(args.grad_logits)};
  }

 private:
  unsigned seed_ = 0;
};
RABBET_ON_EVERY_PATH(MhcLayer);

TEST_P(MhcLayer, ForwardFunctionsMatchFloat64) {
  for (const Sizes& sizes : kSizes) {
    const auto [tokens, n, width] = sizes;
    const mhc::Update old = update<float>(sizes);
    const mhc::Parameters learned = parameters<float>(sizes);
    const auto f = get<float>(old.f);
    const auto x = get<float>(old.x);
    const auto old_post = get<float>(old.post);
    const auto old_mix = get<float>(old.mix);
    const auto weight = get<float>(learned.weight);
    const auto bias = get<float>(learned.bias);
    const auto scale = get<float>(learned.scale);

    std::vector<double> new_x;
    std::vector<float> mixes;
    std::vector<double> pre;
    std::vector<double> post;
    std::vector<double> mix;
    std::vector<double> u(tokens * width);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < n * width; ++i) {
        double& sum = new_x.emplace_back(old_post[t * n + i / width] * f[t * width + i % width]);
        for (int64_t j = 0; j < n; ++j) {
          sum += old_mix[(t * n + j) * n + i / width] * x[(t * n + j) * width + i % width];
        }
      }
      const double* row = &new_x[t * n * width];
      const double mean =
          std::inner_product(row, row + n * width, row, 0.0) / static_cast<double>(n * width);
      for (int64_t r = 0; r < sizes.rows(); ++r) {
        const double m = std::inner_product(row, row + n * width, &weight[r * n * width], 0.0) /
                         std::sqrt(mean + learned.norm_eps);
        mixes.push_back(static_cast<float>(m));
        const double power = std::exp(scale[std::min<int64_t>(r / n, 2)] * m + bias[r]);
        if (r < n) pre.push_back(power / (1 + power) + learned.eps);
        if (r / n == 1) post.push_back(2 * power / (1 + power));
        if (r >= 2 * n) mix.push_back(power);
      }
      double* p = &mix[t * n * n];
      for (int64_t r = 0; r < n; ++r) {
        const double sum = std::accumulate(p + r * n, p + r * n + n, 0.0);
        for (int64_t c = 0; c < n; ++c) p[r * n + c] = p[r * n + c] / sum + learned.eps;
      }
      for (int64_t c = 0; c < n; ++c) {
        double sum = learned.eps;
        for (int64_t r = 0; r < n; ++r) sum += p[r * n + c];
        for (int64_t r = 0; r < n; ++r) p[r * n + c] /= sum;
      }
      for (int64_t i = 0; i < n * width; ++i)
        u[t * width + i % width] += pre[t * n + i / width] * row[i];
    }

    const mhc::PostArgs alone{old, poisoned<float>(sizes.x())};
    const mhc::PreArgs after{alone.out, learned, reading<float>(sizes)};
    // Shifted by one element, the new streams are misaligned, and must go through the workspace.
    const float* memory = static_cast<float*>(poisoned<float>({tokens * n * width + 1}).data);
    const mhc::PostPreArgs fused{
        old, learned, {memory + 1, sizes.x(), device}, reading<float>(sizes)};
    run(mhc::post_workspace, mhc::post, alone);
    run(mhc::pre_workspace, mhc::pre, after);
    run(mhc::post_pre_workspace, mhc::post_pre, fused);

    mhc::HeadArgs head{alone.out, learned, poisoned<float>(sizes.u())};
    head.parameters.weight.shape[0] = head.parameters.bias.shape[0] = n;
    head.parameters.scale.shape[0] = 1;
    run(mhc::head_workspace, mhc::head, head);
    const mhc::SplitSinkhornArgs split{put(mixes, {tokens, sizes.rows()}),
                                       {learned.scale, learned.bias, n, 1, learned.eps},
                                       poisoned<float>(sizes.gate()),
                                       poisoned<float>(sizes.gate()),
                                       poisoned<float>(sizes.mix())};
    run(mhc::split_sinkhorn_workspace, mhc::split_sinkhorn, split);

    expect_near(split.pre, pre);
    for (const auto& view : {alone.out, fused.new_x}) expect_near(view, new_x);
    for (const auto& view : {after.out.u, fused.out.u, head.out}) expect_near(view, u);
    for (const auto& view : {after.out.post, fused.out.post, split.post}) expect_near(view, post);
    for (const auto& view : {after.out.mix, fused.out.mix, split.mix}) expect_near(view, mix);
  }
}

TEST_P(MhcLayer, SinkhornBackward) {
  for (const int64_t n : {1, 3, 8, 9, 20, 40}) {
    const Dims shape{3, n, n};
    const mhc::SinkhornArgs args{random<double>(shape, 5), poisoned<double>(shape), 12, 0.01};
    const mhc::SinkhornBackwardArgs back{args.logits, random<double>(shape),
                                         poisoned<double>(shape), 12, 0.01};
    run(mhc::sinkhorn_backward_workspace, mhc::sinkhorn_backward, back);
    expect_gradients([&] { run(mhc::sinkhorn_workspace, mhc::sinkhorn, args); }, {args.logits},
                     {args.out}, {back.grad_out}, {back.grad_logits});
  }
}

TEST_P(MhcLayer, SplitSinkhornBackward) {
  for (const Sizes& sizes : kSizes) {
    const auto any = [&](const Dims& shape) { return random<double>(shape, 2); };
    const mhc::SplitSinkhornArgs args{any({sizes.tokens, sizes.rows()}),
                                      {any({3}), any({sizes.rows()}), sizes.n},
                                      any(sizes.gate()),
                                      any(sizes.gate()),
                                      any(sizes.mix())};
    const mhc::SplitSinkhornBackwardArgs back{
        args.mixes,       args.parameters,       any(sizes.gate()), any(sizes.gate()),
        any(sizes.mix()), any(args.mixes.shape), any({3}),          any({sizes.rows()})};
    run(mhc::split_sinkhorn_backward_workspace, mhc::split_sinkhorn_backward, back);
    expect_gradients([&] { run(mhc::split_sinkhorn_workspace, mhc::split_sinkhorn, args); },
                     {args.mixes, args.parameters.scale, args.parameters.bias},
                     {args.pre, args.post, args.mix},
                     {back.grad_pre, back.grad_post, back.grad_mix},
                     {back.grad_mixes, back.grad_scale, back.grad_bias});
  }
}

Views views(const mhc::Update& of) { return {of.f, of.x, of.post, of.mix}; }
Views views(const mhc::Reading& of) { return {of.u, of.post, of.mix}; }
template <class Learned>
Views views(const Learned& of) {
  return {of.weight, of.bias, of.scale};
}
Views joined(Views first, const Views& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

TEST_P(MhcLayer, PreBackward) {
  for (const Sizes& sizes : kSizes) {
    const TensorView saved = poisoned<double>({sizes.tokens, sizes.rows() + 1});
    const mhc::PreArgs args{random<double>(sizes.x()), parameters<double>(sizes),
                            reading<double>(sizes), saved};
    const mhc::PreBackwardArgs back{args.x,
                                    args.parameters,
                                    saved,
                                    reading<double>(sizes),
                                    poisoned<double>(sizes.x()),
                                    grads_of(args.parameters)};
    const auto forward = [&] { run(mhc::pre_workspace, mhc::pre, args); };
    forward();
    run(mhc::pre_backward_workspace, mhc::pre_backward, back);
    expect_gradients(forward, joined({args.x}, views(args.parameters)), views(args.out),
                     views(back.grad_out), joined({back.grad_x}, views(back.grad_parameters)));
  }
}

TEST_P(MhcLayer, PreBackwardAddsAnotherGradient) {
  for (const Sizes& sizes : kSizes) {
    mhc::PreBackwardArgs args{random<double>(sizes.x()),
                              parameters<double>(sizes),
                              random<double>({sizes.tokens, sizes.rows() + 1}),
                              reading<double>(sizes),
                              poisoned<double>(sizes.x()),
                              {}};
    args.grad_parameters = grads_of(args.parameters);
    run(mhc::pre_backward_workspace, mhc::pre_backward, args);
    auto expected = get<double>(args.grad_x);
    const auto other = get<double>(args.other_grad_x.emplace(random<double>(sizes.x())));
    for (size_t i = 0; i < other.size(); ++i) expected[i] += other[i];
    run(mhc::pre_backward_workspace, mhc::pre_backward, args);
    EXPECT_EQ(get<double>(args.grad_x), expected);
  }
}

TEST_P(MhcLayer, HeadBackward) {
  for (const Sizes& sizes : kSizes) {
    const TensorView saved = poisoned<double>({sizes.tokens, sizes.n + 1});
    const mhc::HeadArgs args{random<double>(sizes.x()), parameters<double>(sizes, true),
                             poisoned<double>(sizes.u()), saved};
    const mhc::HeadBackwardArgs back{args.x,
                                     args.parameters,
                                     saved,
                                     random<double>(sizes.u()),
                                     poisoned<double>(sizes.x()),
                                     grads_of(args.parameters)};
    const auto forward = [&] { run(mhc::head_workspace, mhc::head, args); };
    forward();
    run(mhc::head_backward_workspace, mhc::head_backward, back);
    expect_gradients(forward, joined({args.x}, views(args.parameters)), {args.out}, {back.grad_out},
                     joined({back.grad_x}, views(back.grad_parameters)));
  }
}

TEST_P(MhcLayer, PostBackward) {
  for (const Sizes& sizes : kSizes) {
    const mhc::PostArgs args{update<double>(sizes), poisoned<double>(sizes.x())};
    const mhc::PostBackwardArgs back{args.update, random<double>(sizes.x()), update<double>(sizes)};
    run(mhc::post_backward_workspace, mhc::post_backward, back);
    expect_gradients([&] { run(mhc::post_workspace, mhc::post, args); }, views(args.update),
                     {args.out}, {back.grad_out}, views(back.grad_update));
  }
}

TEST_P(MhcLayer, PostPreBackward) {
  for (const Sizes& sizes : kSizes) {
    const TensorView saved = poisoned<double>({sizes.tokens, sizes.rows() + 1});
    const mhc::PostPreArgs args{update<double>(sizes), parameters<double>(sizes),
                                poisoned<double>(sizes.x()), reading<double>(sizes), saved};
    const mhc::PostPreBackwardArgs back{args.update,
                                        args.parameters,
                                        args.new_x,
                                        saved,
                                        random<double>(sizes.x()),
                                        reading<double>(sizes),
                                        update<double>(sizes),
                                        grads_of(args.parameters)};
    const auto forward = [&] { run(mhc::post_pre_workspace, mhc::post_pre, args); };
    forward();
    run(mhc::post_pre_backward_workspace, mhc::post_pre_backward, back);
    expect_gradients(forward, joined(views(args.update), views(args.parameters)),
                     joined({args.new_x}, views(args.out)),
                     joined({back.grad_new_x}, views(back.grad_out)),
                     joined(views(back.grad_update), views(back.grad_parameters)));
  }
}

/// Each element may be off by this share of the largest in its array.
template <class T>
void expect_close(const std::vector<std::vector<T>>& actual,
                  const std::vector<std::vector<double>>& expected, double share) {
  for (size_t index = 0; index < expected.size(); ++index) {
    double largest = 0;
    for (const double value : expected[index]) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < expected[index].size(); ++i) {
      ASSERT_NEAR(static_cast<float>(actual[index][i]), expected[index][i], share * largest)
          << "array " << index << ", element " << i;
    }
  }
}

// The GPU lays out its tiles differently for each size of element, and these widths start rows at
// every place in a piece.
TEST_P(MhcLayer, NarrowerTypesFollowFloat64) {
  for (const Sizes& sizes :
       {Sizes{19, 4, 136}, Sizes{67, 3, 259}, Sizes{18, 8, 132}, Sizes{35, 5, 7}}) {
    const auto expected = train<double, double>(sizes);
    expect_close(train<float, float>(sizes), expected, 1e-4);
    // A gradient has passed through a few roundings, each of up to 2^-8.
    expect_close(train<BFloat16, float>(sizes), expected, 0.02);
  }
  for (const int64_t n : {17, 32, 33, 63}) {
    expect_close(sinkhorn_gradient<float>(n), sinkhorn_gradient<double>(n), 1e-4);
  }
}

TEST(MhcPlan, GivesEveryMultiprocessorAPartOfAnyShape) {
  using namespace detail;
  const DeviceCaps caps{.cuda = true, .sm_count = 108};
  const auto busy_share = [&](const auto& plan) {
    const int64_t blocks = plan.slices * plan.groups;
    return static_cast<double>(blocks) / static_cast<double>(round_up(blocks, caps.sm_count));
  };
  for (int n = 2; n <= kMaxStreams; ++n) {
    for (const int64_t width : {2049, 4100, 7171}) {
      const MhcShape shape{DType::kBFloat16, 16'384, n, width};
      EXPECT_GT(busy_share(plan_mhc_forward(shape, false, caps)), 0.8) << n << " x " << width;
      EXPECT_GT(busy_share(plan_mhc_backward(shape, mix_rows(n), caps)), 0.8)
          << n << " x " << width;
    }
  }
}

TEST(MhcPlan, CoversEveryColumnAndExchangesOnlyWithinOneWave) {
  using namespace detail;
  std::mt19937 engine(0);
  const auto draw = [&](int bits) {
    return 1 + static_cast<int64_t>(engine() % (2U << engine() % bits));
  };
  int exchanging = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const DeviceCaps caps{
        .cuda = true, .hopper = trial % 4 != 0, .sm_count = static_cast<int>(draw(8))};
    const MhcShape shape{trial % 3 == 0 ? DType::kFloat32 : DType::kBFloat16, draw(16), 4,
                         8 * draw(13)};
    const MhcForwardPlan plan = plan_mhc_forward(shape, trial % 2 == 0, caps);
    const int64_t slice_pieces = int64_t{plan.warps} * kWarpPieces;
    ASSERT_EQ(plan.slices, (shape.pieces() + slice_pieces - 1) / slice_pieces);
    ASSERT_TRUE(plan.groups >= 1 && (plan.groups - 1) * kTileTokens < shape.tokens);
    if (plan.exchanges) {
      ++exchanging;
      ASSERT_TRUE(caps.hopper && plan.warps == MhcForwardPlan::kMostWarps);
      ASSERT_LE(plan.slices * plan.groups, caps.sm_count);
    }
    const MhcBackwardPlan backward = plan_mhc_backward(shape, mix_rows(4), caps);
    const int covered = backward.tuned ? MhcBackwardPlan::kSlicePieces * kPieceBytes * 4
                                       : MhcBackwardPlan::kGeneralSliceBytes;
    ASSERT_GE(backward.slices * covered, 4 * shape.pieces() * kPieceBytes);
    ASSERT_GE(backward.groups, 1);
  }
  EXPECT_GT(exchanging, 500);
}

}  // namespace
}  // namespace rabbet::test
