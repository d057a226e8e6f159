#include "ops/sparse/operands.h"

#include "cuda/device.h"

namespace rabbet::detail {

void check_grid(const Checker& check, sparse::Grid grid) {
  check.range("grid[0]", grid.rows, 0, INT32_MAX);
  check.range("grid[1]", grid.cols, 0, INT32_MAX);
}

int64_t check_indices(const Checker& check, const char* name, const TensorView& view,
                      DTypeSet dtypes) {
  check.input(name, view, dtypes);
  check.axes(name, view, 1, 1, "(n,)");
  return view.shape[0];
}

int64_t check_blocks(const char* op, const Checker& check, const char* name, const TensorView& view,
                     DTypeSet dtypes) {
  check.input(name, view, dtypes);
  if (view.ndim() != 3 || view.shape[1] == 0 || view.shape[2] == 0) {
    throw ValueError(op, name, " has shape ", view.shape,
                     "; expected (room, br, bc) with br and bc at least 1.");
  }
  check.range("the number of blocks", view.shape[0], 0, INT32_MAX);
  check.range("the size of a block", view.shape[1] * view.shape[2], 1, INT32_MAX / 4);
  return view.shape[0];
}

Checker check_matrix(const char* op, const sparse::BsrView& matrix,
                     std::optional<DTypeSet> dtypes) {
  const Checker check(op, "the matrix", matrix.offsets);
  check_grid(check, matrix.grid);
  check.input("offsets", matrix.offsets, DType::kInt32, {matrix.grid.rows + 1});
  const int64_t room = check_indices(check, "columns", matrix.columns);
  check.range("the length of columns", room, 0, INT32_MAX);
  if (const auto& values = matrix.values) {
    check_blocks(op, check, "values", *values, dtypes.value_or(kSparseValues));
    check.input("values", *values, values->dtype, {room, values->shape[1], values->shape[2]});
  } else if (dtypes) {
    throw ValueError(op, "the matrix is a structure alone; expected one built with values.");
  }
  return check;
}

Checker check_matrices(const char* op, const sparse::BsrView& a, const sparse::BsrView& b,
                       DTypeSet dtypes) {
  const Checker check = check_matrix(op, a, dtypes);
  if (a.values && b.values) check.input("the other matrix", *b.values, a.values->dtype);
  check_matrix(op, b, dtypes);
  return check;
}

Checker check_square_matrix(const char* op, const sparse::BsrView& matrix) {
  const Checker check = check_matrix(op, matrix, DTypeSet(DType::kFloat32) | DType::kFloat64);
  const Dims blocks = matrix.values.value_or(TensorView()).shape;
  if (matrix.grid.rows != matrix.grid.cols || blocks[1] != blocks[2]) {
    throw ValueError(op, "the matrix has grid ", Dims{matrix.grid.rows, matrix.grid.cols},
                     " and blocks ", Dims{blocks[1], blocks[2]}, "; expected both to be square.");
  }
  return check;
}

void refuse_capture(const char* op, const char* work, const Context* ctx) {
  if (ctx == nullptr || !ctx->device.is_cuda() || ctx->stream == nullptr) return;
  const gpu::DeviceGuard guard(ctx->device);
  if (gpu::is_capturing(ctx->stream)) {
    throw ValueError(op, "the stream is being captured, but ", work,
                     " waits for the device; expected a call outside the graph.");
  }
}

void check_result(const char* op, const Checker& check, const sparse::BsrView& out, int64_t room,
                  const std::optional<TensorView>& like, const Dims& values_shape) {
  check.output("out.offsets", out.offsets, DType::kInt32, {out.grid.rows + 1});
  check.output("out.columns", out.columns, DType::kInt32, {room});
  if (out.values.has_value() != like.has_value()) {
    throw ValueError(op, "out has ", like ? "no " : "", "values; expected ",
                     like ? "room for them." : "a structure alone.");
  }
  if (out.values && like) check.output("out.values", *out.values, like->dtype, values_shape);
}

Dims check_operand(const char* op, const Checker& check, const Bsr& matrix, const char* name,
                   const TensorView& x) {
  const int64_t columns = matrix.grid_cols * matrix.block_cols;
  check.input(name, x, matrix.dtype);
  if (x.ndim() < 1 || x.ndim() > 2 || x.shape[0] != columns) {
    throw ValueError(op, name, " has shape ", x.shape, ", but the matrix has ", columns,
                     " columns; expected (", columns, ",) or (", columns, ", r).");
  }
  Dims shape = x.shape;
  shape[0] = matrix.grid_rows * matrix.block_rows;
  return shape;
}

Bsr stage_matrix(Frame& frame, const sparse::BsrView& matrix) {
  Bsr bsr{matrix.grid.rows, matrix.grid.cols, matrix.columns.shape[0],
          index_input(frame, matrix.offsets), index_input(frame, matrix.columns)};
  if (matrix.values) {
    bsr.values = frame.dense_input(*matrix.values);
    bsr.dtype = matrix.values->dtype;
    bsr.block_rows = matrix.values->shape[1];
    bsr.block_cols = matrix.values->shape[2];
  }
  return bsr;
}

}  // namespace rabbet::detail
