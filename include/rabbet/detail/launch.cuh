// Launching a kernel, with CUDA's errors turned into exceptions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <utility>

#include "rabbet/detail/arithmetic.h"
#include "rabbet/error.h"

namespace rabbet::detail::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, it must not fail a later, unrelated call.
  throw Error("rabbet", "CUDA failed to ", action, ": ", cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
  /// The kernel may start while the one before it ends, and waits for it with griddepcontrol.
  bool starts_early = false;
};

/// An empty grid launches nothing.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), Grid grid, void* stream, Args&&... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) check_cuda(cudaErrorInvalidConfiguration, "launch a kernel");
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  if (grid.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  if (grid.starts_early) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  check_cuda(cudaLaunchKernelEx(&config, kernel, std::forward<Args>(args)...), "launch a kernel");
}

inline void clear(void* data, size_t bytes, void* stream) {
  check_cuda(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)), "clear memory");
}

/// For __launch_bounds__. Code for sm_80 keeps more in registers, and would spill at Hopper's
/// bound.
constexpr int blocks_per_sm(int on_hopper) {
#if __CUDA_ARCH__ >= 900
  return on_hopper;
#else
  return on_hopper > 2 ? on_hopper - 1 : on_hopper;
#endif
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

}  // namespace rabbet::detail::gpu
