#include "core/check.h"
#include "core/frame.h"
#include "ops/quant/product/kernels.h"
#include "ops/quant/scales.h"
#include "product/portable_plan.h"
#include "rabbet/quant.h"

namespace rabbet::quant {
namespace {

using namespace detail;

constexpr DTypeSet kScaledOutputs = DTypeSet(DType::kFloat16) | DType::kBFloat16 | DType::kFloat32;

/// The rows of K, and the columns, that share a block scale.
constexpr int64_t kScaleBlock = BlockScales::kTermColumns;
static_assert(kScaleBlock == kBlockBytes);

/// Whether `scale` has one value for each of n columns, in any of the shapes that users keep those
/// in. `before` is the axes that come first.
bool is_per_column(const TensorView& scale, int64_t n, const Dims& before = {}) {
  const auto ends_in = [&](const Dims& end) {
    Dims shape = before;
    for (const int64_t size : end) shape.push_back(size);
    return scale.shape == shape;
  };
  return ends_in({n}) || ends_in({1, n}) || ends_in({n, 1});
}

void check_per_column(const char* op, const Checker& check, const Scale& scale, int64_t n) {
  const auto* view = std::get_if<TensorView>(&scale);
  if (view == nullptr) return;
  check.input("scale_b", *view, kFloats);
  if (view->numel() != 1 && !is_per_column(*view, n)) {
    throw ValueError(op, "scale_b has shape ", view->shape, ", but b has ", n,
                     " columns; expected one element, (", n, ",), (1, ", n, ") or (", n, ", 1).");
  }
}

/// Whether the scales are block scales, which are then checked. A shape that also fits a scale for
/// each row or column is taken as that, unless the other operand's can only be block scales.
bool check_block_scales(const char* op, const Checker& check, const TensorView& a,
                        const TensorView& b, const TensorView* scale_a, const TensorView* scale_b) {
  const int64_t n = last_size(b.shape);
  const int64_t blocks = ceil_div(last_size(a.shape), kScaleBlock);
  const Dims groups = leading(leading(b.shape));
  const Dims a_shape = with_last(a.shape, blocks);
  Dims b_shape = with_last(leading(b.shape), blocks);
  b_shape.push_back(ceil_div(n, kScaleBlock));
  const bool a_fits = scale_a != nullptr && scale_a->shape == a_shape;
  const bool b_fits = scale_b != nullptr && scale_b->shape == b_shape;
  const bool a_needs_blocks = a_fits && blocks != 1;
  const bool b_is_single = groups.size() == 0 && b_fits && scale_b->numel() == 1;
  const bool b_needs_blocks = b_fits && !b_is_single && !is_per_column(*scale_b, n, groups);
  if (!a_needs_blocks && !b_needs_blocks) return false;

  if (!a_fits || !b_fits) {
    const TensorView* other = a_fits ? scale_b : scale_a;
    const auto refuse = [&](const auto&... found) {
      throw ValueError(op, a_fits ? "scale_a" : "scale_b", " has a scale for each block of ",
                       kScaleBlock, ", but ", a_fits ? "scale_b" : "scale_a", found...,
                       "; expected shape ", a_fits ? b_shape : a_shape,
                       ", since block scales are for both operands or neither.");
    };
    other == nullptr ? refuse(" is a number") : refuse(" has shape ", other->shape);
  }
  if (a.dtype != DType::kFloat8E4M3FN) {
    throw TypeError(op, "a has dtype ", a.dtype, ", but the scales are for blocks of ", kScaleBlock,
                    "; expected float8_e4m3fn, or a scale for each row and column.");
  }
  check.input("scale_a", *scale_a, kFloats);
  check.input("scale_b", *scale_b, kFloats);
  return true;
}

/// `view` itself if `usable` and its elements are aligned, and otherwise a row-major copy.
TensorView in_place_or_dense(Frame& frame, const TensorView& view, bool usable) {
  if (usable && is_aligned(view.data, size_of(view.dtype))) {
    frame.reads(view);
    return view;
  }
  return {const_cast<void*>(frame.dense_input(view)), view.dtype, view.shape, view.device};
}

BlockScales stage_block_scales(Frame& frame, const TensorView& scale_a, const TensorView& scale_b) {
  const int row_axes = scale_a.ndim() - 1;
  const TensorView a =
      in_place_or_dense(frame, scale_a, flat_stride(scale_a, row_axes, 0).has_value());
  const TensorView b = in_place_or_dense(frame, scale_b, true);
  const int k_axis = b.ndim() - 2;
  return {.a = {a.data, a.dtype, a.strides[row_axes]},
          .b = {b.data, b.dtype, b.strides[k_axis]},
          .row_bytes = flat_stride(a, row_axes, 0).value_or(0) * size_of(a.dtype),
          .column_bytes = b.strides[k_axis + 1] * size_of(b.dtype),
          .group_bytes = k_axis > 0 ? b.strides[0] * size_of(b.dtype) : 0};
}

PerIndex<float> stage_bias(Frame& frame, const std::optional<TensorView>& bias) {
  return {bias ? frame.strided_input(*bias) : Strided{}, 0};
}

/// The scales and the bias of a product, in either form.
struct Scaling {
  ScalesAndBias per_index;  ///< With block scales, its own two scales are 1.
  std::optional<BlockScales> blocks;

