// The caster from any framework's array to a TensorView, and the frameworks themselves.
//
// PyTorch tensors come as DLPack views and NumPy arrays through the buffer protocol, neither of
// which runs Python code; every other producer comes through __dlpack__.
#pragma once

#include <nanobind/nanobind.h>

#include "core/check.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {
struct TensorRef;
}

namespace rabbet::python {

namespace nb = nanobind;
using detail::ArgName;

enum class Framework : uint8_t { kNumPy, kTorch, kCuPy };

/// What is known of an array besides its view.
struct Array {
  Framework framework = Framework::kNumPy;  ///< The one that results take.
  bool read_only = false;
  /// Keeps the memory alive when the argument itself does not.
  nb::object owner;
  /// `owner` is an array copied from the argument, which could not be described as it is.
  bool is_copy = false;
};

bool is_array(nb::handle object);
bool is_tensor(nb::handle object);

/// Overwrites `view`. An array that rabbet made itself is `plain`, and is spared some checks.
Array read_array(const char* op, ArgName name, nb::handle object, TensorView& view,
                 bool plain = false);

/// The short way to read part of a long list. A plain PyTorch tensor that DLPack describes as it is
/// gets a ref that lasts until it is changed. Anything else, and null, gets one with null data.
void view_plain_tensors(std::span<PyObject* const> objects, detail::TensorRef* refs);

/// A hint that the `.grad` of these objects is about to be read.
void prefetch_grads(std::span<PyObject* const> objects);

/// Calls a function of rabbet._frameworks.
nb::object helper(const char* name);

/// Makes the array that a dense `view` describes, and points the view at it.
nb::object allocate(Framework framework, TensorView& view);
void* current_stream(Framework framework, Device device);

/// Whether something other than torch.compile has to see a call whose first array is this tensor.
bool needs_dispatcher(nb::handle tensor, bool differentiable);

bool torch_records_gradients();
bool requires_grad(nb::handle tensor);
void bump_versions(std::span<const nb::object> tensors);

/// For tests of both ways to a tensor (see torch_calls.h). Returns whether the direct one is in
/// use.
bool use_torch_calls(bool wanted);

/// The value of the DType that any spelling names, or -1.
int dtype_code(nb::handle dtype);

/// Called by rabbet._frameworks once it has loaded, and again when PyTorch has.
void register_frameworks(nb::handle module);
void register_torch(nb::handle torch, nb::handle cpu_empty, nb::handle cuda_empty);

}  // namespace rabbet::python
