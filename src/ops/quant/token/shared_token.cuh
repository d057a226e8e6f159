// A block's own copy of the token, which it quantises in shared memory. Every block repeats that
// work, since it takes less time than a launch of its own, and the weights are on their way
// meanwhile.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/float8.cuh"
#include "ops/quant/quantize/joiner.cuh"
#include "ops/quant/quantize/rounding.cuh"
#include "ops/quant/token/plan.h"

namespace rabbet::detail::gpu {

/// A piece is 16 values. Their first halves lie in one plane and their second halves in the next,
/// followed by the gain's two. A thread writes each of its pieces back in its own place, so warps
/// never touch each other's until all are done.
class SharedToken {
 public:
  static constexpr int kPiecesInBlock = kBlockSide / 16;

  __device__ SharedToken(uint4* planes, const TokenProblem& problem, const TokenPlan& plan)
      : planes_(planes), problem_(problem), pieces_(plan.padded_length / 16) {}

  /// A warp copies the pieces that it will work on, with its lanes side by side in global memory.
  __device__ void start_copies() const {
    const int lane = threadIdx.x % kWarpSize;
    for_each_piece([&](int piece) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int half = 2 * (piece - lane) + i * kWarpSize + lane;
        uint4* to = &plane(half % 2)[half / 2];
        const bool inside = 8 * half < problem_.length;
        fetch_or_zero<16>(to, problem_.x, 16 * half, inside);
        if (has_gain()) fetch_or_zero<16>(to + 2 * pieces_, problem_.gain, 16 * half, inside);
      }
    });
  }

  /// Every thread calls this once its own copies have landed. It returns the factor for every sum.
  /// Dividing by the root mean square would change only the scales, so that goes into the factor.
  template <bool kIsFloat8>
  __device__ float quantize(float* block_scales) const {
    __shared__ Joiner joiner;
    __syncwarp();
    constexpr float kLargest = kIsFloat8 ? 448 : 127;
    const auto fitted = [&](uint32_t extent, int threads) {
      extent = joiner.join(Joined::kPositive, extent, threads, 1);
      // Any scale does for zeros, and dividing by the least one would be slow.
      if (extent == 0) extent = __float_as_uint(1);
      return RowQuantizer::fit({static_cast<int32_t>(extent)}, true, kLargest).scale;
    };
    float squares = 0;
    float scale = 1;
    if (block_scales == nullptr) {
      uint32_t extent = 0;
      for_each_piece([&](int piece) { extent = max(extent, read(piece).extent()); });
      scale = fitted(extent, blockDim.x);
    }
    const float factor = scale;
    for_each_piece([&](int piece) {
      Piece own = read(piece);
      squares += own.squares;
      if (block_scales != nullptr) {
        scale = fitted(own.extent(), kPiecesInBlock);
        if (piece % kPiecesInBlock == 0) block_scales[piece / kPiecesInBlock] = scale;
      }
      const uint4 bytes = own.template rounded<kIsFloat8>(scale);
      if constexpr (kIsFloat8) {
        plane(0)[piece] = widen_float8(bytes.x, bytes.y);
        plane(1)[piece] = widen_float8(bytes.z, bytes.w);
      } else {
        planes_[piece] = bytes;
      }
    });
    // This also waits for the other threads' pieces.
    squares = joiner.join(Joined::kSquares, squares, blockDim.x, 1);
    return has_gain() ? factor * rsqrtf(squares / problem_.length + problem_.eps) : factor;
  }

  /// After quantize(), the first plane has int8 pieces, or the first two have float8 ones as
  /// float16. Past the token's end they are zeros.
  __device__ uint4* plane(int index) const { return planes_ + index * pieces_; }

 private:
  struct Piece {
    float values[16];  ///< Times the gain.
    float squares;     ///< Without it.

    /// As bits, which order like the magnitudes and put NaN last.
    __device__ uint32_t extent() const {
      uint32_t most = 0;
#pragma unroll
      for (const float value : values) most = max(most, __float_as_uint(value) & INT32_MAX);
      return most;
    }

    /// The scale was fitted to these values, so none needs clamping. If it is NaN, so is every sum.
    template <bool kIsFloat8>
    __device__ uint4 rounded(float scale) {
      if (Divider::suits(scale)) {
        const Divider divided(scale);
#pragma unroll
        for (float& value : values) value = divided(value);
      } else {
#pragma unroll
        for (float& value : values) value /= scale;
      }
      const auto pair = [&](int i) {
        return kIsFloat8 ? to_float8_pair(values[i], values[i + 1])
                         : to_int8_pair(values[i], values[i + 1]);
      };
      const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
      return {word(0), word(4), word(8), word(12)};
    }
  };

  __device__ bool has_gain() const { return problem_.gain != nullptr; }

  /// The pieces come in whole warps, so the lanes stay together.
  template <class Function>
  __device__ __forceinline__ void for_each_piece(const Function& function) const {
#pragma unroll 1
    for (int piece = threadIdx.x; piece < pieces_; piece += blockDim.x) function(piece);
  }

  __device__ __forceinline__ void widen(int first_plane, int piece, float (&to)[16]) const {
    const uint4 low = plane(first_plane)[piece];
    const uint4 high = plane(first_plane + 1)[piece];
    const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    if (problem_.dtype == DType::kBFloat16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        to[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        to[i] = static_cast<float>(
            bit_cast<Float16>(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)));
      }
    }
  }

  __device__ __forceinline__ Piece read(int index) const {
    Piece piece{};
    widen(0, index, piece.values);
    if (!has_gain()) return piece;
    float gains[16];
    widen(2, index, gains);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      piece.squares = fmaf(piece.values[i], piece.values[i], piece.squares);
      piece.values[i] *= gains[i];
    }
    return piece;
  }

  uint4* planes_;
  const TokenProblem& problem_;
  int pieces_;
};

}  // namespace rabbet::detail::gpu
