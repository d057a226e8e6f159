// The caster from any framework's array to a TensorView. Each kind of array has a file of its own:
// torch.h, numpy.h, and dlpack.h for CuPy and every other producer.
#pragma once

#include <nanobind/nanobind.h>

#include "core/check.h"
#include "rabbet/tensor.h"

namespace rabbet::python {

namespace nb = nanobind;
using detail::ArgName;

/// kOutline is for a shape and a dtype that stand for an array: a call on those is only checked.
enum class Framework : uint8_t { kNumPy, kTorch, kCuPy, kOutline };

/// What is known of an array besides its view.
struct Array {
  Framework framework = Framework::kNumPy;  ///< The one that results take.
  bool read_only = false;
  /// Keeps the memory alive when the argument itself does not.
  nb::object owner;
  /// `owner` is an array copied from the argument, which could not be described as it is.
  bool is_copy = false;
  /// The array is on a GPU, and its allocator knows nothing of the stream that the call will use.
  bool is_foreign = false;
};

bool is_array(nb::handle object);

/// Overwrites `view`. An array that rabbet made itself is `plain`, and is spared some checks.
Array read_array(const char* op, ArgName name, nb::handle object, TensorView& view,
                 bool plain = false);

/// Makes the array that a dense `view` describes, and points the view at it.
nb::object allocate(Framework framework, TensorView& view);
void* current_stream(Framework framework, Device device);

/// The value of the DType that any spelling names, or -1.
int dtype_code(nb::handle dtype);

/// A function of rabbet._core.arrays.
nb::object helper(const char* name);

/// Called by rabbet._core.arrays once it has loaded.
void register_arrays(nb::handle module);

// What follows is for the files of the kinds of array.

/// Reads a copy of an array that no view can describe, such as one in another byte order.
void read_copy(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array);

[[noreturn]] void refuse_dtype(const char* op, ArgName name, nb::handle object);
void check_axes(const char* op, ArgName name, int64_t ndim);
nb::object as_tuple(const Dims& dims);

/// Fills `items` from place `first` of the tuple, which keeps them alive. Python's stable ABI gives
/// no pointer to the tuple's own.
inline void borrow_items(const nb::tuple& tuple, size_t first, std::span<PyObject*> items) {
  for (PyObject*& item : items)
    item = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(first++));
}

/// A reference that is never released, since it must outlive every call and cannot be dropped after
/// the interpreter has gone.
inline nb::handle keep(nb::object object) { return object.release(); }

inline bool is_true(nb::handle function, nb::handle argument) {
  PyObject* result = PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result).ptr() == Py_True;
}

inline bool has_type(nb::handle object, nb::handle type) {
  return type.is_valid() &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

}  // namespace rabbet::python
