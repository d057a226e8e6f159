// Solving, and its gradient: checks and staging.
#include <memory>

#include "core/copy.h"
#include "core/math.h"
#include "ops/sparse/algebra/steps.h"
#include "ops/sparse/solve/cg.h"
#include "ops/sparse/solve/unsymmetric.h"

namespace rabbet::sparse {
namespace {

using namespace detail;

struct Method {
  const char* op;
  const char* backward_op;
  bool needs_symmetry;
  std::unique_ptr<Solver> (*make)(Frame&, LinearSystem&, const CgOptions&);
};

template <class Kind>
std::unique_ptr<Solver> make(Frame& frame, LinearSystem& system, const CgOptions& options) {
  return std::make_unique<Kind>(frame, system, options);
}

constexpr Method kCg{"rabbet.sparse.cg", "rabbet.sparse.cg_backward", true,
                     make<ConjugateGradients>};
constexpr Method kBicgstab{"rabbet.sparse.bicgstab", "rabbet.sparse.bicgstab_backward", false,
                           make<Bicgstab>};
constexpr Method kGmres{"rabbet.sparse.gmres", "rabbet.sparse.gmres_backward", false, make<Gmres>};

void check_tolerance(const char* op, const char* name, double value) {
  if (!(value >= 0)) throw ValueError(op, name, " is ", value, "; expected 0 or more.");
}

Checker check_system(const char* op, const BsrView& matrix, const CgOptions& options,
                     const Context* ctx) {
  const Checker check = check_square_matrix(op, matrix);
  const TensorView values = matrix.values.value_or(TensorView());
  const int64_t size = matrix.grid.rows * values.shape[1];
  check_tolerance(op, "rtol", options.rtol);
  check_tolerance(op, "atol", options.atol);
  if (options.maxiter) check.range("maxiter", *options.maxiter, 0, INT64_MAX);
  check.range("restart", options.restart, 1, INT64_MAX);
  if (options.fixed) check.input("fixed", *options.fixed, DType::kBool, {size});
  if (options.multigrid != nullptr) {
    hierarchy_of(*options.multigrid).check_fits(op, "the matrix", values, size);
  }
  refuse_capture(op, "a solve", ctx);
  return check;
}

/// The columns of a dense (size,) or (size, r) array, each in turn as a dense vector.
class Columns {
 public:
  Columns(Frame& frame, const LinearSystem& system, const void* data, int64_t width)
      : system_(system),
        data_(static_cast<char*>(const_cast<void*>(data))),
        width_(width),
        vector_(width > 1 ? system.take_vector(frame) : data_) {}

  /// Where a column is to be made, before write().
  [[nodiscard]] void* vector() const { return vector_; }

  /// Returns null for an array that is absent.
  [[nodiscard]] void* read(int64_t column) const {
    if (data_ == nullptr) return nullptr;
    if (width_ > 1) copy(view(vector_, 1), strided(column), system_.queue());
    return vector_;
  }

  void write(int64_t column) const {
    if (width_ > 1) copy(strided(column), view(vector_, 1), system_.queue());
  }

 private:
  [[nodiscard]] TensorView view(const void* data, int64_t stride) const {
    return {data, system_.problem.matrix.dtype, {system_.problem.size()}, Dims{stride}};
  }
  [[nodiscard]] TensorView strided(int64_t column) const {
    return view(data_ + column * size_of(system_.problem.matrix.dtype), width_);
  }

