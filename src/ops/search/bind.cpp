#include "python/call.h"

namespace rabbet::python {

void bind_search(nb::module_& /*module*/) {}

}  // namespace rabbet::python
