#include <cstring>

#include "core/check.h"
#include "core/frame.h"
#include "ops/bits/product/kernels.h"
#include "rabbet/bits.h"

namespace rabbet::bits {
namespace {

using namespace detail;

/// The bits of `value` in a signed integer or float dtype.
uint64_t bits_of(float value, DType dtype) {
  uint64_t bits = 0;
  visit<int8_t, int16_t, int32_t, int64_t, Float16, BFloat16, float, double>(
      dtype, [&]<class T>(T) {
        const auto converted = static_cast<T>(value);
        std::memcpy(&bits, &converted, sizeof(T));
      });
  return bits;
}

SignRule sign_rule(DType dtype, int64_t zero) {
  const uint64_t sign = uint64_t{1} << (8 * size_of(dtype) - 1);
  const uint64_t first = zero > 0 ? 0 : 1;
  if (kFloats.contains(dtype)) {
    const uint64_t infinity = bits_of(__builtin_inff(), dtype);
    return {first, infinity, zero > 0 ? sign : infinity};
  }
  const uint64_t last = kSignedIntegers.contains(dtype) ? sign - 1 : sign | (sign - 1);
  return {first, last, last};
}

void check_zero(const char* op, int64_t zero) {
  if (zero != -1 && zero != 1) throw ValueError(op, "zero is ", zero, "; expected -1 or +1.");
}

void check_bits_fit(const char* op, int64_t k, const char* name, const TensorView& codes) {
  const int64_t bytes = last_size(codes.shape);
  if (k < 0 || k / 8 + (k % 8 != 0 ? 1 : 0) != bytes) {
    throw ValueError(op, "k is ", k, ", but the rows of ", name, " have ", bytes,
                     " bytes; expected ", larger(8 * bytes - 7, 0), " to ", 8 * bytes, ".");
  }
}

void check_row_bits(const char* op, int64_t bits) {
  if (bits > kMaxBits) {
    throw ValueError(op, "the rows of a have ", bits, " bits; expected at most ", kMaxBits, ".");
  }
}

/// Everything of a PackProblem but its output.
PackProblem stage_signs(Frame& frame, const TensorView& x, int64_t zero, BitOrder bitorder) {
  const bool transposed =
      x.ndim() == 2 && x.shape[0] > 1 && x.shape[1] > 1 && x.strides[0] == 1 && x.strides[1] != 1;
  return {.x = frame.rows_input(transposed ? x.transposed() : x),
          .transposed = transposed,
          .out = {},
          .rule = sign_rule(x.dtype, zero),
          .big_endian = bitorder == BitOrder::kBig};
}

/// The product of two sets of codes, of which an epilogue sees offset + factor * hamming(a, b).
class Distances {
 public:
  Distances(Frame& frame, const Rows& a, const Rows& b, int64_t offset, int32_t factor,
            bool is_thin = false)
      : frame_(frame),
        is_thin_(is_thin),
        a_(a),
        b_(b),
        distance_{static_cast<int32_t>(offset), factor, factor, nullptr, nullptr} {
    if (!frame.caps().cuda || is_thin) return;
    distance_.sum_factor = -2 * factor;
    distance_.a_popcounts = frame.take<int32_t>(a.count);
    distance_.b_popcounts = frame.take<int32_t>(b.count);
  }

  void as_numbers(const TensorView& out, const Strided& scale = {}, const Strided& bias = {},
                  bool is_scaled = false) {
    if (is_scaled || !kUnscaledOutputs.contains(out.dtype)) {
      choose(ScaledDotEpilogue{distance_, {scale, 1}, {bias, 0}}, out);
    } else {
      choose(distance_, out);
    }
  }

  void as_bits(const TensorView& out, const Strided& threshold, const Strided& flip) {
    choose(ThresholdEpilogue{distance_, {threshold, 0}, {flip, 0}}, out);
  }

  void operator()(const Queue& queue) const {
#ifdef RABBET_WITH_CUDA
    if (is_thin_) return gpu::thin_bit_product(product_, epilogue_, queue);
#endif
    RABBET_KERNEL_IN(POPCOUNT, queue.caps, bit_product)(product_, epilogue_, queue);
  }

