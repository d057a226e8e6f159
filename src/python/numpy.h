// NumPy's arrays, which come through the buffer protocol and so run no Python code.
#pragma once

#include "python/arrays.h"

namespace rabbet::python {

bool is_ndarray(nb::handle object);
void read_ndarray(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array);
nb::object allocate_ndarray(TensorView& view);
void register_numpy();

}  // namespace rabbet::python
