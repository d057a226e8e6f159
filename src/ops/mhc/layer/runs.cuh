// What the kernels that pass over the streams share: runs of a few values, and sums of them.
#pragma once

#include "ops/mhc/layer/kernels.h"
#include "ops/mhc/sums.cuh"

namespace rabbet::detail::gpu {

template <class Stored>
inline constexpr int kPieceValues = kPieceBytes / sizeof(Stored);

/// kCount neighbouring values, moved in one access and converted in pairs.
template <class Stored, int kCount = kPieceValues<Stored>>
struct Run {
  using T = Compute<Stored>;
  static constexpr bool kPaired = sizeof(Stored) == 2 && kCount % 2 == 0;
  using Words = std::conditional_t<kPaired, Pack<uint32_t, (kCount + 1) / 2>, Pack<Stored, kCount>>;
  Words words;

  __device__ __forceinline__ static Run at(const void* from) {
    return {*static_cast<const Words*>(from)};
  }
  __device__ __forceinline__ void store(void* to) const { *static_cast<Words*>(to) = words; }

  __device__ __forceinline__ T operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<T>(words.values[i]);
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      const uint32_t word = words.values[i / 2];
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      Float16 half;
      half.bits = words.values[i / 2] >> (i % 2 * 16);
      return static_cast<float>(half);
    }
  }

  /// The run whose value i is value(i), rounded.
  template <class Value>
  __device__ __forceinline__ static Run of(const Value& value) {
    Run run;
#pragma unroll
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (!kPaired) {
        run.words.values[i] = static_cast<Stored>(value(i));
      } else if constexpr (std::is_same_v<Stored, BFloat16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(run.words.values[i / 2])
            : "f"(value(i + 1)), "f"(value(i)));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(run.words.values[i / 2])
            : "f"(value(i + 1)), "f"(value(i)));
      }
    }
    return run;
  }

  __device__ __forceinline__ Run operator+(const Run& other) const {
    Run run;
#pragma unroll
    for (int i = 0; i < (kPaired ? kCount / 2 : kCount); ++i) {
      if constexpr (!kPaired) {
        run.words.values[i] = static_cast<Stored>((*this)[i] + other[i]);
      } else if constexpr (std::is_same_v<Stored, BFloat16>) {
        // sm_80 has no addition of this type, so it multiplies by a pair of ones.
        asm("fma.rn.bf16x2 %0, %1, %2, %3;"
            : "=r"(run.words.values[i])
            : "r"(words.values[i]), "r"(0x3f803f80), "r"(other.words.values[i]));
      } else {
        asm("add.rn.f16x2 %0, %1, %2;"
            : "=r"(run.words.values[i])
            : "r"(words.values[i]), "r"(other.words.values[i]));
      }
    }
    return run;
  }
};

/// The sum of factors[i] * runs[i], rounded once. For the streams that a token lacks, the
/// factor and the run must both be 0.
template <class Stored, int kCount, int kTerms>
__device__ __forceinline__ Run<Stored, kCount> combine(const Compute<Stored> (&factors)[kTerms],
                                                       const Run<Stored, kCount> (&runs)[kTerms]) {
  return Run<Stored, kCount>::of([&](int i) {
    Compute<Stored> sum = 0;
#pragma unroll
    for (int term = 0; term < kTerms; ++term) sum = multiply_add(factors[term], runs[term][i], sum);
    return sum;
  });
}

/// Calls function.operator()<Stored, kCount, kStreams>() with the longest run that suits the shape
/// and leaves registers for up to kStreams streams.
template <class Function>
void visit_runs(const MhcShape& shape, const Function& function) {
  visit_float(shape.dtype, [&]<class Stored>(Stored) {
    if constexpr (!std::is_same_v<Stored, double>) {
      if (shape.whole_pieces() && shape.n <= kFewStreams) {
        return function.template operator()<Stored, kPieceValues<Stored>, kFewStreams>();
      }
      if (shape.whole_pieces()) return function.template operator()<Stored, 4, kMaxStreams>();
    }
    function.template operator()<Stored, 1, kMaxStreams>();
  });
}

}  // namespace rabbet::detail::gpu
