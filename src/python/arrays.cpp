#include "python/arrays.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "core/multi_tensor.h"
#include "cuda/device.h"
#include "python/dlpack.h"
#include "python/torch_calls.h"

namespace rabbet::python {
namespace {

// References that are taken once and never released: they must outlive every call, and cannot be
// dropped after the interpreter has gone.
struct Known {
  nb::handle frameworks;
  nb::handle ndarray;
  nb::handle numpy_empty;
  nb::handle cupy_empty;
  nb::handle dtype_code;
  nb::handle dtype_names[detail::kDTypeCount];  ///< Interned, as a literal is.
  nb::handle export_dlpack;
  nb::handle cupy_stream;

  nb::handle tensor;
  nb::handle parameter;
  nb::handle torch_empty[2];  ///< By DeviceKind.
  nb::handle torch_dtypes[detail::kDTypeCount];
  nb::handle data_ptr;
  nb::handle is_meta_name;
  nb::handle dispatch_modes;
  nb::handle functorch_transform;
  nb::handle is_jit_tracing;
  nb::handle is_neg;
  nb::handle is_conj;
  nb::handle requires_grad_name;
  nb::handle is_grad_enabled;
  nb::handle increment_version;
  const dlpack::ExchangeApi* torch_api = nullptr;
  std::optional<TorchCalls> torch_calls;
};
Known known;

nb::handle keep(nb::object object) { return object.release(); }

bool is_true(nb::handle function, nb::handle argument) {
  PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result).ptr() == Py_True;
}

nb::object as_tuple(const Dims& dims) {
  auto tuple = nb::steal(PyTuple_New(dims.size()));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  }
  return tuple;
}