  Scaling(Frame& frame, const Scale& scale_a, const Scale& scale_b,
          const std::optional<TensorView>& bias, bool by_block)
      : per_index{stage(frame, by_block ? Scale(1.0F) : scale_a),
                  stage(frame, by_block ? Scale(1.0F) : scale_b), stage_bias(frame, bias)} {
    if (by_block)
      blocks =
          stage_block_scales(frame, std::get<TensorView>(scale_a), std::get<TensorView>(scale_b));
  }

  [[nodiscard]] const KernelTraits& float8_traits() const {
    return blocks ? kBlockFloat8Traits : kFloat8Traits;
  }

  void run_float8(const Product& product, const AnyScheduler& scheduler, const Queue& queue) const {
    if (blocks) {
      RABBET_KERNEL(queue.caps, block_float8_product)(product, scheduler, *blocks, {per_index},
                                                      queue);
    } else {
      RABBET_KERNEL(queue.caps, float8_product)(product, scheduler, {per_index}, queue);
    }
  }
};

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

/// Stages a and b. With `may_stay`, b may stay where it is even if it is row-major, or if TMA
/// cannot address its rows. b() is then no use for summing its columns.
class Operands {
 public:
  Operands(Frame& frame, const TensorView& a, const TensorView& b, bool may_stay) {
    const TensorView weight = b.transposed();
    const int64_t m = a.numel() / larger(last_size(a.shape), 1);
    if (const auto in_place = Frame::as_rows(weight, 1); in_place && may_stay) {
      classes_ = row_classes(m, *in_place, frame.caps());
    } else if (const auto across = Frame::as_rows(b, 1); across && may_stay) {
      row_major_b_ = reads_row_major_b(m, *across, frame.caps());
    }
    const int64_t alignment = classes_ > 1 ? 1 : operand_alignment(frame);
    a_ = frame.rows_input(a, alignment);
    b_ = frame.rows_input(row_major_b_ ? b : weight, alignment);
  }

  [[nodiscard]] const Rows& b() const { return b_; }

  Product product(Frame& frame, const KernelTraits& traits, const TensorView& out,
                  const ProductEpilogue auto& epilogue) const {
    return make_product(frame, traits, a_, b_, frame.rows_output(out), epilogue, classes_, nullptr,
                        row_major_b_);
  }

 private:
  Rows a_;
  Rows b_;
  int classes_ = 1;
  bool row_major_b_ = false;
};

size_t size_or_run(const ScaledMmArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.quant.scaled_mm";
  const Checker check(kOp, "a", args.a);
  check_operands(kOp, check, args.a, args.b, kQuantized, args.zero_point.has_value());
  const int64_t n = args.b.shape[1];
  const bool by_block =
      check_block_scales(kOp, check, args.a, args.b, std::get_if<TensorView>(&args.scale_a),
                         std::get_if<TensorView>(&args.scale_b));
  if (!by_block) {
    check_per_row(kOp, check, "scale_a", args.scale_a, args.a);
    check_per_column(kOp, check, args.scale_b, n);
  }
  if (args.bias) check.input("bias", *args.bias, kFloats, {n});
  if (args.zero_point) check_per_row(kOp, check, "zero_point", *args.zero_point, args.a);
  if (args.b_colsum) check.input("b_colsum", *args.b_colsum, DType::kInt32, {n});
  check.output("out", args.out, kScaledOutputs, with_last(args.a.shape, n));

  Frame frame(kOp, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  // Of a b that stays where it is, bytes past K are multiplied by zeros, and a float8 NaN there
  // would spread.
  const bool is_int8 = args.a.dtype == DType::kInt8;
  const Operands operands(frame, args.a, args.b, is_int8 && (!args.zero_point || args.b_colsum));
  const Scaling scaling(frame, args.scale_a, args.scale_b, args.bias, by_block);
  if (!is_int8) {
    const Product product =
        operands.product(frame, scaling.float8_traits(), args.out, Float8Epilogue{});
    return frame.run([&](const Queue& queue) { scaling.run_float8(product, AllTiles{}, queue); });
  }

  // The correction reads the zero points and the sums of b from memory, so a launch before the
  // product supplies whichever the caller did not.
  Int8Epilogue epilogue{scaling.per_index};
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
      RABBET_KERNEL_IN(INT8, queue.caps, int8_row_sums)(missing, queue);
    }
    RABBET_KERNEL_IN(INT8, queue.caps, int8_product)(product, AllTiles{}, epilogue, queue);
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
    RABBET_KERNEL_IN(INT8, queue.caps, int8_product)(product, AllTiles{}, epilogue, queue);
  });
}

