// Copies to shared memory that a thread starts now and waits for later.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

namespace rabbet::detail::gpu {

/// Starts copying kBytes from array[index] on to shared memory, or zeros if not `inside`.
template <int kBytes, class T>
__device__ __forceinline__ void fetch_or_zero(void* to, const T* array, int64_t index,
                                              bool inside) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const T* from = array + (inside ? index : 0);
  const int bytes = inside ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

}  // namespace rabbet::detail::gpu
