// How an operator finds its kernel: one signature, declared in a namespace for each back end.
#pragma once

#include <cstdint>

#include "instruction_sets.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

/// The instruction sets of cmake/InstructionSets.cmake, by their names there.
#define RABBET_ISA_ENUMERATOR(isa, ...) isa,
// NOLINTNEXTLINE(readability-identifier-naming): each is also the name of a namespace
enum class Isa : uint8_t { RABBET_INSTRUCTION_SETS(RABBET_ISA_ENUMERATOR, ) };

/// Whether the sm_90a kernels are in this build. Call them under `if constexpr` of this.
#ifdef RABBET_WITH_HOPPER
inline constexpr bool kBuiltForHopper = true;
#else
inline constexpr bool kBuiltForHopper = false;
#endif

/// What the code that chooses kernels and tiles may know about the device.
struct DeviceCaps {
  bool cuda = false;
  Isa isa = Isa::baseline;  ///< The instruction set in use, if this is the CPU.
  bool hopper = false;      ///< The sm_90a kernels run here and are not turned off.
  int sm_count = 0;
  int index = 0;  ///< The GPU's number.
};

/// Throws ValueError for a GPU that does not exist or that this build cannot use.
DeviceCaps device_caps(const char* op, Device device);

/// Where a kernel runs: the device and, on a GPU, the stream.
struct Queue {
  DeviceCaps caps;
  void* stream = nullptr;
};

/// Has the effect of these values of RABBET_CPU_ISA and RABBET_CUDA_PATH, so that tests can cover
/// every path in one process.
void limit_paths(const char* cpu_isa, const char* cuda_path);

}  // namespace rabbet::detail

#define RABBET_DECLARE_FOR_ISA(isa, supported, ...) \
  namespace isa {                                   \
  __VA_ARGS__                                       \
  }
#define RABBET_DECLARE_CPU_KERNELS(...) RABBET_INSTRUCTION_SETS(RABBET_DECLARE_FOR_ISA, __VA_ARGS__)

/// Repeats the declarations in the namespace of each instruction set, and in `gpu`. Use it inside
/// rabbet::detail.
#define RABBET_DECLARE_KERNELS(...)       \
  RABBET_DECLARE_CPU_KERNELS(__VA_ARGS__) \
  namespace gpu {                         \
  __VA_ARGS__                             \
  }

// NOLINTBEGIN(bugprone-macro-parentheses): `name` follows a scope operator
#define RABBET_KERNEL_IF_ISA(set, owner, caps, name) \
  (caps).isa == rabbet::detail::Isa::set ? rabbet::detail::owner::name:

/// The function `name` of the back end that `caps` describes. `list` is the keyword under which its
/// CPU file stands in sources.cmake.
#define RABBET_CPU_KERNEL_IN(list, caps, name) \
  (RABBET_OWNERS_OF_##list(RABBET_KERNEL_IF_ISA, caps, name) rabbet::detail::baseline::name)
#ifdef RABBET_WITH_CUDA
#define RABBET_KERNEL_IN(list, caps, name) \
  ((caps).cuda ? rabbet::detail::gpu::name : RABBET_CPU_KERNEL_IN(list, caps, name))
#else
#define RABBET_KERNEL_IN(list, caps, name) RABBET_CPU_KERNEL_IN(list, caps, name)
#endif

/// The same for the list that most kernels are in.
#define RABBET_CPU_KERNEL(caps, name) RABBET_CPU_KERNEL_IN(CPU, caps, name)
#define RABBET_KERNEL(caps, name) RABBET_KERNEL_IN(CPU, caps, name)
// NOLINTEND(bugprone-macro-parentheses)
