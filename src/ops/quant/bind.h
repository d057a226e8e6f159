// What the family's bindings share.
#pragma once

#include "python/call.h"
#include "rabbet/quant.h"

namespace rabbet::python {

quant::Activation read_activation(const Call& call, Any given);

void bind_quantize(nb::module_& module);
void bind_token(nb::module_& module);

}  // namespace rabbet::python