constexpr const char* kGrouped = "rabbet.quant.grouped_scaled_mm";

/// Returns whether the scales are block scales.
bool check_grouped(const GroupedScaledMmArgs& args) {
  const Checker check(kGrouped, "a", args.a);
  check.input("a", args.a, kQuantized);
  check.input("b", args.b, args.a.dtype);
  check.axes("a", args.a, 2, 2, "(M, K)");
  check.axes("b", args.b, 3, 3, "(G, K, N)");
  const int64_t m = args.a.shape[0];
  const int64_t k = args.a.shape[1];
  const int64_t groups = args.b.shape[0];
  const int64_t n = args.b.shape[2];
  if (args.b.shape[1] != k) {
    throw ValueError(kGrouped, "b has shape ", args.b.shape, ", but a has K = ", k,
                     " columns; expected (G, ", k,
                     ", N), which is weights.mT for weights of shape (G, N, K).");
  }
  check.range("K, the columns of a,", k, 0, kMaxK);
  check.range("M, the rows of a,", m, 0, kMaxGroupedRows);
  check.range("G, the first axis of b,", groups, 1, kMaxGroups);
  check.input("offsets", args.offsets, DTypeSet(DType::kInt32) | DType::kInt64, {groups});

  const bool by_block =
      check_block_scales(kGrouped, check, args.a, args.b, &args.scale_a, &args.scale_b);
  if (!by_block) {
    check_per_row(kGrouped, check, "scale_a", Scale(args.scale_a), args.a);
    check.input("scale_b", args.scale_b, kFloats);
    if (!is_per_column(args.scale_b, n, {groups})) {
      throw ValueError(kGrouped, "scale_b has shape ", args.scale_b.shape, ", but b has ", groups,
                       " groups of ", n, " columns; expected ", Dims({groups, n}),
                       ", or for block scales ",
                       Dims({groups, ceil_div(k, kScaleBlock), ceil_div(n, kScaleBlock)}), ".");
    }
  }
  if (args.bias) check.input("bias", *args.bias, kFloats, {groups, n});
  check.output("out", args.out, kScaledOutputs, {m, n});
  return by_block;
}

/// Returns the first group's rows of b, and fills in how far on the next group's lie. That can be
/// further than N, so that a slice of each group's weights needs no copy.
Rows stage_groups(Frame& frame, const TensorView& b, GroupTiles& tiles) {
  const int64_t alignment = operand_alignment(frame);
  TensorView weights = b;
  std::swap(weights.shape[1], weights.shape[2]);
  std::swap(weights.strides[1], weights.strides[2]);
  TensorView first = weights;
  first.shape[0] = 1;
  const auto in_place = Frame::as_rows(first, alignment);
  if (in_place && b.numel() > 0 && b.strides[0] >= 0 && b.strides[0] % in_place->pitch_bytes == 0) {
    frame.reads(b);
    tiles.b_rows_apart = b.strides[0] / in_place->pitch_bytes;
    return *in_place;
  }
  Rows rows = frame.rows_input(weights, alignment);
  rows.count = tiles.b_rows_apart = weights.shape[1];
  return rows;
}

size_t size_or_run(const GroupedScaledMmArgs& args, const Context* ctx) {
  const bool by_block = check_grouped(args);
  Frame frame(kGrouped, args.a.device, ctx);
  if (args.out.numel() == 0) return frame.run([](const Queue&) {});
  GroupTiles tiles{frame.strided_input(args.offsets), static_cast<int>(args.b.shape[0]), 0,
                   nullptr};
  const Rows a = frame.rows_input(args.a, operand_alignment(frame));
  const Rows b = stage_groups(frame, args.b, tiles);
  const Scaling scaling(frame, args.scale_a, args.scale_b, args.bias, by_block);
  const bool is_int8 = a.dtype == DType::kInt8;
  // The two epilogues have the same terms, which is all that the plan asks of one.
  const Product product = make_product(frame, is_int8 ? kInt8Traits : scaling.float8_traits(), a, b,
                                       frame.rows_output(args.out), Float8Epilogue{}, 1, &tiles);
  // The Hopper kernel keeps the table in shared memory.
  if (product.plan.path != ProductPath::kHopper)
    tiles.table = frame.take<int32_t>(GroupTiles::table_size(tiles.groups));
  return frame.run([&](const Queue& queue) {
    if (!is_int8) return scaling.run_float8(product, tiles, queue);
    RABBET_KERNEL_IN(INT8, queue.caps, int8_product)(product, tiles, {scaling.per_index}, queue);
  });
}

}  // namespace

RABBET_DEFINE_OPERATOR(scaled_mm, ScaledMmArgs)
RABBET_DEFINE_OPERATOR(grouped_scaled_mm, GroupedScaledMmArgs)
RABBET_DEFINE_OPERATOR(int_mm, IntMmArgs)

}  // namespace rabbet::quant
