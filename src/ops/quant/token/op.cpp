#include "core/check.h"
#include "core/frame.h"
#include "ops/quant/quantize/kernels.h"
#include "ops/quant/quantize/shape.h"
#include "ops/quant/token/kernels.h"

namespace rabbet::detail {
namespace {

constexpr int64_t kMostOutputs = int64_t{1} << 30;

void check_layers(const Checker& check, const ProjectTokenArgs& args) {
  const int64_t count = std::ssize(args.layers);
  const int64_t k = last_size(args.x.shape);
  check.range("the number of weights", count, args.activation ? 2 : 1,
              args.activation ? 2 : kMostTokenLayers);
  const TensorView& first = args.layers[0].weight;
  check.input({"weights", 0}, first, args.has_block_scales ? DType::kFloat8E4M3FN : kQuantized);
  for (int64_t i = 0; i < count; ++i) {
    const TokenLayer& layer = args.layers[i];
    const int64_t n = last_size((args.activation ? first : layer.weight).shape, 1);
    check.input({"weights", i}, layer.weight, first.dtype, Dims{n, k});
    const auto block = args.has_block_scales ? quant::Block::k128x128 : quant::Block::kRow;
    check.input({"scales", i}, layer.scale, DType::kFloat32, scales_shape({n, k}, block));
    if (layer.bias) check.input({"biases", i}, *layer.bias, args.x.dtype, Dims{n});
  }
}

void check_arguments(const ProjectTokenArgs& args) {
  const TensorView& x = args.x;
  const Checker check(kProjectToken, "x", x);
  check.input("x", x, DTypeSet(DType::kBFloat16) | DType::kFloat16);
  check.axes("x", x, 1, kMaxDims, "(..., K)");
  const int64_t k = last_size(x.shape);
  if (x.numel() != k || k % 16 != 0) {
    throw ValueError(kProjectToken, "x has shape ", x.shape,
                     "; expected one row, of a multiple of 16 values.");
  }
  check.range("the length of x", k, 1, args.gain ? kLongestToken / 2 : kLongestToken);
  check_layers(check, args);
  if (args.gain) check.input("gain", *args.gain, x.dtype, Dims{k});
  if (!(args.eps >= 0))
    throw ValueError(kProjectToken, "eps is ", args.eps, "; expected 0 or more.");
  check.range("the number of outputs", token_outputs(args), 0, kMostOutputs);
  const Dims shape = with_last(x.shape, token_outputs(args));
  if (args.residual) check.input("residual", *args.residual, x.dtype, shape);
  check.output("out", args.out, x.dtype, shape);
}

size_t size_or_run(const ProjectTokenArgs& args, const Context* ctx) {
  check_arguments(args);
  Frame frame(kProjectToken, args.x.device, ctx);
  const auto dense = [&](const std::optional<TensorView>& view) {
    return view ? static_cast<const uint16_t*>(frame.dense_input(*view)) : nullptr;
  };
  TokenProblem problem{.dtype = args.x.dtype,
                       .is_float8 = args.layers[0].weight.dtype != DType::kInt8,
                       .has_block_scales = args.has_block_scales,
                       .is_gated = args.activation.has_value(),
                       .activation = args.activation.value_or(quant::Activation{}),
                       .length = static_cast<int>(args.x.numel()),
                       .outputs = static_cast<int>(token_outputs(args)),
                       .eps = args.eps,
                       .x = frame.rows_input(args.x, 16).data,
                       .gain = args.gain ? frame.rows_input(*args.gain, 16).data : nullptr,
                       .residual = dense(args.residual)};
  for (size_t i = 0; i < args.layers.size(); ++i) {
    const TokenLayer& layer = args.layers[i];
    const Rows weight = frame.rows_input(layer.weight, 16);
    if (weight.pitch_bytes > INT32_MAX) {
      throw ValueError(kProjectToken, "a weight's rows are ", weight.pitch_bytes,
                       " bytes apart; expected fewer than 2^31.");
    }
    problem.layers[i] = {weight.data, static_cast<const float*>(frame.dense_input(layer.scale)),
                         dense(layer.bias), static_cast<int>(weight.count),
                         static_cast<int>(weight.pitch_bytes)};
  }
  problem.out = static_cast<uint16_t*>(frame.dense_output(args.out));
  return frame.run([&](const Queue& queue) {
    if (!queue.caps.cuda) throw ValueError(kProjectToken, "x is on the CPU; expected a GPU.");
#ifdef RABBET_WITH_CUDA
    gpu::project_token(problem, queue);
#endif
  });
}

}  // namespace

int64_t token_outputs(const ProjectTokenArgs& args) {
  int64_t rows = 0;
  for (const TokenLayer& layer : args.layers) rows += last_size(layer.weight.shape, 1);
  return args.activation ? rows / 2 : rows;
}

RABBET_DEFINE_OPERATOR(project_token, ProjectTokenArgs)

}  // namespace rabbet::detail
