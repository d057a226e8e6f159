// How the blocks of post_pre pass each other, through L2, their shares of the sums that pre needs.
//
// No block relies on another being resident, since other streams may hold part of the GPU. A warp
// whose shares are late gives up, and a later kernel does the tiles that it has left.
#pragma once

#include "ops/mhc/layer/kernels.h"
#include "ops/mhc/sinkhorn/gates.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// A warp's end of the exchange. Warp w receives for tokens w and w + 8 of a tile, and half of its
/// lanes work on each.
class Exchange {
 public:
  /// The array starts out filled with this, which no share equals. So each word shows by itself
  /// that it has arrived, and no fence is needed.
  static constexpr uint32_t kAbsent = 0xffffffff;
  /// What one slice sends for a tile: for each token the four rows of pre, and then its sum of
  /// squares four times.
  static constexpr int kTileWords = kTileTokens * MhcForwardPlan::kExchangedFloats;

  __device__ explicit Exchange(const MhcPreProblem& problem)
      : problem_(problem), slices_(static_cast<int>(problem.plan.slices)) {
    if (own_row() < problem.gates.shape.n) {
      affine_ = RowAffine<float>::of(problem.gates.gating, own_row());
    }
  }

  __device__ void send(int64_t tile, int slice, int word, float share) const {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(words_of(tile, slice) + word),
                 "r"(min(__float_as_uint(share), kAbsent - 1))
                 : "memory");
  }

  /// Starts reading a tile's shares, so that other work can hide the time that this takes.
  __device__ void ask(int64_t tile, int first_slice = 0) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      shares_[i] = {};
      if (own_slice(first_slice, i) < slices_) read(tile, first_slice, i);
    }
  }

  /// Turns the shares that were asked for into the gates `pre` of the warp's two tokens. Returns
  /// false, in every lane, if some have not arrived in a short while.
  __device__ bool receive(int64_t tile, float (&pre)[2][kFewStreams]) {
    float4 sum{};
    for (int first_slice = 0; first_slice < slices_; first_slice += kAtOnce * kSliceLanes) {
      if (first_slice > 0) ask(tile, first_slice);
      for (int polls = 0; !arrived(tile, first_slice); ++polls) {
        if (polls == kMostPolls) return false;
      }
#pragma unroll
      for (const uint4 share : shares_) {
        sum = {sum.x + __uint_as_float(share.x), sum.y + __uint_as_float(share.y),
               sum.z + __uint_as_float(share.z), sum.w + __uint_as_float(share.w)};
      }
    }
#pragma unroll
    for (int step = 2; step <= kSliceLanes; step *= 2) {
      const auto joined = [&](float own) { return own + __shfl_xor_sync(kAllLanes, own, step); };
      sum = {joined(sum.x), joined(sum.y), joined(sum.z), joined(sum.w)};
    }
    const float gate = own_gate(sum);
#pragma unroll
    for (int i = 0; i < 2 * kFewStreams; ++i) {
      const int half = i / kFewStreams;
      const int row = i % kFewStreams;
      pre[half][row] = __shfl_sync(kAllLanes, gate, half * kHalfWarp + 2 * row);
    }
    return true;
  }

 private:
  static constexpr int kHalfWarp = kWarpSize / 2;
  /// A pair of lanes reads what a slice sent for a token: the even one the rows of pre, and the odd
  /// one the squares.
  static constexpr int kSliceLanes = kHalfWarp / 2;
  static constexpr int kAtOnce = 4;
  /// A poll is one trip to L2, so this is some tens of microseconds. Blocks that run side by side
  /// are never that far apart.
  static constexpr int kMostPolls = 64;

  __device__ static int own_row() { return threadIdx.x / 2 % kFewStreams; }
  __device__ static int own_slice(int first_slice, int i) {
    return first_slice + i * kSliceLanes + threadIdx.x / 2 % kSliceLanes;
  }
  __device__ uint32_t* words_of(int64_t tile, int slice) const {
    return problem_.exchange + (tile * slices_ + slice) * kTileWords;
  }

  __device__ void read(int64_t tile, int first_slice, int i) {
    const int token = threadIdx.x / kWarpSize + threadIdx.x / kHalfWarp % 2 * kHalfTile;
    const uint32_t* from = words_of(tile, own_slice(first_slice, i)) +
                           token * MhcForwardPlan::kExchangedFloats + threadIdx.x % 2 * 4;
    uint4& share = shares_[i];
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(share.x), "=r"(share.y), "=r"(share.z), "=r"(share.w)
                 : "l"(from));
  }

  /// Whether the whole warp has its shares. Those that are missing are read again.
  __device__ bool arrived(int64_t tile, int first_slice) {
    bool complete = true;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint4 share = shares_[i];
      if (max(max(share.x, share.y), max(share.z, share.w)) != kAbsent) continue;
      read(tile, first_slice, i);
      complete = false;
    }
    return __all_sync(kAllLanes, complete);
  }

  /// In an even lane, the gate of own_row(). Two kernels call this and must get the same bits, so
  /// the one multiplication that an addition follows is fused by hand.
  __device__ float own_gate(float4 sums) const {
    const Gating& gating = problem_.gates.gating;
    const MhcShape& shape = problem_.gates.shape;
    const float squares = __shfl_xor_sync(kAllLanes, sums.x, 1);
    const int row = own_row();
    const float sum = row == 0 ? sums.x : row == 1 ? sums.y : row == 2 ? sums.z : sums.w;
    const float mix = sum * norm_factor(squares, shape.length(), gating.norm_eps);
    return row < shape.n ? pre_gate(fmaf(affine_.scale, mix, affine_.bias), gating.eps) : 0;
  }

  const MhcPreProblem& problem_;
  int slices_;
  RowAffine<float> affine_{};
  uint4 shares_[kAtOnce] = {};
};

}  // namespace rabbet::detail::gpu
