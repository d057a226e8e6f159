#include "python/arrays.h"

#include "python/dlpack.h"
#include "python/numpy.h"
#include "python/torch.h"

namespace rabbet::python {
namespace {

struct Known {
  nb::handle module;
  nb::handle outline;
  nb::handle dtype_code;
  nb::handle dtype_names[detail::kDTypeCount];  ///< Interned, as a literal is.
};
Known known;

void read_outline(const char* op, ArgName name, nb::handle object, TensorView& view) {
  const int code = dtype_code(object.attr("dtype"));
  if (code < 0) refuse_dtype(op, name, object);
  const nb::tuple sizes = object.attr("shape");
  check_axes(op, name, std::ssize(sizes));
  Dims shape;
  for (const nb::handle size : sizes) shape.push_back(nb::cast<int64_t>(size));
  // Some checks look at an address, though none reads what is there.
  alignas(256) static constexpr char kNowhere = 0;
  view = TensorView(&kNowhere, static_cast<DType>(code), shape);
}

}  // namespace

bool is_array(nb::handle object) {
  if (PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr())) return false;
  if (is_tensor(object) || is_ndarray(object) || has_type(object, known.outline)) return true;
  return nb::hasattr(object, "__dlpack__") && !is_true(helper("is_numpy_scalar"), object);
}

Array read_array(const char* op, ArgName name, nb::handle object, TensorView& view, bool plain) {
  Array array;
  if (is_tensor(object)) {
    read_tensor(op, name, object, view, array, plain);
  } else if (is_ndarray(object)) {
    read_ndarray(op, name, object, view, array);
  } else if (nb::hasattr(object, "__dlpack__")) {
    read_producer(op, name, object, view, array);
  } else if (has_type(object, known.outline)) {
    read_outline(op, name, object, view);
    array.framework = Framework::kOutline;
  } else {
    helper("refuse_if_traced")(op, name.name, object);
    throw TypeError(op, name, " is of type ", nb::inst_name(object).c_str(),
                    "; expected a NumPy, PyTorch or CuPy array, or another with __dlpack__.");
  }
  return array;
}

nb::object allocate(Framework framework, TensorView& view) {
  if (framework == Framework::kTorch) return allocate_tensor(view);
  return framework == Framework::kCuPy ? allocate_cupy(view) : allocate_ndarray(view);
}

void* current_stream(Framework framework, Device device) {
  return framework == Framework::kTorch ? torch_stream(device) : cupy_stream(device);
}

int dtype_code(nb::handle dtype) {
  for (int code = 0; code < detail::kDTypeCount; ++code) {
    if (dtype.is(torch_dtype(code)) || dtype.is(known.dtype_names[code])) return code;
  }
  return nb::cast<int>(known.dtype_code(dtype));
}

nb::object helper(const char* name) { return known.module.attr(name); }

void register_arrays(nb::handle module) {
  known.module = module.inc_ref();
  known.outline = keep(helper("Outline"));
  known.dtype_code = keep(helper("dtype_code"));
  for (int code = 0; code < detail::kDTypeCount; ++code) {
    known.dtype_names[code] = PyUnicode_InternFromString(name_of(static_cast<DType>(code)));
  }
  register_numpy();
  register_producers();
}

void read_copy(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array) {
  const nb::object copy = helper("describable_copy")(object);
  view = {};
  array = read_array(op, name, copy, view);
  array.owner = copy;
  array.is_copy = true;
}

void refuse_dtype(const char* op, ArgName name, nb::handle object) {
  throw TypeError(op, name, " has dtype ",
                  nb::str(nb::getattr(object, "dtype", nb::str("?"))).c_str(),
                  "; expected a bool, an integer, float16, float32, float64 or a complex dtype, or "
                  "in PyTorch bfloat16 or float8_e4m3fn.");
}

void check_axes(const char* op, ArgName name, int64_t ndim) {
  if (ndim > kMaxDims) {
    throw ValueError(op, name, " has ", ndim, " axes; expected at most ", kMaxDims, ".");
  }
}

nb::object as_tuple(const Dims& dims) {
  auto tuple = nb::steal(PyTuple_New(dims.size()));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  }
  return tuple;
}

}  // namespace rabbet::python
