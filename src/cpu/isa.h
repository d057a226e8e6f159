// What this processor can run.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/backend.h"

namespace rabbet::detail::cpu {

/// The names of the instruction sets in this build, indexed by Isa.
std::span<const char* const> isa_names();

/// The sets that most tests take. With the fastest one, they run every kernel that the processor
/// can, apart from some of the int8 product's.
std::vector<const char*> main_isa_names();

/// The fastest instruction set that the processor and the operating system support.
Isa best_isa();

/// The fastest supported one that does not come after `cap` in the table.
Isa best_isa(Isa cap);

std::string processor_name();

}  // namespace rabbet::detail::cpu
