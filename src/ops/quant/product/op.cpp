#include "core/check.h"
#include "core/frame.h"
#include "ops/quant/product/kernels.h"
#include "ops/quant/scales.h"
#include "rabbet/quant.h"

namespace rabbet::quant {
namespace {

using namespace detail;

constexpr DTypeSet kScaledOutputs = DTypeSet(DType::kFloat16) | DType::kBFloat16 | DType::kFloat32;

void check_per_column(const char* op, const Checker& check, const Scale& scale, int64_t n) {
  const auto* view = std::get_if<TensorView>(&scale);
  if (view == nullptr) return;
  check.input("scale_b", *view, kFloats);
  const Dims& shape = view->shape;
  if (view->numel() != 1 && shape != Dims{n} && shape != Dims{1, n} && shape != Dims{n, 1}) {
    throw ValueError(op, "scale_b has shape ", shape, ", but b has ", n,
                     " columns; expected one element, (", n, ",), (1, ", n, ") or (", n, ", 1).");
  }
}

void check_operands(const char* op, const Checker& check, const TensorView& a, const TensorView& b,
                    DTypeSet dtypes, bool has_zero_point) {
  check.input("a", a, dtypes);
  check.input("b", b, a.dtype);
  check_symmetric(op, a.dtype, has_zero_point);
  const int64_t k = check_factors(op, a, b);
  const int64_t most = has_zero_point ? kMaxKWithZeroPoint : kMaxK;
  if (k > most) {
    throw ValueError(op, "a has K = ", k, " columns; expected at most ", most,
                     has_zero_point ? " with a zero point" : "",
                     ", so that an int8 sum fits int32.");
  }
}

/// Stages a and b. With `may_shift`, rows of b that TMA cannot address may stay where they are.
class Operands {
 public:
  Operands(Frame& frame, const TensorView& a, const TensorView& b, bool may_shift) {
    const TensorView weight = b.transposed();
    const int64_t m = a.numel() / larger(last_size(a.shape), 1);
    if (const auto in_place = Frame::as_rows(weight, 1); in_place && may_shift) {
      classes_ = row_classes(m, *in_place, frame.caps());
    }
    const int64_t alignment = classes_ > 1 ? 1 : operand_alignment(frame);
    a_ = frame.rows_input(a, alignment);
    b_ = frame.rows_input(weight, alignment);
  }

  [[nodiscard]] const Rows& b() const { return b_; }

  Product product(Frame& frame, const KernelTraits& traits, const TensorView& out,
                  const ProductEpilogue auto& epilogue) const {
    return make_product(frame, traits, a_, b_, frame.rows_output(out), epilogue, classes_);
  }

 private:
  Rows a_;
  Rows b_;
  int classes_ = 1;
};

size_t size_or_run(const ScaledMmArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.quant.scaled_mm";
  const Checker check(kOp, "a", args.a);
  check_operands(kOp, check, args.a, args.b, kQuantized, args.zero_point.has_value());
  const int64_t n = args.b.shape[1];
  check_per_row(kOp, check, "scale_a", args.scale_a, args.a);
  check_per_column(kOp, check, args.scale_b, n);
  if (args.bias) check.input("bias", *args.bias, kFloats, {n});
  if (args.zero_point) check_per_row(kOp, check, "zero_point", *args.zero_point, args.a);
  if (args.b_colsum) check.input("b_colsum", *args.b_colsum, DType::kInt32, {n});
  check.output("out", args.out, kScaledOutputs, with_last(args.a.shape, n));

  Frame frame(kOp, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  // Shifted rows are multiplied by zeros past their ends, and a float8 NaN there would spread.
  const bool is_int8 = args.a.dtype == DType::kInt8;
  const Operands operands(frame, args.a, args.b, is_int8 && (!args.zero_point || args.b_colsum));
  const ScalesAndBias scales{stage(frame, args.scale_a),
                             stage(frame, args.scale_b),
                             {args.bias ? frame.strided_input(*args.bias) : Strided{}, 0}};
  if (!is_int8) {
    const Float8Epilogue epilogue{scales};
    const Product product = operands.product(frame, kFloat8Traits, args.out, epilogue);
    return frame.run([&](const Queue& queue) {
      RABBET_KERNEL(queue.caps, float8_product)(product, epilogue, queue);
    });
  }

  // The correction reads the zero points and the sums of b from memory, so a launch before the
  // product supplies whichever the caller did not.
  Int8Epilogue epilogue{scales};
  RowSumsProblem missing{operands.b(), nullptr, nullptr, 0};
  if (args.zero_point) {
    auto& [zero_points, column_sums] = epilogue.correction;
    if (const auto* view = std::get_if<TensorView>(&*args.zero_point)) {
      zero_points = frame.strided_input(*view);
    } else {
      missing.constant = frame.take<int32_t>(1);
      missing.value = std::get<int32_t>(*args.zero_point);
      zero_points = {missing.constant, DType::kInt32, 0};
    }
    if (!args.b_colsum) missing.sums = frame.take<int32_t>(n);
    column_sums = args.b_colsum ? frame.strided_input(*args.b_colsum)
                                : Strided{missing.sums, DType::kInt32, 1};
  }
  const Product product = operands.product(frame, kInt8Traits, args.out, epilogue);

  return frame.run([&](const Queue& queue) {
    if (missing.sums == nullptr) missing.b.count = 0;
    if (missing.sums != nullptr || missing.constant != nullptr) {
      RABBET_KERNEL(queue.caps, int8_row_sums)(missing, queue);
    }
    RABBET_KERNEL(queue.caps, int8_product)(product, epilogue, queue);
  });
}

size_t size_or_run(const IntMmArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.quant.int_mm";
  const Checker check(kOp, "a", args.a);
  check_operands(kOp, check, args.a, args.b, DType::kInt8, false);
  check.output("out", args.out, DType::kInt32, with_last(args.a.shape, args.b.shape[1]));

  Frame frame(kOp, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  const Int8Epilogue epilogue{};
  const Product product =
      Operands(frame, args.a, args.b, true).product(frame, kInt8Traits, args.out, epilogue);
  return frame.run([&](const Queue& queue) {
    RABBET_KERNEL(queue.caps, int8_product)(product, epilogue, queue);
  });
}

}  // namespace

RABBET_DEFINE_OPERATOR(scaled_mm, ScaledMmArgs)
RABBET_DEFINE_OPERATOR(int_mm, IntMmArgs)

}  // namespace rabbet::quant
