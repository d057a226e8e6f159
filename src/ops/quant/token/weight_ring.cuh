// The rows of the weights that one warp reads, and their way through its ring in shared memory.
#pragma once

#include "cuda/async_copy.cuh"
#include "ops/quant/quantize/kernels.h"
#include "ops/quant/token/plan.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

/// The row that this lane finishes. Its whole warp reads it, after those of the lanes before. An
/// output's gate and its other factor belong to neighbouring lanes.
struct OwnRow {
  __device__ explicit OwnRow(const TokenProblem& problem) {
    const int warps = blockDim.x / kWarpSize;
    const int turn = lane() >> int{problem.is_gated};
    output = (turn * warps + threadIdx.x / kWarpSize) * gridDim.x + blockIdx.x;
    exists = output < problem.outputs;
    TokenProblem::Layer layer = problem.layers[0];
    int row = output;
#pragma unroll
    for (int i = 1; i < kMostTokenLayers; ++i) {
      if (problem.is_gated ? i != lane() % 2 : row < layer.rows) continue;
      if (!problem.is_gated) row -= layer.rows;
      layer = problem.layers[i];
    }
    weights = layer.weight + int64_t{row} * layer.pitch_bytes;
    const int64_t blocks = (problem.length + kBlockSide - 1) / kBlockSide;
    scales = layer.scale + (problem.has_block_scales ? row / kBlockSide * blocks : row);
    bias = layer.bias == nullptr ? nullptr : layer.bias + row;
  }

  int output;
  bool exists;  ///< If not, the pointers lead nowhere.
  const char* weights;
  const float* scales;
  const uint16_t* bias;
};

/// A step among a warp's rows.
struct Cursor {
  int step = 0;
  int row = 0;
  int byte = 0;

  /// Returns whether that ended a row.
  __device__ bool advance(int length) {
    ++step;
    byte += TokenPlan::kStepBytes;
    if (byte < length) return false;
    byte = 0;
    ++row;
    return true;
  }
};

/// The lanes copy the weights themselves. Hopper's copy engine is no faster at this.
template <bool kHasBlockScales>
class WeightRing {
 public:
  static constexpr int kStages = TokenPlan::kStages;
  static constexpr int kStepPieces = TokenPlan::kStepBytes / 16;

  __device__ WeightRing(char* all_stages, const OwnRow& own, int length)
      : stages_(all_stages + threadIdx.x / kWarpSize * kStages * TokenPlan::kStageBytes),
        own_(own),
        length_(length) {
    rows_ = __popc(__ballot_sync(kAllLanes, own.exists));
  }

  __device__ int rows() const { return rows_; }
  __device__ bool has_fetched_all() const { return next_.row >= rows_; }

  /// Starts copying the next step, into the stage of one that the warp has read. It always commits
  /// a group of copies, so that the groups can be counted.
  __device__ void fetch() {
    __syncwarp();
    if (!has_fetched_all()) {
      const char* weights = of_next_row(own_.weights);
#pragma unroll
      for (int i = 0; i < kStepPieces; i += kWarpSize) {
        const int byte = next_.byte + 16 * (i + lane());
        uint4* to = pieces_of(next_) + i + lane();
        if (byte < length_) __pipeline_memcpy_async(to, weights + byte, 16);
      }
      if constexpr (kHasBlockScales) {
        const float* scales = of_next_row(own_.scales);
        const int block = next_.byte / kBlockSide + lane();
        if (lane() < TokenPlan::kStepBytes / kBlockSide) {
          fetch_or_zero<4>(scales_of(next_) + lane(), scales, block, block * kBlockSide < length_);
        }
      }
      next_.advance(length_);
    }
    __pipeline_commit();
  }

  /// For the oldest of the kStages steps that were fetched last.
  __device__ void await() const {
    __pipeline_wait_prior(kStages - 1);
    // A lane reads the weights that it fetched itself, but scales that others did.
    if constexpr (kHasBlockScales) __syncwarp();
  }

  /// Past the row's end it is zeros.
  __device__ uint4 piece(const Cursor& at, int index) const {
    return at.byte + 16 * index < length_ ? pieces_of(at)[index] : uint4{};
  }

  __device__ float* scales_of(const Cursor& at) const {
    return reinterpret_cast<float*>(pieces_of(at) + kStepPieces);
  }

 private:
  __device__ uint4* pieces_of(const Cursor& at) const {
    return reinterpret_cast<uint4*>(stages_ + (at.step & (kStages - 1)) * TokenPlan::kStageBytes);
  }

  template <class T>
  __device__ const T* of_next_row(const T* own) const {
    const auto address = reinterpret_cast<uintptr_t>(own);
    return reinterpret_cast<const T*>(__shfl_sync(kAllLanes, address, next_.row));
  }

  char* stages_;
  const OwnRow& own_;
  int length_;
  int rows_;
  Cursor next_;
};

}  // namespace rabbet::detail::gpu
