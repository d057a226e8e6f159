// Muon's passes over one wave of matrices. rabbet/optim/_waves.py drives them, after
// OptimizerStep has checked every parameter and its state.
#include "ops/optim/bind_options.h"
#include "ops/optim/matrices/passes.h"
#include "ops/optim/step.h"

namespace rabbet::python {
namespace {

using namespace detail;

class WavePasses {
 public:
  /// `sums` is a float64 vector with an element for each matrix that will be added. Each of the
  /// last three is None or a tensor of one element.
  WavePasses(const nb::str& op, Any optimizer, Any sums, Any grad_norm, Any grad_scale,
             Any found_inf)
      : op_(op), call_(op_.c_str()), extras_(read_extras(call_, optimizer)) {
    sums_ = vector_of("sums", sums, DType::kFloat64);
    scalars_ = {{},
                beside(call_, "grad_scale", grad_scale, sums_.device),
                beside(call_, "found_inf", found_inf, sums_.device),
                beside(call_, "grad_norm", grad_norm, sums_.device)};
  }

  /// Adds the matrices of one group, as a list of tuples that read_stack() describes.
  void add(Any group, Any scratch, Any stacks) {
    const GroupOptions reader{call_, group};
    StepOptions options = extras_;
    const nb::object device_lr = reader.read_into(options);
    call_.hold(device_lr);
    scalars_.lr = beside(call_, "lr", device_lr, sums_.device);
    const TensorView room = vector_of("scratch", scratch, direction_dtype(sums_.device.is_cuda()));
    double* sums = static_cast<double*>(sums_.data) + matrix_count_;
    std::vector<MatrixStack> read;
    for (const Any stack : call_.hold_list("stacks", stacks)) {
      matrix_count_ += read.emplace_back(read_stack(stack, room)).count();
    }
    Checker(call_.op(), "sums", sums_).range("the matrices", matrix_count_, 0, sums_.numel());
    groups_.emplace_back(call_.op(), rules::Muon::read(reader), options, scalars_.for_kernels(),
                         read, sums);
  }

  [[nodiscard]] size_t workspace_bytes() const {
    size_t most = 0;
    for (const MatrixPasses& group : groups_) {
      for (const auto pass : {MatrixPass::kMeasure, MatrixPass::kDirect, MatrixPass::kDescend}) {
        most = larger(most, group.size_or_run(pass, sums_.device, nullptr));
      }
    }
    return most;
  }

  /// The workspace is the caller's, so that the waves of a step can share one.
  template <MatrixPass kPass>
  void run(Any workspace) {
    const TensorView bytes = vector_of("workspace", workspace, DType::kUInt8);
    Context ctx = call_.prepare(sums_.device, 0);
    ctx.workspace = bytes.data;
    ctx.workspace_bytes = bytes.numel();
    call_.launch(ctx, [&](const Context& ready) {
      for (const MatrixPasses& group : groups_) group.size_or_run(kPass, ready.device, &ready);
    });
    if (kPass == MatrixPass::kDescend) call_.finish();
  }

 private:
  TensorView vector_of(const char* name, Any tensor, DType dtype) {
    call_.hold(nb::borrow(tensor));
    TensorView view = call_.input(name, tensor);
    Checker(call_.op(), name, view).input(name, view, dtype, {view.numel()});
    return view;
  }

  /// Reads (index, param, grad, state, first_position, lr_factor, offset). The state is a dict of
  /// just what the step needs, and the directions are row-major, from that offset in the scratch.
  MatrixStack read_stack(Any given, const TensorView& scratch) {
    const int64_t index = call_.integer("index", given[0]);
    const auto written = [&](const char* name, const nb::object& tensor) {
      std::optional<TensorView> view;
      if (!tensor.is_valid()) return view;
      call_.read_output({name, index}, tensor, view.emplace());
      return view;
    };
    const nb::object state = given[3];
    MatrixStack stack{};
    call_.read_output({"params", index}, given[1], stack.param);
    call_.read_input({"grads", index}, given[2], stack.grad);
    stack.buffer =
        written("momentum_buffers", state[interned("momentum_buffer")]).value_or(TensorView());
    stack.ema = written("emas", lookup(state, interned("ema")));
    stack.master = written("masters", lookup(state, interned("master")));
    const auto counter = written("steps", lookup(state, interned("step")));
    stack.record = {counter ? static_cast<const float*>(counter->data) : nullptr,
                    call_.real("lr_factor", given[5]), static_cast<int32_t>(index)};
    stack.first_position = static_cast<uint32_t>(call_.integer("first_position", given[4]));

    const int64_t offset = call_.integer("offset", given[6]);
    Checker(call_.op(), "scratch", scratch)
        .range("offset", offset, 0, scratch.numel() - stack.param.numel());
    stack.directions = {static_cast<char*>(scratch.data) + offset * size_of(scratch.dtype),
                        scratch.dtype, stack.param.shape, scratch.device};
    return stack;
  }

  nb::str op_;
  Call call_;
  StepOptions extras_;
  TensorView sums_;
  GroupStep::Scalars scalars_;
  int64_t matrix_count_ = 0;
  std::vector<MatrixPasses> groups_;
};

}  // namespace

void bind_matrix_passes(nb::module_& module) {
  const auto or_none = nb::arg().none();
  nb::class_<WavePasses>(module, "WavePasses")
      .def(nb::init<const nb::str&, Any, Any, Any, Any, Any>(), nb::arg(), nb::arg(), nb::arg(),
           or_none, or_none, or_none)
      .def("add", &WavePasses::add)
      .def("workspace_bytes", &WavePasses::workspace_bytes)
      .def("measure", &WavePasses::run<MatrixPass::kMeasure>)
      .def("direct", &WavePasses::run<MatrixPass::kDirect>)
      .def("descend", &WavePasses::run<MatrixPass::kDescend>);
}

}  // namespace rabbet::python
