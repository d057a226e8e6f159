// Solving, and its gradient: checks and staging.
#include "cuda/device.h"
#include "ops/sparse/algebra/steps.h"
#include "ops/sparse/solve/cg.h"

namespace rabbet::sparse {
namespace {

using namespace detail;

void check_tolerance(const char* op, const char* name, double value) {
  if (!(value >= 0)) throw ValueError(op, name, " is ", value, "; expected 0 or more.");
}

Checker check_system(const char* op, const BsrView& matrix, const CgOptions& options,
                     const Context* ctx) {
  const Checker check = check_matrix(op, matrix, DTypeSet(DType::kFloat32) | DType::kFloat64);
  const Dims blocks = matrix.values.value_or(TensorView()).shape;
  if (matrix.grid.rows != matrix.grid.cols || blocks[1] != blocks[2]) {
    throw ValueError(op, "the matrix has grid ", Dims{matrix.grid.rows, matrix.grid.cols},
                     " and blocks ", Dims{blocks[1], blocks[2]}, "; expected both to be square.");
  }
  check_tolerance(op, "rtol", options.rtol);
  check_tolerance(op, "atol", options.atol);
  if (options.maxiter) check.range("maxiter", *options.maxiter, 0, INT64_MAX);
  if (options.fixed) {
    check.input("fixed", *options.fixed, DType::kBool, {matrix.grid.rows * blocks[1]});
  }
  if (ctx != nullptr && ctx->device.is_cuda() && ctx->stream != nullptr) {
    const gpu::DeviceGuard guard(ctx->device);
    if (gpu::is_capturing(ctx->stream)) {
      throw ValueError(op,
                       "the stream is being captured, but a solve waits for the device; "
                       "expected a call outside the graph.");
    }
  }
  return check;
}

size_t size_or_run(const CgArgs& args, const Context* ctx, CgResult& result) {
  constexpr const char* kOp = "rabbet.sparse.cg";
  const Checker check = check_system(kOp, args.matrix, args.options, ctx);
  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  const Dims shape{matrix.grid_rows * matrix.block_rows};
  check.input("b", args.b, matrix.dtype, shape);
  if (args.x0) check.input("x0", *args.x0, matrix.dtype, shape);
  check.output("x", args.x, matrix.dtype, shape);

  const void* x0 = args.x0 ? frame.dense_input(*args.x0) : nullptr;
  LinearSystem system(frame, matrix, frame.dense_input(args.b), args.options.fixed);
  ConjugateGradients solver(frame, system, args.options);
  void* x = frame.dense_output(args.x);
  return frame.run([&](const Queue& queue) { result = solver.solve(x0, x, queue); });
}

size_t size_or_run(const CgBackwardArgs& args, const Context* ctx, CgResult& result) {
  constexpr const char* kOp = "rabbet.sparse.cg_backward";
  const Checker check = check_system(kOp, args.matrix, args.options, ctx);
  Frame frame(kOp, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  const Dims shape{matrix.grid_rows * matrix.block_rows};
  check.input("x", args.x, matrix.dtype, shape);
  check.input("grad_x", args.grad_x, matrix.dtype, shape);
  check.output("grad_b", args.grad_b, matrix.dtype, shape);
  if (args.grad_x0) check.output("grad_x0", *args.grad_x0, matrix.dtype, shape);

  const void* x = frame.dense_input(args.x);
  LinearSystem system(frame, matrix, frame.dense_input(args.grad_x), args.options.fixed);
  ConjugateGradients solver(frame, system, args.options);
  void* adjoint = frame.dense_output(args.grad_b);
  void* grad_x0 = optional_output(frame, args.grad_x0);
  std::optional<ValuesGradient> for_values;
  // The solve never reads the rows of fixed unknowns, so they need not mirror their columns.
  std::optional<TransposedProduct> for_x0;
  if (args.grad_values) for_values.emplace(kOp, check, frame, matrix, *args.grad_values);
  if (args.grad_x0 && args.options.fixed) for_x0.emplace(frame, matrix, 1);
  return frame.run([&](const Queue& queue) {
    result = solver.solve(nullptr, adjoint, queue);
    if (for_values) for_values->run(adjoint, x, 1, true, queue);
    if (shape[0] == 0) return;
    if (for_x0) for_x0->run(adjoint, grad_x0, queue);
    if (args.grad_x0) system.run(Pass::kFixedGradient, grad_x0, grad_x0);
    // The gradient needs a solve with the transpose, so converging with the matrix is not enough.
    if (result.b_norm > 0 && !system.is_symmetric()) {
      result.stop = CgStop::kNotSymmetric;
      result.converged = false;
    }
  });
}

template <class Args>
size_t workspace_of(const Args& args) {
  CgResult unused;
  return size_or_run(args, nullptr, unused);
}

template <class Args>
CgResult result_of(const Args& args, const Context& ctx) {
  CgResult result;
  size_or_run(args, &ctx, result);
  return result;
}

}  // namespace

size_t cg_workspace(const CgArgs& args) { return workspace_of(args); }
CgResult cg(const CgArgs& args, const Context& ctx) { return result_of(args, ctx); }

size_t cg_backward_workspace(const CgBackwardArgs& args) { return workspace_of(args); }
CgResult cg_backward(const CgBackwardArgs& args, const Context& ctx) {
  return result_of(args, ctx);
}

}  // namespace rabbet::sparse
