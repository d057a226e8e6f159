// The solvers and Multigrid, which crosses as a capsule.
#include "ops/sparse/bind.h"

#include "core/copy.h"
#include "cuda/device.h"
#include "rabbet/multigrid.h"

namespace rabbet::python {
namespace {

constexpr const char* kCapsuleName = "rabbet.sparse.Multigrid";

/// The kind of the arrays that are made for a call whose first array is this.
Framework framework_of(const Call& call, Any array) {
  TensorView unused;
  return read_array(call.op(), "the first array", array, unused).framework;
}

const sparse::Multigrid* read_multigrid(Any capsule) {
  const void* multigrid = PyCapsule_GetPointer(capsule.ptr(), kCapsuleName);
  if (multigrid == nullptr) throw nb::python_error();
  return static_cast<const sparse::Multigrid*>(multigrid);
}

/// Returns (a capsule, its levels) for the Multigrid that `make` gives.
nb::object make_multigrid(
    Call& call, Any matrix, Device device,
    detail::FunctionRef<sparse::Multigrid(const Context&, const sparse::Allocator&)> make) {
  const Framework framework =
      device.is_cuda() && !matrix[3].is_none() ? framework_of(call, matrix[3]) : Framework::kNumPy;
  const sparse::Allocator allocator = [&](size_t size) -> std::shared_ptr<void> {
    const nb::gil_scoped_acquire locked;
    TensorView bytes(nullptr, DType::kUInt8, {static_cast<int64_t>(size)}, device);
    const nb::handle array = allocate(framework, bytes).release();
    return {bytes.data, [array](void*) {
              const nb::gil_scoped_acquire locked_again;
              array.dec_ref();
            }};
  };
  std::unique_ptr<sparse::Multigrid> made;
  call.launch(device, 0, [&](const Context& ctx) {
    made = std::make_unique<sparse::Multigrid>(make(ctx, allocator));
  });
  nb::list levels;
  for (const int64_t size : made->levels()) levels.append(size);
  const nb::capsule capsule(made.release(), kCapsuleName, [](void* multigrid) noexcept {
    delete static_cast<sparse::Multigrid*>(multigrid);
  });
  return nb::make_tuple(capsule, levels);
}

nb::object multigrid(Any matrix, Any fixed, Any modes) {
  Call call("rabbet.sparse.Multigrid");
  const sparse::MultigridArgs args{read_matrix(call, matrix), call.optional_input("fixed", fixed),
                                   call.optional_input("modes", modes)};
  return make_multigrid(call, matrix, args.matrix.offsets.device,
                        [&](const Context& ctx, const sparse::Allocator& allocator) {
                          return sparse::Multigrid(args, ctx, allocator);
                        });
}

nb::object updated_multigrid(Any capsule, Any matrix) {
  Call call("rabbet.sparse.Multigrid.update");
  const sparse::Multigrid* earlier = read_multigrid(capsule);
  const sparse::BsrView view = read_matrix(call, matrix);
  return make_multigrid(call, matrix, view.offsets.device,
                        [&](const Context& ctx, const sparse::Allocator& allocator) {
                          return earlier->updated(view, ctx, allocator);
                        });
}

nb::object cycle(Any capsule, Any r) {
  Call call("rabbet.sparse.Multigrid.__call__");
  sparse::CycleArgs args{read_multigrid(capsule), call.input("r", r), {}};
  call.result(args.z, args.r.shape, args.r.dtype);
  return call.run(args, sparse::cycle_workspace, sparse::cycle);
}

/// Calls a Python function on a new array, so that it may keep or change what it is given.
void call_preconditioner(const char* op, Any function, Framework framework, const TensorView& r,
                         const TensorView& z, const Context& ctx) {
  constexpr const char* kName = "the preconditioner's result";
  const nb::gil_scoped_acquire locked;
  const detail::DeviceCaps caps = detail::device_caps(op, ctx.device);
  TensorView given = r;
  const nb::object argument = allocate(framework, given);
  detail::copy(given, r, {caps, ctx.stream});
  const nb::object returned = function(argument);

  Call call(op);
  // Read first, it makes the copy below run on the solve's stream.
  call.input("r", argument);
  const TensorView result = call.input(kName, returned);
  detail::Checker(op, "b", r).input(kName, result, r.dtype, r.shape);
  call.launch(ctx.device, 0, [&](const Context& own) {
    const detail::gpu::DeviceGuard guard(own.device);
    detail::copy(z, result, {caps, own.stream});
  });
}

/// From the tuple (rtol, atol, maxiter, restart, preconditioner). The last is a capsule, a
/// function, or whether to use block Jacobi. `first` is the first array that the call has read.
sparse::CgOptions read_options(Call& call, Any options, Any fixed, Any first) {
  sparse::CgOptions read{call.real("rtol", options[0]), call.real("atol", options[1])};
  if (!options[2].is_none()) read.maxiter = call.integer("maxiter", options[2]);
  read.restart = call.integer("restart", options[3]);
  read.fixed = call.optional_input("fixed", fixed);
  const nb::object held = options[4];
  const Any chosen = held;
  if (PyCapsule_CheckExact(chosen.ptr())) {
    read.multigrid = read_multigrid(chosen);
  } else if (PyCallable_Check(chosen.ptr()) != 0) {
    read.precondition = [op = call.op(), chosen, framework = framework_of(call, first)](
                            const TensorView& r, const TensorView& z, const Context& ctx) {
      call_preconditioner(op, chosen, framework, r, z, ctx);
    };
  } else if (!is_truthy(chosen)) {
    read.preconditioner = sparse::Preconditioner::kNone;
  }
  return read;
}

/// Returns (the call's arrays, (iterations, residual, the value of CgStop, the norm of b)).
template <auto workspace, auto solve, class Args>
nb::object run_solve(Call& call, const Args& args) {
  sparse::CgResult result;
  const nb::object arrays = run_keeping<workspace, solve>(call, args, result);
  return nb::make_tuple(arrays, nb::make_tuple(result.iterations, result.residual,
                                               static_cast<int>(result.stop), result.b_norm));
}

constexpr char kCg[] = "rabbet.sparse.cg";
constexpr char kBicgstab[] = "rabbet.sparse.bicgstab";
constexpr char kGmres[] = "rabbet.sparse.gmres";

template <const char* kOp, auto workspace, auto function>
nb::object solve(Any matrix, Any b, Any x0, Any fixed, Any options) {
  Call call(kOp);
  sparse::CgArgs args;
  call.read_input("b", b, args.b);
  args.matrix = read_matrix(call, matrix);
  args.x0 = call.optional_input("x0", x0);
  args.options = read_options(call, options, fixed, b);
  call.result(args.x, args.b.shape, args.b.dtype);
  return run_solve<workspace, function>(call, args);
}

/// The arrays are (grad_values, grad_b, grad_x0).
template <const char* kOp, auto workspace, auto function>
nb::object solve_backward(Any grad_x, Any matrix, Any x, Any fixed, Any options, Any for_values,
                          Any for_x0) {
  Call call(kOp);
  sparse::CgBackwardArgs args;
  call.read_input("grad_x", grad_x, args.grad_x);
  call.read_input("x", x, args.x);
  args.matrix = read_matrix(call, matrix);
  args.options = read_options(call, options, fixed, grad_x);
  describe_values_gradient(for_values, call, matrix, args.grad_values);
  call.result(args.grad_b, args.x.shape, args.x.dtype);
  describe_if(is_truthy(for_x0), call, args.grad_x0, args.x.shape, args.x.dtype);
  return run_solve<workspace, function>(call, args);
}

}  // namespace

void bind_sparse_solve(nb::module_& module) {
  using namespace sparse;
  define(module, "sparse_cg", solve<kCg, cg_workspace, cg>);
  define(module, "sparse_bicgstab", solve<kBicgstab, bicgstab_workspace, bicgstab>);
  define(module, "sparse_gmres", solve<kGmres, gmres_workspace, gmres>);
  define(module, "sparse_cg_backward", solve_backward<kCg, cg_backward_workspace, cg_backward>);
  define(module, "sparse_bicgstab_backward",
         solve_backward<kBicgstab, bicgstab_backward_workspace, bicgstab_backward>);
  define(module, "sparse_gmres_backward",
         solve_backward<kGmres, gmres_backward_workspace, gmres_backward>);
  define(module, "sparse_multigrid", multigrid);
  define(module, "sparse_updated_multigrid", updated_multigrid);
  define(module, "sparse_cycle", python::cycle);
}

}  // namespace rabbet::python
