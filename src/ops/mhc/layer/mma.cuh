// What the tensor-core kernels share: products of tiles, and copies into shared memory.
//
// TF32 holds every float16 and bfloat16 exactly, and has float32's range for the weight. For
// float32 streams each factor is split in two, which leaves an error of about 2^-21. Products
// with float64 streams are in float64.
#pragma once

#include "cuda/async_copy.cuh"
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

struct Fp64 {
  double value;

  __device__ __forceinline__ static Fp64 exact(double value) { return {value}; }
  __device__ __forceinline__ static Fp64 nearest(double value) { return {value}; }
};

/// The same tiles, from the four smaller products that sm_80 has.
__device__ __forceinline__ void multiply_tiles(double (&sums)[4], const Fp64 (&a)[4],
                                               const Fp64 (&b)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
        : "d"(a[i].value), "d"(b[i / 2].value));
  }
}

template <class Stored>
using FactorFor = std::conditional_t<std::is_same_v<Stored, double>, Fp64, Tf32<Stored>>;

/// Rounds a value that several warps will read, so that each of them can take it as exact.
template <class Stored>
__device__ __forceinline__ Compute<Stored> rounded_factor(Compute<Stored> value) {
  if constexpr (sizeof(Stored) == 2) value = __uint_as_float(Tf32<Stored>::nearest(value).high);
  return value;
}

/// Calls visit(Weight{}) with the type of an array that is float32 or has the streams' dtype.
template <class Stored, class Visit>
__device__ __forceinline__ void visit_weight(DType dtype, const Visit& visit) {
  std::is_same_v<Stored, float> || dtype == DType::kFloat32 ? visit(float{}) : visit(Stored{});
}

/// `count` neighbouring values of an array that is aligned to a piece, though they need not be.
/// They are copied to shared memory with the whole pieces that they lie in, which may be one more
/// than they fill, and begin shift() values into the first of those.
template <class Stored>
struct Stretch {
  static constexpr int kValues = kPieceValues<Stored>;
  static constexpr int kValueBytes = sizeof(Stored);
  int64_t first;
  int count;
  int64_t array_size;

  /// How far into its piece the value at `index` lies.
  __device__ __forceinline__ static int shift_at(int64_t index) {
    return static_cast<int>(index) & (kValues - 1);
  }
  __device__ __forceinline__ int shift() const { return shift_at(first); }

  /// Whether the last value lies in a piece that the array does not fill.
  __device__ __forceinline__ bool ends_array() const {
    return count > 0 && first + count > (array_size & -kValues);
  }

  /// Starts copying one of the pieces. Whatever follows the last value becomes zeros. cp.async
  /// addresses a whole piece even when it takes a part, so a stretch that ends_array() needs
  /// kAtEnd.
  template <bool kAtEnd>
  __device__ __forceinline__ void fetch(uint4* pieces, const void* array, int piece) const {
    const auto* from =
        reinterpret_cast<const uint4*>(static_cast<const Stored*>(array) + (first & -kValues)) +
        piece;
    const int end = count > 0 ? (shift() + count) * kValueBytes : 0;
    const int bytes = min(max(end - piece * kPieceBytes, 0), kPieceBytes);
    if (kAtEnd && bytes < kPieceBytes) {
      auto* to = reinterpret_cast<Stored*>(pieces + piece);
#pragma unroll 1
      for (int i = 0; i < kValues; ++i) {
        to[i] = i * kValueBytes < bytes ? reinterpret_cast<const Stored*>(from)[i] : Stored{};
      }
      return;
    }
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                     static_cast<uint32_t>(__cvta_generic_to_shared(pieces + piece))),
                 "l"(from), "r"(bytes)
                 : "memory");
  }
};

}  // namespace rabbet::detail::gpu
