#include "python/numpy.h"

#include <cstring>
#include <memory>

#include "python/dlpack.h"

namespace rabbet::python {
namespace {

nb::handle ndarray_type;
nb::handle numpy_empty;

std::optional<dlpack::Kind> kind_of_format(char code) {
  using Kind = dlpack::Kind;
  if (code == '?') return Kind::kBool;
  if (code == 'Z') return Kind::kComplex;
  if (std::strchr("efd", code) != nullptr) return Kind::kFloat;
  if (std::strchr("bhilq", code) != nullptr) return Kind::kInt;
  if (std::strchr("BHILQ", code) != nullptr) return Kind::kUInt;
  return {};
}

}  // namespace

bool is_ndarray(nb::handle object) { return has_type(object, ndarray_type); }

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
  const auto dtype = kind ? dlpack::dtype_from(*kind, 8 * buffer.itemsize) : std::nullopt;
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

nb::object allocate_ndarray(TensorView& view) {
  nb::object array = numpy_empty(as_tuple(view.shape), static_cast<int>(view.dtype));
  TensorView made;
  Array unused;
  read_ndarray("rabbet", "a new array", array, made, unused);
  view.data = made.data;
  return array;
}

void register_numpy() {
  ndarray_type = keep(nb::module_::import_("numpy").attr("ndarray"));
  numpy_empty = keep(helper("numpy_empty"));
}

}  // namespace rabbet::python
