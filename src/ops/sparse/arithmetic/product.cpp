// The product of two matrices, and its gradient: checks and staging.
#include "ops/sparse/arithmetic/product.h"

#include "ops/sparse/algebra/steps.h"
#include "ops/sparse/running_sums.h"
#include "rabbet/sparse_algebra.h"

namespace rabbet::detail {

void find_columns(const ProductProblem& problem, const Queue& queue) {
  if constexpr (kBuiltForCuda) {
    if (queue.caps.cuda) return gpu::find_columns(problem, queue);
  }
  host::find_columns(problem);
}

int64_t count_columns(const ProductProblem& problem, int32_t* scratch, const Queue& queue) {
  const int64_t rows = problem.a.grid_rows;
  find_columns(problem, queue);
  running_sums(queue, problem.offsets, rows + 1, scratch);
  return read_back(queue, problem.offsets + rows, 1)[0];
}

}  // namespace rabbet::detail

namespace rabbet::sparse {
namespace {

using namespace detail;

constexpr const char* kOp = "rabbet.sparse.BsrMatrix.__matmul__";

ProductProblem stage_factors(Frame& frame, const BsrView& left, const BsrView& right) {
  const Bsr a = stage_matrix(frame, left);
  const Bsr b = stage_matrix(frame, right);
  if (a.grid_cols != b.grid_rows || a.block_cols != b.block_rows) {
    throw ValueError(kOp, "the left matrix has grid ", Dims{a.grid_rows, a.grid_cols},
                     " and blocks ", Dims{a.block_rows, a.block_cols}, ", and the right ",
                     Dims{b.grid_rows, b.grid_cols}, " and ", Dims{b.block_rows, b.block_cols},
                     "; expected the left's columns to match the right's rows in both.");
  }
  if (a.block_rows * b.block_cols > INT32_MAX / 4) {
    throw ValueError(kOp, "the product's blocks would be ", Dims{a.block_rows, b.block_cols},
                     "; expected fewer than 2^29 elements in each.");
  }
  return {a,       b,       nullptr,
          nullptr, nullptr, frame.take<int32_t>(frame.caps().cuda ? a.grid_rows + 1 : 0)};
}

/// Checks a matrix that has the shape of the product, and returns its room.
int64_t check_like_product(const Checker& check, const ProductProblem& factors,
                           const BsrView& out) {
  const Dims grid{factors.a.grid_rows, factors.b.grid_cols};
  if (Dims{out.grid.rows, out.grid.cols} != grid) {
    throw ValueError(kOp, "out has grid ", Dims{out.grid.rows, out.grid.cols}, "; expected ", grid,
                     ".");
  }
  check_matrix(kOp, out, kSparseValues);
  const int64_t room = out.columns.shape[0];
  check.output("out.columns", out.columns, DType::kInt32, {room});
  check.input("out.values", out.values.value_or(TensorView()), factors.a.dtype,
              {room, factors.a.block_rows, factors.b.block_cols});
  return room;
}

Lists by_rows(const Bsr& matrix) {
  return {matrix.offsets,
          matrix.columns,
          nullptr,
          matrix.values,
          matrix.block_rows * matrix.block_cols,
          matrix.block_cols,
          1};
}

/// A matrix by its columns. Only its structure is transposed.
class Columns {
 public:
  Columns(Frame& frame, const Bsr& matrix)
      : matrix_(matrix),
        transposition_(
            frame,
            {matrix.grid_rows, matrix.grid_cols, matrix.room, matrix.offsets, matrix.columns}, {},
            {}) {}

  [[nodiscard]] Lists find(const Queue& queue) const {
    transposition_.run(queue);
    const Bsr transposed = transposition_.result();
    return {transposed.offsets,
            transposed.columns,
            transposition_.sources(),
            matrix_.values,
            matrix_.block_rows * matrix_.block_cols,
            1,
            matrix_.block_cols};
  }