bool has_type(nb::handle object, nb::handle type) {
  return type.is_valid() &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_plain_tensor(nb::handle object) {
  return object.type().is(known.parameter) || object.type().is(known.tensor);
}

// Long lists are bound by chains of cache misses: on the Python object, on the C++ tensor, and on
// what that points to. These are places in it, in words; a wrong one only wastes a hint.
constexpr int kLineWords[] = {0, 8, 16, 22};
constexpr int kStorageWord = 2;
constexpr int kAutogradWord = 3;
constexpr int kVersionWord = 5;

const char* const* words_of(nb::handle tensor) {
  return reinterpret_cast<const char* const*>(TorchCalls::of(tensor).impl);
}

[[gnu::always_inline]] inline void prefetch_word(nb::handle tensor, int word) {
  __builtin_prefetch(static_cast<const void*>(words_of(tensor) + word));
}

/// Each tensor, and then the start of what one of its words points to.
[[gnu::always_inline]] inline void prefetch_tensors(std::span<PyObject* const> objects,
                                                    int part_word) {
  const auto is_plain = [](PyObject* object) {
    return object != nullptr && is_plain_tensor(object);
  };
  for (PyObject* object : objects) {
    if (!is_plain(object)) continue;
    for (const int word : kLineWords) prefetch_word(object, word);
  }
  for (PyObject* object : objects) {
    const char* part = is_plain(object) ? words_of(object)[part_word] : nullptr;
    if (part == nullptr) continue;
    __builtin_prefetch(part + 16);
    __builtin_prefetch(part + 56);
  }
}

[[gnu::always_inline]] inline std::optional<DType> dtype_from(dlpack::Kind kind, int64_t bits) {
  using Kind = dlpack::Kind;
  const auto nth = [&](DType first, int64_t least_bits, int64_t most_bits) -> std::optional<DType> {
    if (bits < least_bits || bits > most_bits || (bits & (bits - 1)) != 0) return {};
    return static_cast<DType>(static_cast<int>(first) + std::countr_zero<uint64_t>(bits) -
                              std::countr_zero<uint64_t>(least_bits));
  };
  switch (kind) {
    case Kind::kFloat8E4M3FN: return nth(DType::kFloat8E4M3FN, 8, 8);
    case Kind::kBool: return nth(DType::kBool, 8, 8);
    case Kind::kInt: return nth(DType::kInt8, 8, 64);
    case Kind::kUInt: return nth(DType::kUInt8, 8, 64);
    case Kind::kFloat: return bits == 16 ? DType::kFloat16 : nth(DType::kFloat32, 32, 64);
    case Kind::kBFloat: return nth(DType::kBFloat16, 16, 16);
    case Kind::kComplex: return nth(DType::kComplex64, 64, 128);
  }
  return {};
}

[[noreturn]] void refuse_dtype(const char* op, ArgName name, nb::handle object) {
  throw TypeError(op, name, " has dtype ",
                  nb::str(nb::getattr(object, "dtype", nb::str("?"))).c_str(),
                  "; expected a bool, an integer, float16, float32, float64 or a complex dtype, or "
                  "in PyTorch bfloat16 or float8_e4m3fn.");
}

void check_axes(const char* op, ArgName name, int ndim) {
  if (ndim > kMaxDims) {
    throw ValueError(op, name, " has ", ndim, " axes; expected at most ", kMaxDims, ".");
  }
}

void fill_view(const char* op, ArgName name, nb::handle object, const dlpack::Tensor& tensor,
               TensorView& view) {
  const auto dtype = dtype_from(tensor.kind, tensor.bits);
  if (!dtype || tensor.lanes != 1) refuse_dtype(op, name, object);
  check_axes(op, name, tensor.ndim);
  const int32_t type = tensor.device_type;
  const bool on_gpu = type == dlpack::kCuda || type == dlpack::kCudaManaged;
  if (!on_gpu && type != dlpack::kCpu && type != dlpack::kCudaHost) {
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

void read_copy(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array) {
  const nb::object copy = helper("describable_copy")(object);
  view = {};
  array = read_array(op, name, copy, view);
  array.owner = copy;
  array.is_copy = true;
}

[[gnu::always_inline]] inline bool view_tensor(nb::handle object, dlpack::Tensor& tensor) {
  if (known.torch_calls) {
    try {
      known.torch_calls->view(TorchCalls::of(object), &tensor);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }
  if (known.torch_api->view(object.ptr(), &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

void read_tensor(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array) {
  // A FakeTensor has no memory, and a DTensor's address is 0.
  if (!is_plain_tensor(object) && !is_true(helper("holds_data"), object)) {
    throw TypeError(op, name, " is a ", nb::inst_name(object).c_str(),
                    ", which has no memory of its own; expected a plain tensor.");
  }
  dlpack::Tensor tensor;
  if (!view_tensor(object, tensor)) {
    throw TypeError(op, name, " is ", nb::str(helper("describe_tensor")(object)).c_str(),
                    "; expected a dense tensor with memory on the CPU or CUDA.");
  }
  fill_view(op, name, object, tensor, view);
  array.framework = Framework::kTorch;
}

/// DLPack does not show that a tensor is lazily negated or conjugated.
bool is_lazy(nb::handle tensor, DType dtype) {
  const auto& calls = known.torch_calls;
  return (calls ? calls->is_neg(TorchCalls::of(tensor)) : is_true(known.is_neg, tensor)) ||
         (detail::kComplexes.contains(dtype) && is_true(known.is_conj, tensor));
}

std::optional<dlpack::Kind> kind_of_format(char code) {
  using Kind = dlpack::Kind;
  if (code == '?') return Kind::kBool;
  if (code == 'Z') return Kind::kComplex;
  if (std::strchr("efd", code) != nullptr) return Kind::kFloat;
  if (std::strchr("bhilq", code) != nullptr) return Kind::kInt;
  if (std::strchr("BHILQ", code) != nullptr) return Kind::kUInt;
  return {};
}

void read_ndarray(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    refuse_dtype(op, name, object);
  }
  // The memory belongs to the array, and so outlives the buffer.
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  const char* format = buffer.format + std::strspn(buffer.format, "@=<>^");
  const auto kind = kind_of_format(*format);
  const auto dtype = kind ? dtype_from(*kind, 8 * buffer.itemsize) : std::nullopt;
  if (!dtype) refuse_dtype(op, name, object);
  check_axes(op, name, buffer.ndim);

  bool describable = buffer.format[0] != '>';
  view = {};
  view.data = buffer.buf;
  view.dtype = *dtype;
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    view.shape.push_back(buffer.shape[axis]);
    view.strides.push_back(buffer.strides[axis] / buffer.itemsize);
    describable &= buffer.shape[axis] <= 1 || buffer.strides[axis] % buffer.itemsize == 0;
  }
  if (!describable) read_copy(op, name, object, view, array);
  array.read_only = buffer.readonly != 0;
}

// The capsule is kept and never marked as used, so its own destructor hands the tensor back.
void read_producer(const char* op, ArgName name, nb::handle object, TensorView& view,
                   Array& array) {
  array.owner = known.export_dlpack(object);
  PyObject* capsule = array.owner.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* managed =
        static_cast<dlpack::Versioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->major != dlpack::kMajorVersion) {
      throw TypeError(op, name, " exports DLPack ", managed->major, "; expected version 1.");
    }
    fill_view(op, name, object, managed->tensor, view);
    array.read_only = (managed->flags & (dlpack::kReadOnly | dlpack::kCopied)) != 0;
  } else {
    const auto* tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    if (tensor == nullptr) throw nb::python_error();
    fill_view(op, name, object, *tensor, view);
    // The old protocol cannot say that an array is immutable, as JAX's are.
    array.read_only = true;
  }
  array.framework = view.device.is_cuda() ? Framework::kCuPy : Framework::kNumPy;
}

/// NumPy does this for its own arrays, and PyTorch does not. Without it, the page faults of a large
/// new result can take longer than the operator. A refusal changes only the time.
void ask_for_huge_pages([[maybe_unused]] const TensorView& view) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePageBytes = 2 << 20;
  const auto skipped =
      static_cast<int64_t>(-reinterpret_cast<uintptr_t>(view.data) % kHugePageBytes);
  const int64_t pages = (view.numel() * size_of(view.dtype) - skipped) / kHugePageBytes;
  if (pages > 1)
    madvise(static_cast<char*>(view.data) + skipped, pages * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

nb::object empty_tensor(const TensorView& view) {
  try {
    return known.torch_empty[static_cast<int>(view.device.kind)](
        as_tuple(view.shape), as_tuple(view.strides),
        known.torch_dtypes[static_cast<int>(view.dtype)]);
  } catch (const nb::python_error& error) {
    nb::module_::import_("rabbet._torch.out_of_memory")
        .attr("raise_if_that")(error.value(), view.device.is_cuda());
    throw;
  }
}

}  // namespace

bool is_tensor(nb::handle object) {
  return is_plain_tensor(object) || has_type(object, known.tensor);
}

bool is_array(nb::handle object) {
  if (PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr())) return false;
  if (is_tensor(object) || has_type(object, known.ndarray)) return true;
  return nb::hasattr(object, "__dlpack__") && !is_true(helper("is_numpy_scalar"), object);
}

Array read_array(const char* op, ArgName name, nb::handle object, TensorView& view, bool plain) {
  Array array;
  if (is_tensor(object)) {
    read_tensor(op, name, object, view, array);
    if (!plain && is_lazy(object, view.dtype)) read_copy(op, name, object, view, array);
  } else if (has_type(object, known.ndarray)) {
    read_ndarray(op, name, object, view, array);
  } else if (nb::hasattr(object, "__dlpack__")) {
    read_producer(op, name, object, view, array);
  } else {
    throw TypeError(op, name, " is of type ", nb::inst_name(object).c_str(),
                    "; expected a NumPy, PyTorch or CuPy array, or another with __dlpack__.");
  }
  return array;
}

void view_plain_tensors(std::span<PyObject* const> objects, detail::TensorRef* refs) {
  std::fill_n(refs, objects.size(), detail::TensorRef{});
  if (!known.torch_calls) return;
  prefetch_tensors(objects, kStorageWord);
  for (size_t i = 0; i < objects.size(); ++i) {
    dlpack::Tensor tensor;
    if (objects[i] == nullptr || !is_plain_tensor(objects[i]) || !view_tensor(objects[i], tensor))
      continue;
    const auto dtype = dtype_from(tensor.kind, tensor.bits);
    const bool on_gpu = tensor.device_type == dlpack::kCuda;
    if (!dtype || tensor.lanes != 1 || tensor.ndim > kMaxDims || tensor.byte_offset != 0 ||
        tensor.strides == nullptr || (!on_gpu && tensor.device_type != dlpack::kCpu) ||
        is_lazy(objects[i], *dtype)) {
      continue;
    }
    refs[i] = {tensor.data,    tensor.shape,
               tensor.strides, on_gpu ? Device::cuda(tensor.device_id) : Device::cpu(),
               tensor.ndim,    *dtype};
  }
}

void prefetch_grads(std::span<PyObject* const> objects) {
  if (known.torch_calls) prefetch_tensors(objects, kAutogradWord);
}

nb::object helper(const char* name) { return known.frameworks.attr(name); }

nb::object allocate(Framework framework, TensorView& view) {
  const int code = static_cast<int>(view.dtype);
  nb::object array;
  if (framework == Framework::kNumPy) {
    array = known.numpy_empty(as_tuple(view.shape), code);
  } else {
    // Both frameworks allocate on the current GPU.
    const detail::gpu::DeviceGuard guard(view.device);
    array = framework == Framework::kCuPy ? known.cupy_empty(as_tuple(view.shape), code)
                                          : empty_tensor(view);
  }
  if (framework == Framework::kCuPy) {
    view.data = PyLong_AsVoidPtr(array.attr("data").attr("ptr").ptr());
  } else if (framework == Framework::kTorch) {
    view.data = PyLong_AsVoidPtr(known.data_ptr(array).ptr());
    if (!view.device.is_cuda()) ask_for_huge_pages(view);
  } else {
    TensorView made;
    read_array("rabbet", "a new array", array, made, true);
    view.data = made.data;
  }
  return array;
}

int dtype_code(nb::handle dtype) {
  for (int code = 0; code < detail::kDTypeCount; ++code) {
    if (dtype.is(known.torch_dtypes[code]) || dtype.is(known.dtype_names[code])) return code;
  }
  return nb::cast<int>(known.dtype_code(dtype));
}

void* current_stream(Framework framework, Device device) {
  if (framework != Framework::kTorch)
    return PyLong_AsVoidPtr(known.cupy_stream(device.index).ptr());
  void* stream = nullptr;
  if (known.torch_api->current_stream(dlpack::kCuda, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

bool torch_records_gradients() { return known.is_grad_enabled().ptr() == Py_True; }

bool requires_grad(nb::handle tensor) {
  if (known.torch_calls) return known.torch_calls->requires_grad(TorchCalls::of(tensor).impl);
  return nb::getattr(tensor, known.requires_grad_name).ptr() == Py_True;
}

bool needs_dispatcher(nb::handle tensor, bool differentiable) {
  if (!is_plain_tensor(tensor)) return true;
  return nb::getattr(tensor, known.is_meta_name).ptr() == Py_True ||
         PyObject_IsTrue(known.dispatch_modes().ptr()) != 0 ||
         !known.functorch_transform().is_none() || known.is_jit_tracing().ptr() == Py_True ||
         (differentiable && requires_grad(tensor) && torch_records_gradients());
}

void bump_versions(std::span<const nb::object> tensors) {
  if (!known.torch_calls) {
    nb::list listed;
    for (const nb::object& tensor : tensors) listed.append(tensor);
    known.increment_version(listed);
    return;
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (i + 24 < tensors.size()) __builtin_prefetch(&TorchCalls::of(tensors[i + 24]));
    if (i + 16 < tensors.size()) {
      for (const int word : {kVersionWord, kLineWords[3]}) prefetch_word(tensors[i + 16], word);
    }
    if (i + 8 < tensors.size()) __builtin_prefetch(words_of(tensors[i + 8])[kVersionWord]);
    const TorchCalls::Tensor& tensor = TorchCalls::of(tensors[i]);
    if (!known.torch_calls->is_inference(tensor)) known.torch_calls->bump_version(tensor);
  }
}

bool use_torch_calls(bool wanted) {
  known.torch_calls.reset();
  if (wanted)
    known.torch_calls =
        TorchCalls::find(reinterpret_cast<const void*>(known.torch_api->view), known.tensor());
  return known.torch_calls.has_value();
}

void register_frameworks(nb::handle module) {
  known.frameworks = module.inc_ref();
  known.ndarray = keep(nb::module_::import_("numpy").attr("ndarray"));
  known.numpy_empty = keep(helper("numpy_empty"));
  known.dtype_code = keep(helper("dtype_code"));
  for (int code = 0; code < detail::kDTypeCount; ++code) {
    known.dtype_names[code] = PyUnicode_InternFromString(name_of(static_cast<DType>(code)));
  }
  known.cupy_empty = keep(helper("cupy_empty"));
  known.export_dlpack = keep(helper("export_dlpack"));
  known.cupy_stream = keep(helper("cupy_stream"));
}

void register_torch(nb::handle torch, nb::handle cpu_empty, nb::handle cuda_empty) {
  const nb::object tensor = torch.attr("Tensor");
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(tensor.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  if (api == nullptr || api->view == nullptr) {
    throw Error("rabbet", "this PyTorch has no DLPack exchange API of version 1.");
  }
  known.torch_api = api;
  known.torch_empty[static_cast<int>(DeviceKind::kCpu)] = cpu_empty.inc_ref();
  known.torch_empty[static_cast<int>(DeviceKind::kCuda)] = cuda_empty.inc_ref();
  for (int code = 0; code < detail::kDTypeCount; ++code) {
    known.torch_dtypes[code] = keep(torch.attr(name_of(static_cast<DType>(code))));
  }
  known.parameter = keep(torch.attr("nn").attr("Parameter"));
  known.data_ptr = keep(tensor.attr("data_ptr"));
  known.is_meta_name = PyUnicode_InternFromString("is_meta");
  const nb::object native = torch.attr("_C");
  known.dispatch_modes = keep(native.attr("_len_torch_dispatch_stack"));
  known.functorch_transform = keep(native.attr("_functorch").attr("peek_interpreter_stack"));
  known.is_jit_tracing = keep(native.attr("_is_tracing"));
  known.is_neg = keep(tensor.attr("is_neg"));
  known.is_conj = keep(tensor.attr("is_conj"));
  known.requires_grad_name = PyUnicode_InternFromString("requires_grad");
  known.is_grad_enabled = keep(torch.attr("is_grad_enabled"));
  known.increment_version = keep(native.attr("_increment_version"));
  known.tensor = keep(tensor);
  use_torch_calls(true);
}

}  // namespace rabbet::python
