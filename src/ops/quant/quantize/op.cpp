#include "core/check.h"
#include "core/frame.h"
#include "ops/quant/quantize/kernels.h"
#include "ops/quant/scales.h"
#include "rabbet/quant.h"

namespace rabbet::quant {
namespace {

using namespace detail;

constexpr const char* kQuantize = "rabbet.quant.quantize";

Checker check_quantize(const TensorView& x, const TensorView& q, bool has_zero_point) {
  const Checker check(kQuantize, "x", x);
  check.input("x", x, kFloats);
  check.axes("x", x, 1, kMaxDims, "(..., K)");
  check.output("q", q, kQuantized, x.shape);
  check_symmetric(kQuantize, q.dtype, has_zero_point);
  return check;
}

size_t size_or_run(const QuantizeArgs& args, const Context* ctx) {
  const Checker check = check_quantize(args.x, args.q, args.zero_point.has_value());
  const Dims per_row = with_last(args.x.shape, 1);
  check.output("scale", args.scale, DType::kFloat32, per_row);
  if (args.zero_point) check.output("zero_point", *args.zero_point, DType::kInt32, per_row);

  Frame frame(kQuantize, args.x.device, ctx);
  QuantizeProblem problem{frame.rows_input(args.x), frame.rows_output(args.q)};
  problem.scales = static_cast<float*>(frame.dense_output(args.scale));
  if (args.zero_point) {
    problem.zero_points = static_cast<int32_t*>(frame.dense_output(*args.zero_point));
  }
  return frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, quantize)(problem, queue); });
}

size_t size_or_run(const QuantizeStaticArgs& args, const Context* ctx) {
  const Checker check = check_quantize(args.x, args.q, args.zero_point.has_value());
  check_per_row(kQuantize, check, "scale", args.scale, args.x);
  if (args.zero_point) check_per_row(kQuantize, check, "zero_point", *args.zero_point, args.x);

  Frame frame(kQuantize, args.x.device, ctx);
  if (args.q.numel() == 0) return frame.run([](const Queue&) {});
  QuantizeProblem problem{frame.rows_input(args.x), {}};
  problem.given_scale = stage(frame, args.scale);
  if (args.zero_point) problem.given_zero_point = stage(frame, *args.zero_point);
  problem.q = frame.rows_output(args.q);
  return frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, quantize)(problem, queue); });
}

}  // namespace

RABBET_DEFINE_OPERATOR(quantize, QuantizeArgs)
RABBET_DEFINE_OPERATOR(quantize_static, QuantizeStaticArgs)

}  // namespace rabbet::quant
