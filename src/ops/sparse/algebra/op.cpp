// What is done with a matrix once it is built: transpose, product and their gradients, and copies.
#include "ops/sparse/algebra/steps.h"

namespace rabbet::sparse {
namespace {

using namespace detail;

size_t size_or_run(const TransposeArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.BsrMatrix.transpose";
  const Checker check = check_matrix(kOp, args.matrix, {});
  const Grid grid = args.matrix.grid;
  const int64_t room = args.matrix.columns.shape[0];
  if (args.out.grid.rows != grid.cols || args.out.grid.cols != grid.rows) {
    throw ValueError(kOp, "out has grid ", Dims{args.out.grid.rows, args.out.grid.cols},
                     "; expected ", Dims{grid.cols, grid.rows}, ".");
  }
  check_result(kOp, check, args.out, room, args.matrix.values,
               args.matrix.values ? args.matrix.values->transposed().shape : Dims{});
  if (args.source) check.output("source", *args.source, DType::kInt32, {room});

  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Transposition transposition(frame, stage_matrix(frame, args.matrix), args.out, args.source);
  return frame.run([&](const Queue& queue) { transposition.run(queue); });
}

size_t size_or_run(const TransposeBackwardArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.transpose_backward";
  const Checker check(kOp, "grad_out", args.grad_out);
  const int64_t room = check_blocks(kOp, check, "grad_out", args.grad_out, kFloats);
  const int64_t offsets = check_indices(check, "offsets", args.offsets);
  check.range("the length of offsets", offsets, 1, int64_t{INT32_MAX} + 1);
  check.input("source", args.source, DType::kInt32, {room});
  Dims shape = args.grad_out.transposed().shape;
  shape[0] = larger(check_blocks(kOp, check, "grad_values", args.grad_values, kFloats), room);
  check.output("grad_values", args.grad_values, args.grad_out.dtype, shape);

  Frame frame(kOp, args.grad_out.device, ctx);
  const int32_t* first_offset = index_input(frame, args.offsets);
  const int32_t* source = index_input(frame, args.source);
  auto* targets = frame.take<int32_t>(shape[0]);
  const GatherProblem gather{{nullptr, shape[0], nullptr, shape[0]},
                             targets,
                             frame.dense_input(args.grad_out),
                             frame.dense_output(args.grad_values),
                             args.grad_out.dtype,
                             shape[2],
                             shape[1]};
  return frame.run([&](const Queue& queue) {
    RABBET_KERNEL(queue.caps, label_places)({nullptr, room, first_offset + offsets - 1, room},
                                            source, targets, shape[0], queue);
    RABBET_KERNEL(queue.caps, copy_blocks)(gather, true, queue);
  });
}

size_t size_or_run(const MultiplyArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.BsrMatrix.__matmul__";
  const Checker check = check_matrix(kOp, args.matrix, kSparseValues);
  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  check.output("out", args.out, matrix.dtype, check_operand(kOp, check, matrix, "x", args.x));

  const BsrProductProblem problem{matrix, frame.dense_input(args.x), frame.dense_output(args.out),
                                  width_of(args.x),
                                  BsrProductPlan(frame, matrix, width_of(args.x))};
  return frame.run([&](const Queue& queue) {
    if (args.out.numel() > 0) RABBET_KERNEL(queue.caps, multiply)(problem, queue);
  });
}

size_t size_or_run(const MultiplyBackwardArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.multiply_backward";
  const Checker check = check_matrix(kOp, args.matrix, kFloats);
  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  check.input("grad_out", args.grad_out, matrix.dtype,
              check_operand(kOp, check, matrix, "x", args.x));
  if (args.grad_x) check.output("grad_x", *args.grad_x, matrix.dtype, args.x.shape);

  const int64_t width = width_of(args.x);
  const void* x = frame.dense_input(args.x);
  const void* grad_out = frame.dense_input(args.grad_out);
  void* grad_x = optional_output(frame, args.grad_x);
  std::optional<ValuesGradient> for_values;
  std::optional<TransposedProduct> for_x;
  if (args.grad_values) for_values.emplace(kOp, check, frame, matrix, *args.grad_values);
  if (args.grad_x && args.x.numel() > 0) for_x.emplace(frame, matrix, width);
  return frame.run([&](const Queue& queue) {
    if (for_values) for_values->run(grad_out, x, width, false, queue);
    if (for_x) for_x->run(grad_out, grad_x, queue);
  });
}

size_t size_or_run(const DiagonalBlocksArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.BsrMatrix.diagonal_blocks";
  const Checker check = check_matrix(kOp, args.matrix, kSparseValues);
  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  const int64_t rows = matrix.grid_rows;
  check.output("out", args.out, matrix.dtype, {rows, matrix.block_rows, matrix.block_cols});
  auto* blocks = frame.take<int32_t>(rows);
  void* out = frame.dense_output(args.out);
  return frame.run([&](const Queue& queue) {
    RABBET_KERNEL(queue.caps, find_diagonal)(matrix, blocks, queue);
    RABBET_KERNEL(queue.caps, copy_blocks)({{nullptr, rows, nullptr, rows},
                                            blocks,
                                            matrix.values,
                                            out,
                                            matrix.dtype,
                                            matrix.block_rows,
                                            matrix.block_cols},
                                           false, queue);
  });
}

size_t size_or_run(const ToDenseArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.BsrMatrix.to_dense";
  const Checker check = check_matrix(kOp, args.matrix, kSparseValues);
  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  check.output("out", args.out, matrix.dtype,
               {matrix.grid_rows * matrix.block_rows, matrix.grid_cols * matrix.block_cols});
  void* out = frame.dense_output(args.out);
  return frame.run([&](const Queue& queue) {
    if (args.out.numel() > 0) RABBET_KERNEL(queue.caps, to_dense)(matrix, out, queue);
  });
}

}  // namespace

RABBET_DEFINE_OPERATOR(transpose, TransposeArgs)
RABBET_DEFINE_OPERATOR(transpose_backward, TransposeBackwardArgs)
RABBET_DEFINE_OPERATOR(multiply, MultiplyArgs)
RABBET_DEFINE_OPERATOR(multiply_backward, MultiplyBackwardArgs)
RABBET_DEFINE_OPERATOR(diagonal_blocks, DiagonalBlocksArgs)
RABBET_DEFINE_OPERATOR(to_dense, ToDenseArgs)

}  // namespace rabbet::sparse
