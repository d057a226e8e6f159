// PyTorch's tensors, which come as DLPack views and so run no Python code.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/multi_tensor.h"
#include "python/arrays.h"

namespace rabbet::python {

bool is_tensor(nb::handle object);

/// None for a tensor without memory that a kernel could read, such as a meta or fake one.
std::optional<Device> device_of_tensor(nb::handle object);

void read_tensor(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array,
                 bool plain);

/// The short way to read part of a long list. A plain PyTorch tensor that DLPack describes as it is
/// gets a ref that lasts until it is changed. Anything else, and null, gets one with null data.
///
/// Each tensor costs several cache misses, and one core can wait for only so many at once. So a
/// very long list is read in long blocks, which several threads share while the caller keeps the
/// GIL.
class TensorBlock {
 public:
  /// How many of a list's `count` rows a block should hold.
  static size_t rows_for(size_t count);

  /// Makes room for this many objects, which the caller then fills in.
  std::span<PyObject*> resize(size_t count);

  /// Makes the refs of the first `count` objects.
  void view(size_t count);

  [[nodiscard]] PyObject** objects() { return objects_.data(); }
  [[nodiscard]] const detail::TensorRef* refs() const { return refs_.data(); }

 private:
  /// The sizes and strides of a tensor of up to two axes. Copied here by the thread that read the
  /// tensor, they spare the caller its own misses on it.
  struct SmallShape {
    int64_t sizes[2];
    int64_t strides[2];
  };

  std::vector<PyObject*> objects_;
  std::vector<detail::TensorRef> refs_;
  std::vector<SmallShape> shapes_;
};

/// Gives the `.grad` of each object, which may be None.
void find_grads(std::span<PyObject* const> tensors, std::span<nb::object> grads);

nb::object allocate_tensor(TensorView& view);
void* torch_stream(Device device);

/// The torch.dtype for a value of DType. It is invalid until PyTorch has been imported.
nb::handle torch_dtype(int code);

bool torch_records_gradients();
bool requires_grad(nb::handle tensor);
void bump_versions(std::span<const nb::handle> tensors);

/// What PyTorch needs to see of a call with these arguments, as a sum of the flags below. With none
/// of them, the call may go straight to its kernel.
int torch_needs(std::span<PyObject* const> arguments);
inline constexpr int kNeedsDispatcher = 1;  ///< A tracer, a mode or a tensor subclass is watching.
inline constexpr int kNeedsGradient = 2;    ///< A tensor requires grad, and autograd is recording.
inline constexpr int kNeedsTangents = 4;    ///< Forward-mode differentiation is on.
inline constexpr int kNeedsTransform = 8;   ///< The call is inside a transform of torch.func.

/// Limits the ways to a tensor (see torch_private.h), so that tests cover each: 0 is through
/// Python, 1 adds PyTorch's C++ functions, and 2 the tensor's fields. Returns the level that is in
/// use.
int use_torch_internals(int level);

/// Called once PyTorch has been imported. `support` is the module rabbet._torch.tensors.
void register_torch(nb::handle torch, nb::handle support);

}  // namespace rabbet::python
