#include "ops/sparse/operands.h"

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

// The blocks are triplets with their rows and columns swapped, and no repeats.
Transposition::Transposition(Frame& frame, const Bsr& matrix,
                             const std::optional<sparse::BsrView>& out,
                             const std::optional<TensorView>& source)
    : matrix_(matrix),
      rows_(frame.take<int32_t>(matrix.room)),
      structure_{
          {{matrix.columns, DType::kInt32, 1},
           {rows_, DType::kInt32, 1},
           matrix.room,
           matrix.grid_cols,
           matrix.grid_rows,
           0},
          StructureScratch(frame, matrix.room, matrix.grid_cols),
          out ? index_output(frame, out->offsets) : frame.take<int32_t>(matrix.grid_cols + 1),
          out ? index_output(frame, out->columns) : frame.take<int32_t>(matrix.room),
          frame.take<int32_t>(matrix.room + 1),
          index_output(frame, source, matrix.room),
          nullptr,
          nullptr} {
  structure_.sorted_columns = structure_.columns;
  const int64_t size = matrix.block_rows * matrix.block_cols;
  values_ = out ? optional_output(frame, out->values)
                : frame.take_rows(matrix.dtype, matrix.room, size, 1).data;
}

void Transposition::run(const Queue& queue) const {
  const int32_t* block_count = matrix_.offsets + matrix_.grid_rows;
  StructureProblem structure = structure_;
  structure.triplets.device_count = {block_count, DType::kInt32, 0};
  RABBET_KERNEL(queue.caps, transpose_structure)(matrix_, rows_, structure, queue);
  if (matrix_.values == nullptr) return;
  RABBET_KERNEL(queue.caps, copy_blocks)({{nullptr, matrix_.room, block_count, matrix_.room},
                                          structure.sources,
                                          matrix_.values,
                                          values_,
                                          matrix_.dtype,
                                          matrix_.block_rows,
                                          matrix_.block_cols},
                                         true, queue);
}

Bsr Transposition::result() const {
  return {matrix_.grid_cols,  matrix_.grid_rows,  matrix_.room,
          structure_.offsets, structure_.columns, values_,
          matrix_.dtype,      matrix_.block_cols, matrix_.block_rows};
}

void TransposedProduct::run(const void* x, void* out, const Queue& queue) const {
  transposition_.run(queue);
  RABBET_KERNEL(queue.caps, multiply)({transposition_.result(), x, out, width_, plan_}, queue);
}

ValuesGradient::ValuesGradient(const char* op, const Checker& check, Frame& frame,
                               const Bsr& matrix, const TensorView& grad_values)
    : matrix_(matrix),
      rows_(frame.take<int32_t>(matrix.room)),
      out_room_(larger(check_blocks(op, check, "grad_values", grad_values, kFloats), matrix.room)) {
  check.output("grad_values", grad_values, matrix.dtype,
               {out_room_, matrix.block_rows, matrix.block_cols});
  out_ = frame.dense_output(grad_values);
}

void ValuesGradient::run(const void* left, const void* right, int64_t width, bool negates,
                         const Queue& queue) const {
  RABBET_KERNEL(queue.caps, label_items)(rows_of(matrix_), rows_, queue);
  RABBET_KERNEL(queue.caps, outer_blocks)(
      {matrix_, rows_, left, right, width, negates, out_, out_room_}, queue);
}

}  // namespace rabbet::detail