 private:
  Bsr matrix_;
  Transposition transposition_;
};

void run_dots(DotProblem problem, int32_t* rows, int64_t out_room, const Queue& queue) {
  const Bsr& pattern = problem.pattern;
  RABBET_KERNEL(queue.caps, label_items)(rows_of(pattern), rows, queue);
  problem.rows = rows;
  visit(ValueTypes{}, pattern.dtype, [&]<class T>(T) {
    for_each(queue, out_room, pattern.block_rows * pattern.block_cols, DotProducts<T>{problem});
  });
}

void make_rows(const ProductProblem& problem, const Queue& queue) {
  if constexpr (kBuiltForCuda) {
    if (queue.caps.cuda) return gpu::make_rows(problem, queue);
  }
  host::make_rows(problem);
}

size_t size_or_count(const CountProductArgs& args, const Context* ctx, int64_t& count) {
  const Checker check = check_matrices(kOp, args.a, args.b, kSparseValues);
  refuse_capture(kOp, "a product of two matrices", ctx);
  Frame frame(kOp, args.a.offsets.device, ctx);
  ProductProblem problem = stage_factors(frame, args.a, args.b);
  const int64_t rows = problem.a.grid_rows;
  check.output("offsets", args.offsets, DType::kInt32, {rows + 1});
  problem.offsets = index_output(frame, args.offsets);
  auto* scratch = frame.take<int32_t>(running_sums_scratch(rows + 1));
  return frame.run([&](const Queue& queue) {
    count = count_columns(problem, scratch, queue);
    if (count == INT32_MAX) {
      throw ValueError(kOp, "the product has 2^31 - 1 blocks or more; expected fewer.");
    }
  });
}

size_t size_or_run(const ProductArgs& args, const Context* ctx) {
  const Checker check = check_matrices(kOp, args.a, args.b, kSparseValues);
  Frame frame(kOp, args.a.offsets.device, ctx);
  ProductProblem problem = stage_factors(frame, args.a, args.b);
  const Bsr& a = problem.a;
  const Bsr& b = problem.b;
  const int64_t room = check_like_product(check, problem, args.out);
  check_result(kOp, check, args.out, room, args.a.values, {room, a.block_rows, b.block_cols});
  problem.offsets = const_cast<int32_t*>(index_input(frame, args.out.offsets));
  problem.columns = index_output(frame, args.out.columns);
  problem.values = optional_output(frame, args.out.values);

  const bool is_wide = size_of(a.dtype) >= 4;
  std::optional<Columns> of_b;
  if (frame.caps().cuda || !is_wide) of_b.emplace(frame, b);
  auto* rows = frame.take<int32_t>(of_b ? room : 0);
  return frame.run([&](const Queue& queue) {
    if (room == 0) return;
    if (is_wide) {
      make_rows(problem, queue);
    } else {
      find_columns(problem, queue);
    }
    if (!of_b) return;
    const Bsr out{a.grid_rows, b.grid_cols, room,         problem.offsets, problem.columns,
                  nullptr,     a.dtype,     a.block_rows, b.block_cols};
    run_dots({by_rows(a), of_b->find(queue), a.block_cols, out, nullptr, problem.values, is_wide,
              problem},
             rows, room, queue);
  });
}

size_t size_or_run(const ProductBackwardArgs& args, const Context* ctx) {
  const Checker check = check_matrices(kOp, args.a, args.b, kFloats);
  Frame frame(kOp, args.a.offsets.device, ctx);
  const ProductProblem factors = stage_factors(frame, args.a, args.b);
  const Bsr& a = factors.a;
  const Bsr& b = factors.b;
  check_like_product(check, factors, args.grad_out);
  const Bsr grad = stage_matrix(frame, args.grad_out);
  const auto stage = [&](const char* name, const std::optional<TensorView>& view, const Bsr& of) {
    if (view) {
      const int64_t room = larger(check_blocks(kOp, check, name, *view, kFloats), of.room);
      check.output(name, *view, of.dtype, {room, of.block_rows, of.block_cols});
    }
    return optional_output(frame, view);
  };
  void* grad_a = stage("grad_a", args.grad_a, a);
  void* grad_b = stage("grad_b", args.grad_b, b);
  auto* rows = frame.take<int32_t>(larger(a.room, b.room));
  std::optional<std::pair<Columns, Columns>> columns;
  if (args.grad_b) columns.emplace(Columns(frame, a), Columns(frame, grad));
  return frame.run([&](const Queue& queue) {
    if (args.grad_a) {
      run_dots({by_rows(grad), by_rows(b), b.block_cols, a, nullptr, grad_a}, rows,
               args.grad_a->shape[0], queue);
    }
    if (args.grad_b && columns) {
      run_dots({columns->first.find(queue), columns->second.find(queue), a.block_rows, b, nullptr,
                grad_b},
               rows, args.grad_b->shape[0], queue);
    }
  });
}

}  // namespace

size_t count_product_workspace(const CountProductArgs& args) {
  int64_t unused = 0;
  return size_or_count(args, nullptr, unused);
}

int64_t count_product(const CountProductArgs& args, const Context& ctx) {
  int64_t count = 0;
  size_or_count(args, &ctx, count);
  return count;
}

RABBET_DEFINE_OPERATOR(product, ProductArgs)
RABBET_DEFINE_OPERATOR(product_backward, ProductBackwardArgs)

}  // namespace rabbet::sparse
