// What the two tensor-core kernels share: products in TF32, and copies into shared memory.
//
// TF32 holds every float16 and bfloat16 exactly, and has float32's range for the weight. For
// float32 streams each factor is split in two, which leaves an error of about 2^-21.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "ops/mhc/layer/runs.cuh"

namespace rabbet::detail::gpu {

inline constexpr int kMmaRows = mix_rows(kFewStreams);
inline constexpr int kRowTiles = kMmaRows / 8;

/// A factor of a product with streams of type Stored: `high`, plus `low` if it is split.
template <class Stored>
struct Tf32 {
  static constexpr bool kSplit = std::is_same_v<Stored, float>;
  uint32_t high;
  uint32_t low;

  /// For a value of the streams, which needs no rounding.
  __device__ __forceinline__ static Tf32 exact(float value) {
    if constexpr (!kSplit) return {__float_as_uint(value), 0};
    const uint32_t high = __float_as_uint(value) & 0xffffe000;
    return {high, __float_as_uint(value - __uint_as_float(high))};
  }

  __device__ __forceinline__ static Tf32 nearest(float value) {
    if constexpr (kSplit) return exact(value);
    uint32_t high;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high) : "f"(value));
    return {high, 0};
  }
};

__device__ __forceinline__ void mma_tf32(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                         uint32_t a3, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

/// sums (16 x 8) += a (16 x 8) * b (8 x 8). With g = lane / 4 and q = lane % 4, a lane holds
///   a     (g, q), (g + 8, q), (g, q + 4), (g + 8, q + 4)
///   b     (q, g), (q + 4, g)
///   sums  (g, 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1)
template <class Stored>
__device__ __forceinline__ void multiply_tiles(float (&sums)[4], const Tf32<Stored> (&a)[4],
                                               const Tf32<Stored> (&b)[2]) {
  if constexpr (Tf32<Stored>::kSplit) {
    mma_tf32(sums, a[0].low, a[1].low, a[2].low, a[3].low, b[0].high, b[1].high);
    mma_tf32(sums, a[0].high, a[1].high, a[2].high, a[3].high, b[0].low, b[1].low);
  }
  mma_tf32(sums, a[0].high, a[1].high, a[2].high, a[3].high, b[0].high, b[1].high);
}

/// Starts copying kBytes from array[index] on to shared memory, or zeros if not `inside`.
template <int kBytes, class T>
__device__ __forceinline__ void fetch_or_zero(void* to, const T* array, int64_t index,
                                              bool inside) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const T* from = array + (inside ? index : 0);
  const int bytes = inside ? kBytes : 0;
  if constexpr (kBytes == kPieceBytes) {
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
