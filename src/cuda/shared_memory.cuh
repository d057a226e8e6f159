// More shared memory than the 48 KiB that a kernel gets without asking.
#pragma once

#include <atomic>

#include "core/backend.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// Lets a kernel have all the shared memory of an SM. The limit belongs to a kernel on one GPU, and
/// raising it at every call costs a microsecond.
template <auto kKernel>
void allow_all_shared_memory(const DeviceCaps& caps) {
  static std::atomic<uint64_t> allowed_on{0};
  const uint64_t this_gpu = caps.index < 64 ? uint64_t{1} << caps.index : 0;
  if ((allowed_on & this_gpu) != 0) return;
  int most = 0;
  check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, caps.index),
             "describe a GPU");
  cudaFuncAttributes kernel;
  check_cuda(cudaFuncGetAttributes(&kernel, kKernel), "describe a kernel");
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  most - static_cast<int>(kernel.sharedSizeBytes)),
             "reserve shared memory");
  allowed_on |= this_gpu;
}

}  // namespace rabbet::detail::gpu
