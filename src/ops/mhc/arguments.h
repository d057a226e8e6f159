// Checks one call's arrays and stages them, in the same step.
#pragma once

#include <cfloat>

#include "core/check.h"
#include "core/frame.h"
#include "ops/mhc/shape.h"

namespace rabbet::detail {

/// The shape with `dropped` axes taken off its end, and then `added` put on.
inline Dims with_ending(const Dims& shape, int dropped, std::initializer_list<int64_t> added) {
  Dims result(std::span(shape.begin(), larger(shape.size() - dropped, 0)));
  for (const int64_t size : added) result.push_back(size);
  return result;
}

/// Stage all inputs before the first output, so that the frame can keep the outputs apart from
/// them.
class MhcArguments {
 public:
  MhcArguments(const char* op, const char* first_name, const TensorView& first, const Context* ctx)
      : op(op), check(op, first_name, first), frame(op, first.device, ctx) {
    check.input(first_name, first, kFloats);
  }

  /// Returns a dense array. It is aligned to a piece if `aligned` asks for that, or if its rows are
  /// whole pieces: the choice of kernel, and so the rounding of the result, must not depend on an
  /// address.
  void* input(const char* name, const TensorView& view, DTypeSet dtypes, const Dims& shape,
              bool aligned = false) {
    check.input(name, view, dtypes, shape);
    if (!only_misaligned(view, aligned)) return const_cast<void*>(frame.dense_input(view));
    return frame.rows_input({view.data, view.dtype, {view.numel()}, view.device}, kPieceBytes).data;
  }

  /// Returns an array that is laid out as input() promises.
  void* output(const char* name, const TensorView& view, DTypeSet dtypes, const Dims& shape,
               bool aligned = false) {
    check.output(name, view, dtypes, shape);
    // Calling the array an input as well makes the frame stage it, and its scratch is aligned.
    if (only_misaligned(view, aligned)) frame.reads(view);
    return frame.dense_output(view);
  }

  AnyFloats parameter(const char* name, const TensorView& view, DType dtype, const Dims& shape) {
    return {input(name, view, DTypeSet(DType::kFloat32) | dtype, shape), view.dtype};
  }

  AnyFloats gradient(const char* name, const TensorView& view, const TensorView& of) {
    return {output(name, view, of.dtype, of.shape), of.dtype};
  }

  /// Takes room for `count` numbers of the type that sums are formed in.
  void* scratch(const MhcShape& shape, int64_t count) {
    if (shape.dtype == DType::kFloat64) return frame.take<double>(count);
    return frame.take<float>(count);
  }

  [[nodiscard]] int rounds(int64_t iters) const {
    check.range("iters", iters, 1, INT32_MAX);
    return static_cast<int>(iters);
  }

  [[nodiscard]] double offset(const char* name, double value) const {
    if (!(value >= 0 && value <= FLT_MAX)) {
      throw ValueError(op, name, " is ", value, "; expected a finite number of 0 or more.");
    }
    return value;
  }

  const char* op;
  Checker check;
  Frame frame;

 private:
  static bool only_misaligned(const TensorView& view, bool aligned) {
    return view.numel() > 0 && is_row_major(view) && !is_aligned(view.data, kPieceBytes) &&
           (aligned || last_size(view.shape) * size_of(view.dtype) % kPieceBytes == 0);
  }
};

/// The product of all sizes but the last `dropped`.
inline int64_t count_tokens(const Dims& shape, int dropped) {
  int64_t tokens = 1;
  for (int axis = 0; axis + dropped < shape.size(); ++axis) tokens *= shape[axis];
  return tokens;
}

}  // namespace rabbet::detail
