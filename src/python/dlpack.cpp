#include "python/dlpack.h"

#include <memory>
#include <mutex>
#include <tuple>

#include "cuda/device.h"

namespace rabbet::python {
namespace {

struct Known {
  nb::handle export_dlpack;
  nb::handle is_cupy;
  nb::handle cupy_empty;
  nb::handle cupy_stream;
};
Known known;

using Held = std::vector<nb::object>;

/// What the streams have finished with. CUDA reports that on a thread of its own, which must
/// neither wait for the GIL nor free GPU memory, so the references are dropped by a Python thread.
class Finished {
 public:
  /// Never destroyed, because a stream may report while the process is exiting.
  static Finished& instance() {
    static auto* const kOnly = new Finished;
    return *kOnly;
  }

  void add(Held* held) {
    const std::scoped_lock lock(mutex_);
    held_.emplace_back(held);
    if (is_scheduled_ || is_closed_) return;
    is_scheduled_ = Py_AddPendingCall(
                        [](void*) {
                          instance().release();
                          return 0;
                        },
                        nullptr) == 0;
  }

  /// Needs the GIL.
  void release() {
    std::vector<std::unique_ptr<Held>> released;
    // The lock is given up first, since dropping an array can run any Python code.
    const std::scoped_lock lock(mutex_);
    released.swap(held_);
    is_scheduled_ = false;
  }

  /// From now on the interpreter may be gone.
  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Held>> held_;
  bool is_scheduled_ = false;
  bool is_closed_ = false;
};

}  // namespace

void dlpack::fill_view(const char* op, ArgName name, nb::handle object, const Tensor& tensor,
                       TensorView& view) {
  const auto dtype = dtype_from(tensor.kind, tensor.bits);
  if (!dtype || tensor.lanes != 1) refuse_dtype(op, name, object);
  check_axes(op, name, tensor.ndim);
  const int32_t type = tensor.device_type;
  const bool on_gpu = type == kCuda || type == kCudaManaged;
  if (!on_gpu && type != kCpu && type != kCudaHost) {
    throw ValueError(op, name, " is on a device of DLPack type ", type,
                     "; expected the CPU or CUDA.");
  }
  view.dtype = *dtype;
  view.device = on_gpu ? Device::cuda(tensor.device_id) : Device::cpu();
  view.data =
      tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.shape.assign(std::span(tensor.shape, tensor.ndim));
  if (tensor.strides == nullptr) {
    view.strides = TensorView(nullptr, *dtype, view.shape).strides;
  } else {
    view.strides.assign(std::span(tensor.strides, tensor.ndim));
  }
}

// The capsule is kept and never marked as used, so its own destructor hands the tensor back.
void read_producer(const char* op, ArgName name, nb::handle object, TensorView& view,
                   Array& array) {
  array.owner = known.export_dlpack(op, name.name, object);
  PyObject* capsule = array.owner.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* managed =
        static_cast<dlpack::Versioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->major != dlpack::kMajorVersion) {
      throw TypeError(op, name, " exports DLPack ", managed->major, "; expected version 1.");
    }
    dlpack::fill_view(op, name, object, managed->tensor, view);
    array.read_only = (managed->flags & (dlpack::kReadOnly | dlpack::kCopied)) != 0;
  } else {
    const auto* tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    if (tensor == nullptr) throw nb::python_error();
    dlpack::fill_view(op, name, object, *tensor, view);
    // The old protocol cannot say that an array is immutable, as JAX's are.
    array.read_only = true;
  }
  array.framework = view.device.is_cuda() ? Framework::kCuPy : Framework::kNumPy;
  array.is_foreign = view.device.is_cuda() && !is_true(known.is_cupy, object);
}

void hold_until_done(const std::vector<nb::object>& objects, const Context& ctx) {
  // The main thread may be blocked for long, and so not get to its pending calls.
  Finished::instance().release();
  const detail::gpu::DeviceGuard guard(ctx.device);
  // Whoever captures a graph keeps its inputs alive, and a callback would run at every replay.
  if (ctx.stream != nullptr && detail::gpu::is_capturing(ctx.stream)) return;
  auto held = std::make_unique<Held>(objects);
  detail::gpu::call_when_reached(
      ctx.stream, [](void* data) { Finished::instance().add(static_cast<Held*>(data)); },
      held.get());
  std::ignore = held.release();
}

nb::object allocate_cupy(TensorView& view) {
  // CuPy asks the driver for the current GPU at each allocation.
  const detail::gpu::DeviceGuard guard(view.device);
  nb::object array = known.cupy_empty(as_tuple(view.shape), static_cast<int>(view.dtype));
  view.data = PyLong_AsVoidPtr(array.attr("data").attr("ptr").ptr());
  return array;
}

void* cupy_stream(Device device) { return PyLong_AsVoidPtr(known.cupy_stream(device.index).ptr()); }

void register_producers() {
  known.export_dlpack = keep(helper("export_dlpack"));
  known.is_cupy = keep(helper("is_cupy"));
  known.cupy_empty = keep(helper("cupy_empty"));
  known.cupy_stream = keep(helper("cupy_stream"));
  static PyMethodDef close{"close",
                           [](PyObject*, PyObject*) {
                             Finished::instance().close();
                             return Py_NewRef(Py_None);
                           },
                           METH_NOARGS, nullptr};
  nb::module_::import_("atexit").attr("register")(nb::steal(PyCFunction_New(&close, nullptr)));
}

}  // namespace rabbet::python
