// What this processor can run.
#pragma once

#include <span>
#include <string>

#include "core/backend.h"

namespace rabbet::detail::cpu {

/// The names of the instruction sets in this build, indexed by Isa.
std::span<const char* const> isa_names();

/// The fastest instruction set that the processor and the operating system support.
Isa best_isa();

/// The fastest supported one among `cap` and the sets that it extends.
Isa best_isa(Isa cap);

std::string processor_name();

}  // namespace rabbet::detail::cpu