  const LinearSystem& system_;
  char* data_;
  int64_t width_;
  void* vector_;
};

CgResult solve_columns(Solver& solver, int64_t width, const Columns& b, const Columns* x0,
                       const Columns& x) {
  CgResult all;
  for (int64_t column = 0; column < width; ++column) {
    const CgResult one =
        solver.solve(b.read(column), x0 != nullptr ? x0->read(column) : nullptr, x.vector());
    x.write(column);
    all = {larger(all.iterations, one.iterations), larger_or_nan(all.residual, one.residual),
           all.converged && one.converged, all.converged ? one.stop : all.stop,
           larger_or_nan(all.b_norm, one.b_norm)};
  }
  return all;
}

size_t size_or_run(const Method& method, const CgArgs& args, const Context* ctx, CgResult& result) {
  const char* op = method.op;
  const Checker check = check_system(op, args.matrix, args.options, ctx);
  Frame frame(op, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  const Dims shape = check_operand(op, check, matrix, "b", args.b);
  if (args.x0) check.input("x0", *args.x0, matrix.dtype, shape);
  check.output("x", args.x, matrix.dtype, shape);

  const int64_t width = width_of(args.b);
  LinearSystem system(frame, matrix, args.options.fixed);
  const Columns b(frame, system, frame.dense_input(args.b), width);
  const Columns x0(frame, system, args.x0 ? frame.dense_input(*args.x0) : nullptr, width);
  const Columns x(frame, system, frame.dense_output(args.x), width);
  const std::unique_ptr<Solver> solver = method.make(frame, system, args.options);
  return frame.run([&](const Queue& queue) {
    if (args.b.numel() == 0) return;
    solver->start(op, queue);
    result = solve_columns(*solver, width, b, &x0, x);
  });
}

size_t size_or_run(const Method& method, const CgBackwardArgs& args, const Context* ctx,
                   CgResult& result) {
  const char* op = method.backward_op;
  const Checker check = check_system(op, args.matrix, args.options, ctx);
  Frame frame(op, args.matrix.offsets.device, ctx);
  const Bsr matrix = stage_matrix(frame, args.matrix);
  const Dims shape = check_operand(op, check, matrix, "x", args.x);
  check.input("grad_x", args.grad_x, matrix.dtype, shape);
  check.output("grad_b", args.grad_b, matrix.dtype, shape);
  if (args.grad_x0) check.output("grad_x0", *args.grad_x0, matrix.dtype, shape);

  const int64_t width = width_of(args.x);
  const void* x = frame.dense_input(args.x);
  std::optional<Transposition> transposition;
  if (!method.needs_symmetry) transposition.emplace(frame, matrix, std::nullopt, std::nullopt);
  LinearSystem system(frame, transposition ? transposition->result() : matrix, args.options.fixed);
  const Columns grad_x(frame, system, frame.dense_input(args.grad_x), width);
  void* adjoint = frame.dense_output(args.grad_b);
  void* grad_x0 = optional_output(frame, args.grad_x0);
  const Columns adjoints(frame, system, adjoint, width);
  const Columns grads_x0(frame, system, grad_x0, width);
  const std::unique_ptr<Solver> solver = method.make(frame, system, args.options);
  std::optional<ValuesGradient> for_values;
  // The solve never reads the rows of fixed unknowns, so they need not mirror their columns.
  std::optional<TransposedProduct> for_x0;
  if (args.grad_values) for_values.emplace(op, check, frame, matrix, *args.grad_values);
  if (args.grad_x0 && args.options.fixed) for_x0.emplace(frame, matrix, width);
  return frame.run([&](const Queue& queue) {
    const bool is_empty = args.x.numel() == 0;
    if (!is_empty) {
      if (transposition) transposition->run(queue);
      solver->start(op, queue);
      result = solve_columns(*solver, width, grad_x, nullptr, adjoints);
    }
    if (for_values) for_values->run(adjoint, x, width, true, queue);
    if (is_empty) return;
    if (for_x0) for_x0->run(adjoint, grad_x0, queue);
    for (int64_t column = 0; args.grad_x0 && column < width; ++column) {
      system.problem.b = grad_x.read(column);
      system.run(Pass::kFixedGradient, for_x0 ? grads_x0.read(column) : nullptr, grads_x0.vector());
      grads_x0.write(column);
    }
    // The gradient needs a solve with the transpose, so converging with the matrix is not enough.
    if (method.needs_symmetry && result.b_norm > 0 && !system.is_symmetric()) {
      result.stop = CgStop::kNotSymmetric;
      result.converged = false;
    }
  });
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types
#define RABBET_DEFINE_SOLVE(name, Args, method)         \
  size_t name##_workspace(const Args& args) {           \
    CgResult unused;                                    \
    return size_or_run(method, args, nullptr, unused);  \
  }                                                     \
  CgResult name(const Args& args, const Context& ctx) { \
    CgResult result;                                    \
    size_or_run(method, args, &ctx, result);            \
    return result;                                      \
  }
// NOLINTEND(bugprone-macro-parentheses)

RABBET_DEFINE_SOLVE(cg, CgArgs, kCg)
RABBET_DEFINE_SOLVE(bicgstab, CgArgs, kBicgstab)
RABBET_DEFINE_SOLVE(gmres, CgArgs, kGmres)
RABBET_DEFINE_SOLVE(cg_backward, CgBackwardArgs, kCg)
RABBET_DEFINE_SOLVE(bicgstab_backward, CgBackwardArgs, kBicgstab)
RABBET_DEFINE_SOLVE(gmres_backward, CgBackwardArgs, kGmres)

}  // namespace rabbet::sparse
