#include "ops/sparse/algebra/steps.h"

namespace rabbet::detail {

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
