// What the kernels that pass over the streams share: runs of a few values, and sums of them.
#pragma once

#include "ops/mhc/layer/kernels.h"
#include "ops/mhc/sums.cuh"

namespace rabbet::detail::gpu {

template <class Stored>
inline constexpr int kPieceValues = kPieceBytes / sizeof(Stored);

/// kCount values of a row. Neighbours are moved in one access, and converted in pairs.
template <class Stored, int kCount = kPieceValues<Stored>, bool kNeighbours = true>
struct Run {
  using T = Compute<Stored>;
  static constexpr bool kPaired = kNeighbours && sizeof(Stored) == 2 && kCount % 2 == 0;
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
template <class Values, int kTerms>
__device__ __forceinline__ Values combine(const typename Values::T (&factors)[kTerms],
                                          const Values (&runs)[kTerms]) {
  return Values::of([&](int i) {
    typename Values::T sum = 0;
#pragma unroll
    for (int term = 0; term < kTerms; ++term) sum = multiply_add(factors[term], runs[term][i], sum);
    return sum;
  });
}

/// The kCount columns that a thread takes from every stream of a token. They are neighbours where
/// the width keeps such runs aligned. Otherwise they lie a warp apart, so that the warp still moves
/// a stretch of memory in each access, however it is aligned.
template <class Stored, int kCount, bool kNeighbours>
class Columns {
 public:
  using Values = Run<Stored, kCount, kNeighbours>;
  using T = Compute<Stored>;
  static constexpr int kSize = kCount;

  RABBET_HOST_DEVICE static int64_t runs_in(int64_t width) {
    return kNeighbours ? width / kCount : ceil_div(width, kCount * kWarpSize) * kWarpSize;
  }

  __device__ Columns(int64_t run, int64_t width)
      : first_(run * kCount - (kNeighbours ? 0 : (run & (kWarpSize - 1)) * (kCount - 1))),
        left_(smaller(width - first_, kCount * kWarpSize)) {}

  /// `row` is the index of column 0. Columns past the width read as 0.
  __device__ __forceinline__ Values load(const void* array, int64_t row) const {
    const Stored* from = static_cast<const Stored*>(array) + row + first_;
    if constexpr (kNeighbours) {
      return Values::at(from);
    } else {
      Values run = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i * kWarpSize < left_) run.words.values[i] = from[i * kWarpSize];
      }
      return run;
    }
  }

  __device__ __forceinline__ void store(const Values& run, void* array, int64_t row) const {
    Stored* to = static_cast<Stored*>(array) + row + first_;
    if constexpr (kNeighbours) {
      run.store(to);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i * kWarpSize < left_) to[i * kWarpSize] = run.words.values[i];
      }
    }
  }

 private:
  int64_t first_;
  int left_;
};

/// Calls function.operator()<Columns, kStreams>() with the most columns that suit the shape and
/// leave registers for up to kStreams streams.
template <class Function>
void visit_columns(const MhcShape& shape, const Function& function) {
  visit_float(shape.dtype, [&]<class Stored>(Stored) {
    const auto call = [&]<int kCount, bool kNeighbours, int kStreams>() {
      function.template operator()<Columns<Stored, kCount, kNeighbours>, kStreams>();
    };
    if constexpr (std::is_same_v<Stored, double>) {
      call.template operator()<1, true, kMaxStreams>();
    } else if (shape.n > kFewStreams) {
      if (shape.width % 4 == 0) return call.template operator()<4, true, kMaxStreams>();
      call.template operator()<4, false, kMaxStreams>();
    } else {
      constexpr int kPiece = kPieceValues<Stored>;
      if (shape.width % kPiece == 0) return call.template operator()<kPiece, true, kFewStreams>();
      if (shape.width % 4 == 0) return call.template operator()<4, true, kFewStreams>();
      call.template operator()<4, false, kFewStreams>();
    }
  });
}

}  // namespace rabbet::detail::gpu
