// On Hopper a kernel can be launched while the one before it is still running, which hides about a
// microsecond between them. A file that uses this must be compiled from compute_90 for sm_90.
#pragma once

#include "core/backend.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// For a kernel that calls follow_previous_kernel() before it reads or writes global memory.
inline Grid starting_early(Grid grid, const Queue& queue) {
  grid.starts_early = queue.caps.hopper;
  return grid;
}

__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel is launched once a thread of every block has called this, or the block has
/// ended.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void follow_previous_kernel() {
  await_previous_kernel();
  admit_next_kernel();
}

}  // namespace rabbet::detail::gpu
