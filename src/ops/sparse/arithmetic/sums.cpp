// Sums and multiples of matrices: checks and staging.
#include "ops/sparse/arithmetic/sums.h"

#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/operands.h"
#include "rabbet/sparse_algebra.h"

namespace rabbet::sparse {
namespace {

using namespace detail;

const char* name_of_sum(bool subtracts) {
  return subtracts ? "rabbet.sparse.BsrMatrix.__sub__" : "rabbet.sparse.BsrMatrix.__add__";
}

void check_same_blocks(const char* op, const Bsr& a, const Dims& grid, const Dims& values_shape) {
  const Dims own_grid{a.grid_rows, a.grid_cols};
  const Dims own_blocks{a.block_rows, a.block_cols};
  const Dims blocks{values_shape[1], values_shape[2]};
  if (grid != own_grid || blocks != own_blocks) {
    throw ValueError(op, "one matrix has grid ", own_grid, " and blocks ", own_blocks,
                     ", and the other ", grid, " and ", blocks, "; expected both to be equal.");
  }
}

size_t size_or_run(const AddArgs& args, const Context* ctx) {
  const char* op = name_of_sum(args.subtracts);
  const Checker check = check_matrices(op, args.a, args.b, kSparseValues);
  Frame frame(op, args.a.offsets.device, ctx);
  const Bsr a = stage_matrix(frame, args.a);
  const Bsr b = stage_matrix(frame, args.b);
  check_same_blocks(op, a, {b.grid_rows, b.grid_cols}, {b.room, b.block_rows, b.block_cols});
  const int64_t n = a.room + b.room;
  const Dims shape{n, a.block_rows, a.block_cols};
  check.range("the number of blocks in both matrices", n, 0, INT32_MAX);
  check_same_blocks(op, a, {args.out.grid.rows, args.out.grid.cols}, shape);
  check_result(op, check, args.out, n, args.a.values, shape);
  if (args.map) {
    check.output("map.source_offsets", args.map->source_offsets, DType::kInt32, {n + 1});
    check.output("map.sources", args.map->sources, DType::kInt32, {n});
  }

  auto* rows = frame.take<int32_t>(n);
  auto* cols = frame.take<int32_t>(n);
  const StructureProblem structure{
      {{rows, DType::kInt32, 1}, {cols, DType::kInt32, 1}, n, a.grid_rows, a.grid_cols, n},
      StructureScratch(frame, n, a.grid_rows),
      index_output(frame, args.out.offsets),
      index_output(frame, args.out.columns),
      args.map ? index_output(frame, args.map->source_offsets) : frame.take<int32_t>(n + 1),
      args.map ? index_output(frame, args.map->sources) : frame.take<int32_t>(n),
      nullptr,
      frame.take<int32_t>(frame.caps().cuda ? n : 0)};
  void* out = optional_output(frame, args.out.values);
  return frame.run([&](const Queue& queue) {
    const auto list = [&](const Bsr& matrix, int64_t first) {
      RABBET_KERNEL(queue.caps, label_items)(rows_of(matrix), rows + first, queue);
      for_each(queue, matrix.room, 1, ListBlocks{matrix, rows + first, cols + first});
    };
    list(a, 0);
    list(b, a.room);
    RABBET_KERNEL(queue.caps, build_structure)(structure, queue);
    visit(ValueTypes{}, a.dtype, [&]<class T>(T) {
      for_each(queue, n, a.block_rows * a.block_cols,
               AddSources<T>{a, static_cast<const T*>(b.values), args.subtracts,
                             structure.offsets + a.grid_rows, structure.source_offsets,
                             structure.sources, static_cast<T*>(out)});
    });
  });
}

size_t map_values(const Checker& check, Frame& frame, ValuesProblem problem,
                  const TensorView& out) {
  const Bsr& matrix = problem.matrix;
  check.output("out", out, matrix.dtype, {matrix.room, matrix.block_rows, matrix.block_cols});
  problem.out = frame.dense_output(out);
  return frame.run([&](const Queue& queue) {
    visit(ValueTypes{}, matrix.dtype,
          [&]<class T>(T) { for_each(queue, out.numel(), 1, MapValues<T>{problem}); });
  });
}

size_t size_or_run(const AddValuesArgs& args, const Context* ctx) {
  const char* op = name_of_sum(args.subtracts);
  const Checker check = check_matrices(
      op, args.a, {args.a.grid, args.a.offsets, args.a.columns, args.b}, kSparseValues);
  Frame frame(op, args.a.offsets.device, ctx);
  const Bsr a = stage_matrix(frame, args.a);
  check_same_blocks(op, a, {a.grid_rows, a.grid_cols}, args.b.shape);
  const Arithmetic arithmetic = args.subtracts ? Arithmetic::kSubtract : Arithmetic::kAdd;
  return map_values(check, frame, {a, arithmetic, nullptr, frame.dense_input(args.b)}, args.out);
}

size_t size_or_run(const ScaleArgs& args, const Context* ctx) {
  const char* op =
      args.divides ? "rabbet.sparse.BsrMatrix.__truediv__" : "rabbet.sparse.BsrMatrix.__mul__";
  const Checker check = check_matrix(op, args.matrix, args.divides ? kFloats : kSparseValues);
  Frame frame(op, args.matrix.offsets.device, ctx);
  ValuesProblem problem{stage_matrix(frame, args.matrix),
                        args.divides ? Arithmetic::kDivide : Arithmetic::kMultiply, nullptr};
  const bool is_float = kFloats.contains(problem.matrix.dtype);
  if (const auto* alpha = std::get_if<TensorView>(&args.alpha)) {
    check.input("alpha", *alpha, is_float ? kFloats : DType::kInt64);
    check.one_element("alpha", *alpha);
    problem.other = frame.dense_input(*alpha);
    problem.other_dtype = alpha->dtype;
  } else if (const auto* integer = std::get_if<int64_t>(&args.alpha)) {
    problem.integer = *integer;
    problem.real = static_cast<double>(*integer);
  } else {
    problem.real = std::get<double>(args.alpha);
    if (!is_float) {
      throw TypeError(op, "alpha is the float ", problem.real, ", but the matrix has dtype ",
                      problem.matrix.dtype, "; expected an integer, or a matrix of floats.");
    }
  }
  return map_values(check, frame, problem, args.out);
}

}  // namespace

RABBET_DEFINE_OPERATOR(add, AddArgs)
RABBET_DEFINE_OPERATOR(add_values, AddValuesArgs)
RABBET_DEFINE_OPERATOR(scale, ScaleArgs)

}  // namespace rabbet::sparse
