#include "python/call.h"

#include <nanobind/stl/complex.h>

#include <algorithm>
#include <cstring>

#include "cuda/device.h"
#include "python/dlpack.h"

namespace rabbet::python {
namespace {

[[noreturn]] void refuse_type(const char* op, ArgName name, nb::handle object, const char* wanted) {
  PyErr_Clear();
  throw TypeError(op, name, " is of type ", nb::inst_name(object).c_str(), "; expected ", wanted,
                  ".");
}

}  // namespace

void Call::note(Framework framework, Device device) {
  if (!has_array_) {
    has_array_ = true;
    framework_ = framework;
    device_ = device;
  }
  spans_devices_ |= device != device_;
  if (!device.is_cuda()) return;
  if (!gpu_framework_) gpu_framework_ = framework;
  mixes_gpu_frameworks_ |= framework != *gpu_framework_;
}

void Call::note(const Array& array, Device device) {
  note(array.framework, device);
  only_checks_ |= array.framework == Framework::kOutline;
  if (array.owner.is_valid()) (array.is_foreign ? foreign_ : held_).push_back(array.owner);
}

void Call::note_written(ArgName name, nb::handle tensor) {
  if (written_tensors_.empty()) records_gradients_ = torch_records_gradients();
  if (records_gradients_ && requires_grad(tensor)) {
    throw Error(
        op_, name,
        " requires grad, and writing to it has no gradient; call this under torch.no_grad().");
  }
  written_tensors_.push_back(tensor);
}

TensorView Call::input(ArgName name, nb::handle object) {
  TensorView view;
  read_input(name, object, view);
  return view;
}

std::optional<TensorView> Call::optional_input(ArgName name, nb::handle object) {
  if (object.is_none()) return {};
  return input(name, object);
}

void Call::read_input(ArgName name, nb::handle object, TensorView& view) {
  const Array array = read_array(op_, name, object, view);
  note(array, view.device);
}

void Call::read_own(ArgName name, nb::handle object, TensorView& view) {
  const Array array = read_array(op_, name, object, view, true);
  note(array, view.device);
}

void Call::read_output(ArgName name, nb::handle object, TensorView& view) {
  const Array array = read_array(op_, name, object, view);
  if (array.read_only) throw ValueError(op_, name, " is read-only; expected a writable array.");
  if (array.framework == Framework::kTorch) {
    hold(nb::borrow(object));
    note_written(name, object);
  }
  if (array.is_copy) {
    // An array that is passed twice must get one copy, or the first update would be lost.
    const auto earlier = std::ranges::find_if(
        write_backs_, [&](const WriteBack& entry) { return entry.argument.is(object); });
    if (earlier != write_backs_.end()) {
      return read_own(name, earlier->copy, view);
    }
    if (nb::cast<bool>(helper("overlaps_itself")(object))) {
      throw ValueError(op_, name, " overlaps itself; expected an address for each element.");
    }
    write_backs_.push_back({nb::borrow(object), array.owner});
  }
  note(array, view.device);
}

nb::tuple Call::hold_list(const char* name, nb::handle list) {
  if (!PyList_Check(list.ptr()) && !PyTuple_Check(list.ptr())) {
    refuse_type(op_, name, list, "a list of arrays");
  }
  const nb::tuple items(list);
  held_.push_back(items);
  return items;
}

void Call::result(TensorView& slot, const Dims& shape, DType dtype) {
  slot = TensorView(nullptr, dtype, shape, device_);
  results_[result_count_++].slot = &slot;
}

void Call::result(TensorView& slot, const Dims& shape, DType dtype, nb::handle out) {
  if (out.is_none()) return result(slot, shape, dtype);
  read_output("out", out, slot);
  wanted_out_dtype_ = dtype;
  out_ = &slot;
  results_[result_count_++] = {nullptr, nb::borrow(out)};
}

int64_t Call::integer(ArgName name, nb::handle object) const {
  const auto index = nb::steal(PyNumber_Index(object.ptr()));
  if (!index.is_valid()) refuse_type(op_, name, object, "an integer");
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  // Every limit lies well inside, so the nearest int64 is refused or clamped as the number would
  // be.
  if (overflow != 0) return overflow > 0 ? INT64_MAX : INT64_MIN;
  return value;
}

double Call::real(ArgName name, nb::handle object) const {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) refuse_type(op_, name, object, "a real number");
  return value;
}

std::optional<double> Call::optional_real(ArgName name, nb::handle object) const {
  if (object.is_none()) return {};
  return real(name, object);
}

std::complex<double> Call::number(ArgName name, nb::handle object) const {
  if (PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr()))
    return real(name, object);
  std::complex<double> value;
  if (!nb::try_cast(object, value)) refuse_type(op_, name, object, "a number");
  return value;
}

