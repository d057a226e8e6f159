// Copying a run of a matrix's blocks to shared memory, 16 bytes at a time whatever their shape.
#pragma once

#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {

template <class T>
__device__ __forceinline__ void start_element_copy(T* to, const T* from) {
  if constexpr (sizeof(T) < 4) {
    *to = *from;
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(
                     static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                 "l"(from), "n"(sizeof(T))
                 : "memory");
  }
}

/// Starts a thread block's copy into `shared`, and returns where the first element will be. The
/// matrix is read once, so it leaves L2 before x and a solver's vectors do.
template <class T>
__device__ __forceinline__ const T* start_copy(char* shared, const T* from, int count) {
  constexpr int kChunk = 16 / sizeof(T);
  const int skew = reinterpret_cast<uintptr_t>(from) % 16 / sizeof(T);
  T* to = reinterpret_cast<T*>(shared) + skew;
  const int head = smaller((kChunk - skew) % kChunk, count);
  const int tail = count - (count - head) % kChunk;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#pragma unroll 1
  for (int i = head + threadIdx.x * kChunk; i < tail; i += kThreads * kChunk) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                     static_cast<uint32_t>(__cvta_generic_to_shared(to + i))),
                 "l"(from + i), "l"(policy)
                 : "memory");
  }
  const int edge = threadIdx.x < head ? threadIdx.x : tail + threadIdx.x - head;
  if (edge < count) start_element_copy(to + edge, from + edge);
  return to;
}

/// Waits for this thread's copies. Those of the others are there after the next barrier.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace rabbet::detail::gpu