 private:
  static constexpr DTypeSet kUnscaledOutputs =
      DTypeSet(DType::kInt16) | DType::kInt32 | DType::kFloat32;

  template <class Epilogue>
  void choose(const Epilogue& epilogue, const TensorView& out) {
    epilogue_ = epilogue;
    const Rows rows = frame_.rows_output(out);
    product_ = is_thin_ ? Product{a_, b_, rows, {}, {}}
                        : make_product(frame_, kBitTraits, a_, b_, rows, epilogue);
  }

  Frame& frame_;
  bool is_thin_;
  Rows a_;
  Rows b_;
  DistanceEpilogue distance_;
  Product product_ = {};
  BitEpilogue epilogue_;
};

Checker check_codes(const char* op, const TensorView& a, const TensorView& b) {
  const Checker check(op, "a", a);
  check.input("a", a, DType::kUInt8);
  check.input("b", b, DType::kUInt8);
  check.axes("a", a, 2, kMaxDims, "(..., M, B)");
  const int64_t bytes = last_size(a.shape);
  if (b.ndim() != 2 || b.shape[1] != bytes) {
    throw ValueError(op, "b has shape ", b.shape, ", but the rows of a have ", bytes,
                     " bytes; expected (N, ", bytes, ").");
  }
  check_row_bits(op, 8 * smaller(bytes, INT64_MAX / 8));
  return check;
}

/// Whether a GPU should do without its tensor cores. The longer operand must have a row for most
/// of its warps.
bool is_thin(const Frame& frame, const TensorView& out) {
  const int64_t n = last_size(out.shape);
  const int64_t m = out.numel() / n;
  return frame.caps().cuda && smaller(m, n) <= kMostThinRows &&
         larger(m, n) >= int64_t{32} * frame.caps().sm_count;
}

Distances stage_codes(Frame& frame, const TensorView& a, const TensorView& b, int64_t offset,
                      int32_t factor, bool thin) {
  const int64_t alignment = thin ? 1 : operand_alignment(frame);
  const Rows a_rows = frame.rows_input(a, alignment);
  const Rows b_rows = frame.rows_input(b, alignment);
  return {frame, a_rows, b_rows, offset, factor, thin};
}

void check_epilogue(const char* op, const Checker& check, const MatmulPackedArgs& args) {
  const int64_t n = args.b.shape[0];
  if (args.flip && !args.threshold) {
    throw ValueError(op, "flip is given without threshold; expected both, or threshold alone.");
  }
  for (const auto& [name, view] : {std::pair{"scale", &args.scale}, {"bias", &args.bias}}) {
    if (!*view) continue;
    if (args.threshold) {
      throw ValueError(
          op, name, " is given with threshold; expected one of them: fold it into the threshold.");
    }
    if (!kFloats.contains(args.out.dtype)) {
      throw ValueError(op, name, " is given, but the result is ", args.out.dtype,
                       "; expected a float out_dtype.");
    }
    check.input(name, **view, kFloats, {n});
  }
  if (args.threshold) {
    check.input("threshold", *args.threshold, DType::kInt32, {n});
    if (args.flip) check.input("flip", *args.flip, DType::kBool, {n});
    return check.output("out", args.out, DType::kUInt8, with_last(args.a.shape, ceil_div(n, 8)));
  }
  check.output("out", args.out, kFloats | DType::kInt16 | DType::kInt32,
               with_last(args.a.shape, n));
  if (args.out.dtype == DType::kInt16 && args.k > INT16_MAX) {
    throw ValueError(op, "k is ", args.k, "; expected at most ", INT16_MAX,
                     " for an int16 result.");
  }
}

size_t size_or_run(const PackArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.bits.pack";
  const Checker check(kOp, "x", args.x);
  check.input("x", args.x, kSignedIntegers | kUnsignedIntegers | kFloats | DType::kBool);
  check.axes("x", args.x, 1, kMaxDims, "(..., K)");
  check_zero(kOp, args.zero);
  check.output("out", args.out, DType::kUInt8,
               with_last(args.x.shape, ceil_div(last_size(args.x.shape), 8)));

  Frame frame(kOp, args.x.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  PackProblem problem = stage_signs(frame, args.x, args.zero, args.bitorder);
  problem.out = frame.rows_output(args.out);
  return frame.run([&](const Queue& queue) { RABBET_KERNEL(queue.caps, pack)(problem, queue); });
}

size_t size_or_run(const UnpackArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.bits.unpack";
  const Checker check(kOp, "packed", args.packed);
  check.input("packed", args.packed, DType::kUInt8);
  check.axes("packed", args.packed, 1, kMaxDims, "(..., B)");
  const int64_t k = last_size(args.out.shape);
  check_bits_fit(kOp, k, "packed", args.packed);
  check.output("out", args.out, kSignedIntegers | kFloats, with_last(args.packed.shape, k));

  Frame frame(kOp, args.packed.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  const UnpackProblem problem{frame.rows_input(args.packed), frame.rows_output(args.out),
                              bits_of(1, args.out.dtype), bits_of(-1, args.out.dtype),
                              args.bitorder == BitOrder::kBig};
  return frame.run([&](const Queue& queue) { RABBET_KERNEL(queue.caps, unpack)(problem, queue); });
}

size_t size_or_run(const MatmulArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.bits.matmul";
  const Checker check(kOp, "a", args.a);
  check.input("a", args.a, kFloats);
  check.input("b", args.b, kFloats);
  const int64_t k = check_factors(kOp, args.a, args.b);
  check_row_bits(kOp, k);
  check_zero(kOp, args.zero);
  const int64_t n = args.b.shape[1];
  check.output("out", args.out, args.a.dtype, with_last(args.a.shape, n));

  Frame frame(kOp, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  PackProblem a = stage_signs(frame, args.a, args.zero, BitOrder::kLittle);
  PackProblem b = stage_signs(frame, args.b.transposed(), args.zero, BitOrder::kLittle);
  a.out = frame.take_rows(DType::kUInt8, args.out.numel() / n, ceil_div(k, 8), 16);
  b.out = frame.take_rows(DType::kUInt8, n, ceil_div(k, 8), 16);
  Distances distances(frame, a.out, b.out, k, -2);
  distances.as_numbers(args.out);
  return frame.run([&](const Queue& queue) {
    if (k > 0) {
      RABBET_KERNEL(queue.caps, pack)(a, queue);
      RABBET_KERNEL(queue.caps, pack)(b, queue);
    }
    distances(queue);
  });
}

size_t size_or_run(const MatmulPackedArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.bits.matmul_packed";
  const Checker check = check_codes(kOp, args.a, args.b);
  check_bits_fit(kOp, args.k, "a", args.a);
  check_epilogue(kOp, check, args);

  Frame frame(kOp, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  Distances distances =
      stage_codes(frame, args.a, args.b, args.k, -2, !args.threshold && is_thin(frame, args.out));
  const auto stage = [&](const std::optional<TensorView>& view) {
    return view ? frame.strided_input(*view) : Strided{};
  };
  if (args.threshold) {
    const Strided threshold = stage(args.threshold);
    distances.as_bits(args.out, threshold, stage(args.flip));
  } else {
    const Strided scale = stage(args.scale);
    distances.as_numbers(args.out, scale, stage(args.bias), args.scale || args.bias);
  }
  return frame.run(distances);
}

size_t size_or_run(const HammingArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.bits.hamming";
  const Checker check = check_codes(kOp, args.a, args.b);
  check.output("out", args.out, DType::kInt32, with_last(args.a.shape, args.b.shape[0]));

  Frame frame(kOp, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  Distances distances = stage_codes(frame, args.a, args.b, 0, 1, is_thin(frame, args.out));
  distances.as_numbers(args.out);
  return frame.run(distances);
}

}  // namespace

RABBET_DEFINE_OPERATOR(pack, PackArgs)
RABBET_DEFINE_OPERATOR(unpack, UnpackArgs)
RABBET_DEFINE_OPERATOR(matmul, MatmulArgs)
RABBET_DEFINE_OPERATOR(matmul_packed, MatmulPackedArgs)
RABBET_DEFINE_OPERATOR(hamming, HammingArgs)

}  // namespace rabbet::bits
