#include <numeric>

#include "core/check.h"
#include "core/frame.h"
#include "ops/quant/quantize/kernels.h"
#include "ops/quant/quantize/shape.h"
#include "ops/quant/scales.h"
#include "rabbet/quant.h"

namespace rabbet::quant {
namespace {

using namespace detail;

constexpr const char* kQuantize = "rabbet.quant.quantize";
constexpr const char* kRmsNormQuantize = "rabbet.quant.rms_norm_quantize";
constexpr const char* kGatedQuantize = "rabbet.quant.gated_quantize";

Checker check_values(const char* op, const char* name, const TensorView& x, const TensorView& q) {
  const Checker check(op, name, x);
  check.input(name, x, kFloats);
  check.axes(name, x, 1, kMaxDims, "(..., K)");
  check.output("q", q, kQuantized, x.shape);
  return check;
}

template <class Args>
void check_scales(const char* op, const Checker& check, const Args& args) {
  if (args.block > Block::k128x128) throw ValueError(op, "block is not one of Block's values.");
  if (args.block == Block::k128x128 && !std::is_same_v<Args, QuantizeArgs>) {
    throw ValueError(op,
                     "block is (128, 128); expected (1, 128), or none for a scale for each row.");
  }
  if (args.block != Block::kRow && args.q.dtype != DType::kFloat8E4M3FN) {
    throw TypeError(op, "block is given, with dtype ", args.q.dtype,
                    "; expected float8_e4m3fn, or no block.");
  }
  check.output("scale", args.scale, DType::kFloat32, scales_shape(args.q.shape, args.block));
}

/// Stages the outputs that every quantiser with computed scales has, and runs it.
template <class Args>
size_t run_with_scales(Frame& frame, QuantizeProblem problem, const Args& args) {
  problem.block = args.block;
  problem.matrix_rows = last_size(args.q.shape, 1);
  problem.q = frame.rows_output(args.q);
  problem.scales = static_cast<float*>(frame.dense_output(args.scale));
  if (frame.caps().cuda && problem.x.length > kLongestHeldRow) {
    const int64_t rows = problem.x.count;
    if (args.block == Block::kRow) problem.extents = frame.take<RowExtent>(rows);
    if (problem.formula == Formula::kRmsNorm) problem.inverse_rms = frame.take<float>(rows);
  }
  return frame.run([&](const Queue& queue) {
    if (args.scale.numel() > 0) RABBET_KERNEL(queue.caps, quantize)(problem, queue);
  });
}

size_t size_or_run(const QuantizeArgs& args, const Context* ctx) {
  const Checker check = check_values(kQuantize, "x", args.x, args.q);
  check_symmetric(kQuantize, args.q.dtype, args.zero_point.has_value());
  if (args.block == Block::k128x128) check.axes("x", args.x, 2, kMaxDims, "(..., M, K)");
  check_scales(kQuantize, check, args);
  if (args.zero_point)
    check.output("zero_point", *args.zero_point, DType::kInt32, args.scale.shape);

  Frame frame(kQuantize, args.x.device, ctx);
  QuantizeProblem problem{frame.rows_input(args.x)};
  if (args.zero_point) {
    problem.zero_points = static_cast<int32_t*>(frame.dense_output(*args.zero_point));
  }
  return run_with_scales(frame, problem, args);
}

size_t size_or_run(const QuantizeStaticArgs& args, const Context* ctx) {
  const Checker check = check_values(kQuantize, "x", args.x, args.q);
  check_symmetric(kQuantize, args.q.dtype, args.zero_point.has_value());
  check_per_row(kQuantize, check, "scale", args.scale, args.x);
  if (args.zero_point) check_per_row(kQuantize, check, "zero_point", *args.zero_point, args.x);

  Frame frame(kQuantize, args.x.device, ctx);
  if (args.q.numel() == 0) return frame.run([](const Queue&) {});
  QuantizeProblem problem{frame.rows_input(args.x)};
  problem.given_scale = stage(frame, args.scale);
  if (args.zero_point) problem.given_zero_point = stage(frame, *args.zero_point);
  problem.q = frame.rows_output(args.q);
  return frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, quantize)(problem, queue); });
}

size_t size_or_run(const RmsNormQuantizeArgs& args, const Context* ctx) {
  const TensorView& x = args.x;
  const Checker check = check_values(kRmsNormQuantize, "x", x, args.q);
  check.input("weight", args.weight, kFloats, Dims{last_size(x.shape)});
  if (!(args.eps >= 0)) {
    throw ValueError(kRmsNormQuantize, "eps is ", args.eps, "; expected 0 or more.");
  }
  if (args.residual.has_value() != args.total.has_value()) {
    throw ValueError(kRmsNormQuantize, args.total ? "residual" : "total",
                     " is missing; expected residual and total together, or neither.");
  }
  if (args.residual && args.total) {
    check.input("residual", *args.residual, x.dtype, x.shape);
    check.output("total", *args.total, x.dtype, x.shape);
  }
  check_scales(kRmsNormQuantize, check, args);

  Frame frame(kRmsNormQuantize, x.device, ctx);
  // On a GPU the order of the sum follows the rows' alignment. Giving every input the alignment of
  // a dense array keeps the result the same for all layouts.
  const auto aligned_rows = [&](const TensorView& view) {
    const int64_t row_bytes = last_size(x.shape) * size_of(view.dtype);
    return frame.rows_input(view, frame.caps().cuda ? std::gcd(row_bytes, 16) : 1);
  };
  QuantizeProblem problem{.x = aligned_rows(x),
                          .formula = Formula::kRmsNorm,
                          .factor = aligned_rows(args.weight),
                          .eps = args.eps};
  problem.factor.pitch_bytes = 0;
  if (args.residual && args.total) {
    problem.residual = aligned_rows(*args.residual);
    problem.total = frame.rows_output(*args.total);
  }
  return run_with_scales(frame, problem, args);
}

size_t size_or_run(const GatedQuantizeArgs& args, const Context* ctx) {
  const Checker check = check_values(kGatedQuantize, "gate", args.gate, args.q);
  check.input("up", args.up, args.gate.dtype, args.gate.shape);
  if (args.activation > Activation::kGeluTanh) {
    throw ValueError(kGatedQuantize, "activation is not one of Activation's values.");
  }
  check_scales(kGatedQuantize, check, args);

  Frame frame(kGatedQuantize, args.gate.device, ctx);
  const QuantizeProblem problem{.x = frame.rows_input(args.gate),
                                .formula = Formula::kGated,
                                .factor = frame.rows_input(args.up),
                                .activation = args.activation};
  return run_with_scales(frame, problem, args);
}

}  // namespace

RABBET_DEFINE_OPERATOR(quantize, QuantizeArgs)
RABBET_DEFINE_OPERATOR(quantize_static, QuantizeStaticArgs)
RABBET_DEFINE_OPERATOR(rms_norm_quantize, RmsNormQuantizeArgs)
RABBET_DEFINE_OPERATOR(gated_quantize, GatedQuantizeArgs)

}  // namespace rabbet::quant
