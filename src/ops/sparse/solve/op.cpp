// The conjugate gradient method as the host sees it: runs of the recurrence in solve.h, each from
// the true residual of the x that the one before left.
#include <cmath>
#include <limits>
#include <utility>

#include "core/copy.h"
#include "core/interrupt.h"
#include "cuda/device.h"
#include "ops/sparse/algebra/steps.h"
#include "ops/sparse/solve/solve.h"

namespace rabbet::sparse {
namespace {

using namespace detail;

/// The first look comes early, for the systems that need only a few steps.
constexpr int64_t kStepsToFirstLook = 8;
constexpr int64_t kStepsToNextLook = 32;
/// A later run has helped if it leaves less than this share of the residual.
constexpr double kHelpfulShare = 0.9;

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

double norm_of(const SolveState& state) {
  const auto [raised, plain, lowered] = state.squares;
  if (plain < 0x1p-800) return std::sqrt(raised) / kNormScale;
  return std::isinf(plain) ? std::sqrt(lowered) * kNormScale : std::sqrt(plain);
}

class Solver {
 public:
  Solver(Frame& frame, const Bsr& matrix, const void* b, const CgOptions& options)
      : options_(options),
        size_(matrix.grid_rows * matrix.block_rows),
        step_plan_(frame, matrix, 1),
        residual_plan_(frame, matrix, 1, true) {
    problem_.matrix = matrix;
    problem_.b = b;
    if (options.fixed) {
      problem_.fixed = static_cast<const uint8_t*>(frame.dense_input(*options.fixed));
    }
    for (void** vector : {&problem_.d, &problem_.r, &problem_.next_r, &problem_.z, &problem_.p,
                          &problem_.q, &candidate_}) {
      *vector = frame.take_rows(matrix.dtype, size_, 1, 1).data;
    }
    problem_.residual = frame.take<double>(size_);
    if (options.preconditioner == Preconditioner::kBlockJacobi) {
      problem_.inverses = frame.take_rows(matrix.dtype, size_, matrix.block_rows, 1).data;
      problem_.elimination = frame.take<double>(size_ * matrix.block_rows);
    }
    problem_.state = frame.take<SolveState>(1);
    problem_.parts = frame.take<double>(kMostSums * kMostParts);
  }

  /// x0 may be null.
  CgResult solve(const void* x0, void* x, const Queue& queue) {
    queue_ = queue;
    CgResult result;
    if (size_ == 0) return result;
    RABBET_KERNEL(queue.caps, prepare_solve)(problem_, queue);
    run(Pass::kKeepFixed, x0, x);
    result.residual = result.b_norm = true_residual(x);
    if (result.b_norm == 0) return result;
    if (x0 != nullptr) {
      copy_vector(x, x0);
      result.residual = true_residual(x);
    }
    result.stop = std::isfinite(result.b_norm) && std::isfinite(result.residual)
                      ? improve(x, result)
                      : CgStop::kBreakdown;
    result.converged = result.stop == CgStop::kConverged;
    return result;
  }

  /// After a solve for the adjoint: b - A^T adjoint on the fixed unknowns, and 0 on the rest.
  void fixed_gradient(const std::optional<TransposedProduct>& product, const void* adjoint,
                      void* out) {
    if (size_ == 0) return;
    if (product) product->run(adjoint, problem_.q, queue_);
    run(Pass::kFixedGradient, nullptr, out);
  }

 private:
  CgStop improve(void* x, CgResult& result) {
    const double bound = larger(options_.rtol * result.b_norm, options_.atol);
    const int64_t maxiter = options_.maxiter.value_or(10 * size_);
    CgStop stop = CgStop::kConverged;
    for (int runs = 0; result.residual > bound; ++runs) {
      if (stop == CgStop::kBreakdown) return stop;
      if (result.iterations == maxiter) return CgStop::kMaxiter;
      if (stop == CgStop::kStalled) return stop;

      // Rounding spoiled the last run, so the next leaves more of the bound to it.
      const double target = std::ldexp(bound, -smaller(runs, 3));
      const SolveState state = recur(result.residual, target, maxiter - result.iterations);
      result.iterations += state.steps;
      run(Pass::kCorrect, x, candidate_);
      const double residual = true_residual(candidate_);
      // The first run has lessened the error, even if the residual has grown.
      const bool kept = runs == 0 ? std::isfinite(residual) : residual < result.residual;
      if (!kept || (runs > 0 && residual > kHelpfulShare * result.residual))
        stop = CgStop::kStalled;
      if (state.stopped == SolveState::kBrokeDown) stop = CgStop::kBreakdown;
      if (kept) {
        copy_vector(x, candidate_);
        result.residual = residual;
      }
    }
    return CgStop::kConverged;
  }

  /// One run, from the true residual that was last worked out, whose norm is `norm`.
  SolveState recur(double norm, double target, int64_t most_steps) {
    // Past the square of the precision, a run would only make its vectors underflow.
    const double least_share = problem_.matrix.dtype == DType::kFloat32 ? 0x1p-46 : 0x1p-104;
    problem_.scale = std::ldexp(1.0, std::ilogb(larger(norm, std::numeric_limits<double>::min())));
    problem_.inverse_scale = 1 / problem_.scale;
    const double scaled = larger(target / problem_.scale, norm / problem_.scale * least_share);
    problem_.target = scaled * scaled;
    run(Pass::kStart);

    SolveState state{};
    while (state.stopped == 0 && state.steps < most_steps) {
      const int64_t steps = state.steps == 0 ? kStepsToFirstLook : kStepsToNextLook;
      for (int64_t step = smaller(steps, most_steps - state.steps); step > 0; --step) {
        interruption_.throw_if_requested();
        RABBET_KERNEL(queue_.caps, multiply)(
            {problem_.matrix, problem_.p, problem_.q, 1, step_plan_, std::exchange(stepped_, true),
             &problem_.state->stopped},
            queue_);
        run(Pass::kCurvature);
        run(Pass::kMove);
        run(Pass::kTurn);
        std::swap(problem_.r, problem_.next_r);
      }
      state = RABBET_KERNEL(queue_.caps, read_state)(problem_, queue_);
    }
    return state;
  }

  /// Returns its norm.
  double true_residual(const void* x) {
    RABBET_KERNEL(queue_.caps, multiply)({problem_.matrix, x, problem_.residual, 1, residual_plan_},
                                         queue_);
    run(Pass::kResidual);
    return norm_of(RABBET_KERNEL(queue_.caps, read_state)(problem_, queue_));
  }

  void run(Pass pass, const void* from = nullptr, void* to = nullptr) {
    problem_.from = from;
    problem_.to = to;
    RABBET_KERNEL(queue_.caps, run_pass)(pass, problem_, queue_);
  }

  void copy_vector(void* to, const void* from) const {
    const DType dtype = problem_.matrix.dtype;
    copy({to, dtype, {size_}}, {from, dtype, {size_}}, queue_);
  }

  const CgOptions& options_;
  int64_t size_;
  BsrProductPlan step_plan_;
  BsrProductPlan residual_plan_;
  SolveProblem problem_{};
  void* candidate_ = nullptr;
  bool stepped_ = false;
  Queue queue_;
  Interruption interruption_;
};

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
  Solver solver(frame, matrix, frame.dense_input(args.b), args.options);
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
  Solver solver(frame, matrix, frame.dense_input(args.grad_x), args.options);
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
    if (args.grad_x0) solver.fixed_gradient(for_x0, adjoint, grad_x0);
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