DType Call::dtype(const char* name, nb::handle object, detail::DTypeSet accepted) const {
  const int code = dtype_code(object);
  if (code < 0 || !accepted.contains(static_cast<DType>(code))) {
    throw TypeError(op_, name, " is ", nb::repr(object).c_str(), "; expected ", accepted, ".");
  }
  return static_cast<DType>(code);
}

std::variant<double, TensorView> Call::scalar(const char* name, nb::handle object) {
  if (!is_array(object)) return real(name, object);
  TensorView view;
  const Array array = read_array(op_, name, object, view);
  const detail::Checker check(op_, name, view);
  check.input(name, view, detail::kFloats);
  check.one_element(name, view);
  if (view.device.is_cuda()) {
    note(array, view.device);
    return view;
  }
  if (array.framework == Framework::kOutline) return 1.0;
  alignas(double) char aligned[sizeof(double)];
  std::memcpy(aligned, view.data, size_of(view.dtype));
  return detail::load_float<double>(aligned, view.dtype, 0);
}

void Call::allocate_results() {
  // The operator takes its dtype from `out`, and so cannot see that another was asked for.
  if (out_ != nullptr && out_->dtype != wanted_out_dtype_) {
    throw TypeError(op_, "out has dtype ", out_->dtype, "; expected ", wanted_out_dtype_, ".");
  }
  if (only_checks_) return;
  for (Result& result : std::span(results_, result_count_)) {
    if (result.slot == nullptr) continue;
    TensorView& slot = *result.slot;
    const bool torch_only = slot.dtype == DType::kBFloat16 || slot.dtype == DType::kFloat8E4M3FN;
    if (torch_only && framework_ != Framework::kTorch) {
      throw TypeError(op_, "the result would be ", slot.dtype,
                      ", which needs the first array to be a PyTorch tensor; expected another "
                      "dtype for NumPy and CuPy.");
    }
    result.array = allocate(framework_, slot);
  }
}

Framework Call::framework_on(Device device) const {
  return device.is_cuda() ? gpu_framework_.value_or(framework_) : Framework::kNumPy;
}

Context Call::prepare(Device device, size_t workspace_bytes) {
  Context ctx{.device = device, .workspace_bytes = workspace_bytes};
  if (only_checks_) return ctx;
  // A GPU allocator hands a freed block only to later work on the same stream, so the workspace may
  // be dropped when the call returns, with the kernels still queued.
  if (workspace_bytes > 0) {
    TensorView bytes(nullptr, DType::kUInt8, {static_cast<int64_t>(workspace_bytes)}, device);
    held_.push_back(allocate(framework_on(device), bytes));
    ctx.workspace = bytes.data;
  }
  if (device.is_cuda()) ctx.stream = current_stream(framework_on(device), device);
  return ctx;
}

void Call::launch(const Context& ctx, detail::FunctionRef<void(const Context&)> body) {
  if (only_checks_) return;
  const Device device = ctx.device;
  const std::optional<void*> other = other_stream(framework_on(device), ctx);
  if (const nb::gil_scoped_release unlocked; other) {
    const detail::gpu::DeviceGuard guard(device);
    detail::gpu::order_streams(*other, ctx.stream);
    body(ctx);
    detail::gpu::order_streams(ctx.stream, *other);
  } else {
    body(ctx);
  }
  if (!foreign_.empty() && device.is_cuda()) hold_until_done(foreign_, ctx);
}

std::optional<void*> Call::other_stream(Framework framework, const Context& ctx) const {
  if (!mixes_gpu_frameworks_ || !ctx.device.is_cuda()) return {};
  void* other = current_stream(
      framework == Framework::kTorch ? Framework::kCuPy : Framework::kTorch, ctx.device);
  if (other == ctx.stream) return {};
  // A graph cannot wait for a stream outside it. The default stream is never being captured.
  const detail::gpu::DeviceGuard guard(ctx.device);
  for (void* stream : {ctx.stream, other}) {
    if (stream != nullptr && detail::gpu::is_capturing(stream)) return {};
  }
  return other;
}

nb::object Call::finish() {
  for (const WriteBack& entry : write_backs_) helper("write_back")(entry.argument, entry.copy);
  if (!written_tensors_.empty()) bump_versions(written_tensors_);
  if (result_count_ == 0 || only_checks_) return nb::none();
  if (result_count_ == 1) return results_[0].array;
  auto arrays = nb::steal(PyTuple_New(result_count_));
  if (!arrays.is_valid()) throw nb::python_error();
  for (int i = 0; i < result_count_; ++i) {
    PyTuple_SetItem(arrays.ptr(), i, results_[i].array.release().ptr());
  }
  return arrays;
}

}  // namespace rabbet::python
