#include "python/torch.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>

#include "cuda/survey.h"
#include "python/dlpack.h"
#include "python/torch_private.h"
#include "rabbet/runtime.h"

namespace rabbet::python {
namespace {

struct Known {
  nb::handle tensor;
  nb::handle parameter;
  nb::handle dtypes[detail::kDTypeCount];
  nb::handle data_ptr;
  nb::handle is_neg;
  nb::handle is_conj;
  nb::handle grad_name;
  nb::handle is_meta_name;
  nb::handle requires_grad_name;
  nb::handle is_grad_enabled;
  const dlpack::ExchangeApi* exchange = nullptr;
  std::optional<TorchInternals> internals;
  std::optional<TensorFields> fields;

  // rabbet._torch.tensors, and what each call needs of it.
  nb::handle support;
  nb::handle quick_empty[2];  ///< By DeviceKind; None where PyTorch has no such function.
  nb::handle current_gpu;
  nb::handle dispatch_modes;
  nb::handle functorch_transform;
  nb::handle jit_tracing;
  nb::handle forward_mode_dict;
  nb::handle forward_mode_key;
};
Known known;

bool is_plain_tensor(nb::handle object) {
  return object.type().is(known.parameter) || object.type().is(known.tensor);
}

/// A FakeTensor has no memory, and a DTensor's address is 0.
bool owns_memory(nb::handle tensor) {
  return is_plain_tensor(tensor) || is_true(known.support.attr("owns_memory"), tensor);
}

[[gnu::always_inline]] inline bool view_tensor(nb::handle object, dlpack::Tensor& tensor) {
  if (known.internals) {
    try {
      known.internals->view(object, &tensor);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }
  if (known.exchange->view(object.ptr(), &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

Storage storage_of(nb::handle tensor) {
  if (known.internals) return TorchInternals::storage(tensor);
  const nb::object storage = known.support.attr("storage_of")(tensor);
  return {nb::cast<uintptr_t>(storage[0]), nb::cast<int64_t>(storage[1])};
}

/// The bytes from the start of the storage to the end of the last element, or 0 without elements.
[[gnu::always_inline]] inline int64_t bytes_reached(const dlpack::Tensor& tensor, Storage storage) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const auto first = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  // For a storage with no address, some versions of PyTorch give null whatever the view's offset.
  const auto skipped = storage.address == 0 ? 0 : static_cast<int64_t>(first - storage.address);
  return skipped + (last + 1) * (tensor.bits / 8);
}

/// DLPack does not show that a tensor is lazily negated or conjugated.
bool is_lazy(nb::handle tensor, DType dtype) {
  return (known.internals ? known.internals->is_neg(tensor) : is_true(known.is_neg, tensor)) ||
         (detail::kComplexes.contains(dtype) && is_true(known.is_conj, tensor));
}

/// Asks PyTorch. The ref has null data unless DLPack describes the tensor as it is.
detail::TensorRef ask_for_ref(nb::handle object) {
  dlpack::Tensor tensor;
  if (!view_tensor(object, tensor)) return {};
  const auto dtype = dlpack::dtype_from(tensor.kind, tensor.bits);
  const bool on_gpu = tensor.device_type == dlpack::kCuda;
  const Storage storage = TorchInternals::storage(object);
  if (!dtype || tensor.lanes != 1 || tensor.ndim > kMaxDims || tensor.byte_offset != 0 ||
      tensor.strides == nullptr || (!on_gpu && tensor.device_type != dlpack::kCpu) ||
      storage.address == 0 || bytes_reached(tensor, storage) > storage.bytes ||
      is_lazy(object, *dtype)) {
    return {};
  }
  return {tensor.data,    tensor.shape,
          tensor.strides, on_gpu ? Device::cuda(tensor.device_id) : Device::cpu(),
          tensor.ndim,    *dtype};
}

constexpr size_t kShortBlock = 32;
constexpr size_t kLongBlock = 2048;

/// A parallel_for of work that takes one thread under a millisecond. On a busy host, a team waits
/// far longer than that for a member that has lost its core. So after such a wait the caller works
/// alone, for long enough that the waits add up to little. The GIL guards the time.
void share_unless_busy(int64_t count, detail::FunctionRef<void(int64_t, int64_t)> body) {
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kGrain = 128;
  constexpr std::chrono::milliseconds kLongWait(2);
  constexpr int kPauseOverWait = 50;
  static Clock::time_point alone_until;
  const Clock::time_point start = Clock::now();
  if (start < alone_until) return body(0, count);
  detail::parallel_for(count, kGrain, body);
  const Clock::duration taken = Clock::now() - start;
  if (taken > kLongWait) alone_until = start + kPauseOverWait * taken;
}

/// Calls visit(first, tensors) on runs of the objects' C++ tensors, with null for whatever is not a
/// plain tensor. Other threads may take some of the runs, but only this one looks at the Python
/// objects. It writes their reference counts, which is slow once another core has read them.
template <class Visit>
void share_tensors(std::span<PyObject* const> objects, const Visit& visit) {
  const auto unwrap = [&](std::span<TensorWords> tensors) {
    constexpr size_t kAhead = 16;
    for (size_t i = 0; i < objects.size(); ++i) {
      if (i + kAhead < objects.size()) __builtin_prefetch(objects[i + kAhead]);
      if (objects[i] != nullptr && is_plain_tensor(objects[i])) tensors[i] = nb::handle(objects[i]);
    }
    return tensors.first(objects.size());
  };
  if (objects.size() <= kShortBlock) {
    std::array<TensorWords, kShortBlock> tensors;
    return visit(0, unwrap(tensors));
  }
  std::vector<TensorWords> room(objects.size());
  const std::span tensors = unwrap(room);
  if (tensors.size() < kLongBlock / 2) return visit(0, tensors);
  share_unless_busy(std::ssize(tensors), [&](int64_t begin, int64_t end) {
    visit(begin, tensors.subspan(begin, end - begin));
  });
}

/// Calls visit(place, tensor) for each tensor. Some places earlier it asks for the tensor's fields,
/// and then for the part that `prefetch_part` does.
template <void (*prefetch_part)(TensorWords), class Visit>
[[gnu::always_inline]] inline void visit_prefetched(std::span<const TensorWords> tensors,
                                                    const Visit& visit) {
  constexpr int64_t kAhead = 8;
  const auto at = [&](int64_t place) {
    return place < 0 || place >= std::ssize(tensors) ? TensorWords() : tensors[place];
  };
  for (int64_t place = -2 * kAhead; place < std::ssize(tensors); ++place) {
    if (const TensorWords later = at(place + 2 * kAhead)) TorchInternals::prefetch_tensor(later);
    if (const TensorWords soon = at(place + kAhead)) prefetch_part(soon);
    if (place >= 0) visit(place, tensors[place]);
  }
}

bool is_meta(nb::handle tensor) {
  if (known.internals && TorchInternals::storage(tensor).address != 0) return false;
  return nb::getattr(tensor, known.is_meta_name).ptr() == Py_True;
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
  const nb::handle quick = known.quick_empty[static_cast<int>(view.device.kind)];
  const nb::handle dtype = known.dtypes[static_cast<int>(view.dtype)];
  const bool on_gpu = view.device.is_cuda();
  try {
    // The quick function takes no device. It uses PyTorch's own idea of the current GPU, which need
    // not be CUDA's, so a guard of ours would not steer it.
    if (!quick.is_none() && (!on_gpu || detail::gpu::survey().gpus.size() == 1 ||
                             nb::cast<int>(known.current_gpu()) == view.device.index)) {
      return quick(as_tuple(view.shape), as_tuple(view.strides), dtype);
    }
    return known.support.attr("empty")(as_tuple(view.shape), as_tuple(view.strides), dtype,
                                       on_gpu ? view.device.index : -1);
  } catch (const nb::python_error& error) {
    known.support.attr("raise_if_out_of_memory")(error.value(), on_gpu);
    throw;
  }
}

/// What the tensors among a call's arguments ask for.
class Needs {
 public:
  void add(PyObject* argument) {
    const bool is_list = PyList_Check(argument);
    if (!is_list && !PyTuple_Check(argument)) return add_item(argument, true);
    const auto item = is_list ? PyList_GetItem : PyTuple_GetItem;
    // Each look inside a tensor is a cache miss, which a long list is spared where it can be.
    constexpr Py_ssize_t kLong = 16;
    if (Py_SIZE(argument) > kLong && !torch_records_gradients()) knows_gradient_ = true;
    for (Py_ssize_t i = 0; i < Py_SIZE(argument); ++i) {
      if (i + kLong < Py_SIZE(argument)) __builtin_prefetch(item(argument, i + kLong));
      // A list is on the meta device as a whole, or else the kernel's own checks refuse it.
      add_item(item(argument, i), i == 0);
    }
  }

  [[nodiscard]] int total() const {
    if (!has_tensor_) return 0;
    const auto ask = [](nb::handle function) {
      PyObject* answer = PyObject_CallNoArgs(function.ptr());
      if (answer == nullptr) throw nb::python_error();
      return nb::steal(answer);
    };
    int flags = flags_;
    if (PyObject_IsTrue(ask(known.dispatch_modes).ptr()) != 0 ||
        ask(known.jit_tracing).ptr() == Py_True) {
      flags |= kNeedsDispatcher;
    }
    if (!ask(known.functorch_transform).is_none()) flags |= kNeedsDispatcher | kNeedsTransform;
    PyObject* level = PyDict_GetItem(known.forward_mode_dict.ptr(), known.forward_mode_key.ptr());
    if (level == nullptr || PyLong_AsLong(level) >= 0) flags |= kNeedsTangents;
    return flags;
  }

 private:
  void add_item(nb::handle item, bool may_be_meta) {
    const bool plain = is_plain_tensor(item);
    if (!plain && (item.is_none() || !has_type(item, known.tensor))) return;
    has_tensor_ = true;
    if (!plain || (may_be_meta && is_meta(item))) flags_ |= kNeedsDispatcher;
    if (!knows_gradient_ && requires_grad(item)) {
      knows_gradient_ = true;
      if (torch_records_gradients()) flags_ |= kNeedsGradient;
    }
  }

  int flags_ = 0;
  bool has_tensor_ = false;
  bool knows_gradient_ = false;
};

}  // namespace

bool is_tensor(nb::handle object) {
  return is_plain_tensor(object) || has_type(object, known.tensor);
}

std::optional<Device> device_of_tensor(nb::handle object) {
  dlpack::Tensor tensor;
  if (!owns_memory(object) || !view_tensor(object, tensor)) return {};
  return tensor.device_type == dlpack::kCuda ? Device::cuda(tensor.device_id) : Device::cpu();
}

void read_tensor(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array,
                 bool plain) {
  if (!owns_memory(object)) {
    throw TypeError(op, name, " is a ", nb::inst_name(object).c_str(),
                    ", which has no memory of its own; expected a plain tensor.");
  }
  dlpack::Tensor tensor;
  if (!view_tensor(object, tensor)) {
    throw TypeError(op, name, " is ", nb::str(known.support.attr("describe")(object)).c_str(),
                    "; expected a dense tensor with memory on the CPU or CUDA.");
  }
  dlpack::fill_view(op, name, object, tensor, view);
  array.framework = Framework::kTorch;

  const Storage storage = storage_of(object);
  const int64_t reached = bytes_reached(tensor, storage);
  if (reached > storage.bytes) {
    throw ValueError(op, name, " needs ", reached, " bytes of a storage that has ", storage.bytes,
                     ", as after FSDP has freed it; expected a tensor whose memory is all there.");
  }
  // Autograd gives some gradients as a ZeroTensor, whose storage has a size but no address.
  const bool is_zero = reached > 0 && storage.address == 0;
  if (is_zero || (!plain && is_lazy(object, view.dtype))) read_copy(op, name, object, view, array);
}

size_t TensorBlock::rows_for(size_t count) {
  const bool is_shared = count >= kLongBlock && known.fields && num_threads() > 1;
  return is_shared ? kLongBlock : detail::smaller(count, kShortBlock);
}

std::span<PyObject*> TensorBlock::resize(size_t count) {
  if (count > objects_.size()) {
    objects_.resize(count);
    refs_.resize(count);
    if (count >= kLongBlock) shapes_.resize(count);
  }
  return {objects_.data(), count};
}

void TensorBlock::view(size_t count) {
  const auto read = [&](int64_t place, TensorWords tensor) {
    detail::TensorRef& ref = refs_[place];
    if (!tensor || !known.fields || !known.fields->read(tensor, ref)) {
      ref = {};
    } else if (!shapes_.empty() && ref.ndim <= 2) {
      SmallShape& copy = shapes_[place];
      copy = {{ref.shape[0], ref.shape[1]}, {ref.strides[0], ref.strides[1]}};
      ref.shape = copy.sizes;
      ref.strides = copy.strides;
    }
  };
  if (!known.internals) {
    std::ranges::fill(refs_, detail::TensorRef{});
    return;
  }
  share_tensors({objects_.data(), count}, [&](int64_t first, std::span<const TensorWords> run) {
    visit_prefetched<TorchInternals::prefetch_storage>(
        run, [&](int64_t i, TensorWords tensor) { read(first + i, tensor); });
  });
  // Only this thread may ask PyTorch about what is left.
  for (size_t place = 0; place < count; ++place) {
    PyObject* object = objects_[place];
    detail::TensorRef& ref = refs_[place];
    if (ref.data != nullptr || object == nullptr || !is_plain_tensor(object)) continue;
    ref = ask_for_ref(object);
    if (known.fields && ref.data != nullptr) known.fields->learn(object, ref);
  }
}

void find_grads(std::span<PyObject* const> tensors, std::span<nb::object> grads) {
  std::vector<PyObject*> found(tensors.size());
  const auto find = [&](int64_t first, std::span<const TensorWords> run) {
    std::array<PyObject* const*, kShortBlock> places;
    for (size_t done = 0; done < run.size(); done += kShortBlock) {
      const auto some = run.subspan(done, detail::smaller(run.size() - done, kShortBlock));
      visit_prefetched<TorchInternals::prefetch_autograd>(some, [&](int64_t i, TensorWords tensor) {
        const void* grad = tensor ? TensorFields::grad_of(tensor) : nullptr;
        places[i] = grad == nullptr ? nullptr : known.fields->python_object_of(grad);
        __builtin_prefetch(static_cast<const void*>(places[i]));
      });
      for (size_t i = 0; i < some.size(); ++i) {
        if (places[i] != nullptr) found[first + done + i] = *places[i];
      }
    }
  };
  if (known.fields) share_tensors(tensors, find);
  // All are held before Python runs, which could drop one.
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < found.size() + kAhead; ++i) {
    if (i < found.size()) __builtin_prefetch(found[i]);
    if (i >= kAhead) grads[i - kAhead] = nb::borrow(found[i - kAhead]);
  }
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == nullptr) grads[i] = nb::getattr(tensors[i], known.grad_name);
  }
}

nb::object allocate_tensor(TensorView& view) {
  nb::object tensor = empty_tensor(view);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a storage's address is kept as a number
  view.data = known.internals ? reinterpret_cast<void*>(TorchInternals::storage(tensor).address)
                              : PyLong_AsVoidPtr(known.data_ptr(tensor).ptr());
  if (!view.device.is_cuda()) ask_for_huge_pages(view);
  return tensor;
}

void* torch_stream(Device device) {
  void* stream = nullptr;
  if (known.exchange->current_stream(dlpack::kCuda, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

nb::handle torch_dtype(int code) { return known.dtypes[code]; }

bool torch_records_gradients() { return known.is_grad_enabled().ptr() == Py_True; }

bool requires_grad(nb::handle tensor) {
  if (known.internals) return known.internals->requires_grad(tensor);
  return nb::getattr(tensor, known.requires_grad_name).ptr() == Py_True;
}

void bump_versions(std::span<const nb::handle> tensors) {
  if (known.internals) return known.internals->bump_versions(tensors);
  nb::list listed;
  for (const nb::handle tensor : tensors) listed.append(tensor);
  known.support.attr("increment_version")(listed);
}

int torch_needs(std::span<PyObject* const> arguments) {
  if (!known.tensor.is_valid()) return 0;
  Needs needs;
  for (PyObject* argument : arguments) needs.add(argument);
  return needs.total();
}

int use_torch_internals(int level) {
  known.internals.reset();
  known.fields.reset();
  if (level >= 1) {
    known.internals = TorchInternals::find(reinterpret_cast<const void*>(known.exchange->view),
                                           known.support.attr("probe")());
  }
  if (level >= 2 && known.internals) {
    known.fields =
        TensorFields::find(*known.internals, known.support.attr("private").attr("samples")());
  }
  return known.fields ? 2 : known.internals ? 1 : 0;
}

void register_torch(nb::handle torch, nb::handle support) {
  const nb::object tensor = torch.attr("Tensor");
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(tensor.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  if (api == nullptr || api->view == nullptr) {
    throw Error("rabbet", "this PyTorch has no DLPack exchange API of version 1.");
  }
  known.exchange = api;
  for (int code = 0; code < detail::kDTypeCount; ++code) {
    known.dtypes[code] = keep(torch.attr(name_of(static_cast<DType>(code))));
  }
  known.data_ptr = keep(tensor.attr("data_ptr"));
  known.is_neg = keep(tensor.attr("is_neg"));
  known.is_conj = keep(tensor.attr("is_conj"));
  known.grad_name = PyUnicode_InternFromString("grad");
  known.is_meta_name = PyUnicode_InternFromString("is_meta");
  known.requires_grad_name = PyUnicode_InternFromString("requires_grad");
  known.is_grad_enabled = keep(torch.attr("is_grad_enabled"));

  known.support = support.inc_ref();
  const nb::object hidden = support.attr("private");
  known.quick_empty[static_cast<int>(DeviceKind::kCpu)] = keep(hidden.attr("empty_on_cpu"));
  known.quick_empty[static_cast<int>(DeviceKind::kCuda)] = keep(hidden.attr("empty_on_gpu"));
  known.current_gpu = keep(hidden.attr("current_gpu"));
  known.dispatch_modes = keep(hidden.attr("dispatch_modes"));
  known.functorch_transform = keep(hidden.attr("functorch_transform"));
  known.jit_tracing = keep(hidden.attr("jit_tracing"));
  known.forward_mode_dict = keep(hidden.attr("forward_mode")[0]);
  known.forward_mode_key = keep(hidden.attr("forward_mode")[1]);
  use_torch_internals(2);

  // These come last, so that after a failure above no object counts as a tensor.
  known.parameter = keep(torch.attr("nn").attr("Parameter"));
  known.tensor = keep(tensor);
}

}  // namespace rabbet::python
