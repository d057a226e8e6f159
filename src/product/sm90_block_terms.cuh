// How a hook's terms for each block of K reach the warps that multiply, on Hopper.
//
// They may lie at any strides and have any float dtype, so TMA cannot bring them with the operands.
// The warps that fetch the epilogue's terms copy them instead, into a ring of their own. One of its
// stages holds a batch of several steps, since a row's terms for those usually share a cache line.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <numeric>

#include "product/sm90_shared.cuh"

namespace rabbet::detail::sm90 {

/// For a hook without such terms.
template <class Hook, int kColumns>
struct BlockTerms {
  struct Step {
    __device__ static float add(float total, float sum, int /*index*/) {
      return Hook::add(total, sum);
    }
  };

  __device__ BlockTerms(char*, const HopperPlan&) {}
  __device__ void set_up() const {}
  __device__ void fetch(const Hook&, const Product&, HopperPlan::Origin, int, int) {}
  __device__ void select_rows(int) {}
  __device__ Step next(bool) { return {}; }
};

/// Each thread has its own object, which either fetches or reads.
template <HasBlockTerms Hook, int kColumns>
class BlockTerms<Hook, kColumns> {
  /// A tile's columns are cut into spans, none of which straddles two of the hook's column terms.
  static constexpr int kSpan = std::gcd(kColumns, Hook::kTermColumns);
  static constexpr int kSpans = kColumns / kSpan;
  static_assert(kSpans <= HopperPlan::kMostSpans);
  /// A batch has a line of so many steps for each span, and then for each row. The padding puts
  /// neighbouring lines in different banks.
  static constexpr int kSteps = HopperPlan::batch_steps(kColumns);
  static constexpr int kPitch = kSteps + 1;
  static_assert(kTermThreads % kSteps == 0 && kTermThreads / kSteps >= kSpans);

 public:
  /// One thread's terms for one block of K.
  struct Step {
    float rows[2];
    float columns[kSpans];

    /// `index` is the sum's place in Sums<kColumns>.
    __device__ __forceinline__ float add(float total, float sum, int index) const {
      return Hook::add(total, sum, rows[index / 2 % 2], columns[index / 4 * 8 / kSpan]);
    }
  };

  __device__ BlockTerms(char* shared, const HopperPlan& plan) : shared_(shared), plan_(plan) {}

  __device__ void set_up() const {
    for (int stage = 0; stage < HopperPlan::kBatches; ++stage) {
      ring().set_up(stage, kTermThreads, plan_.warpgroups * kWarpgroupThreads);
    }
  }

  /// Copies a tile's terms from `first_block` of K on, as fast as the ring has room for them.
  __device__ __forceinline__ void fetch(const Hook& hook, const Product& product,
                                        HopperPlan::Origin tile, int first_block, int thread) {
    const int step = thread % kSteps;
    const int first_line = thread / kSteps;
    const int rows = smaller(plan_.loaded_rows, tile.end_row - tile.row);
    const int last_block = static_cast<int>(product.a.length - 1) / kBlockBytes;
#pragma unroll 1
    for (int first = 0; first * kBlockBytes < plan_.k_bytes; first += kSteps) {
      // The last block of a cluster that splits K may run past its end, where the sums are zero.
      const int block = smaller(first_block + first + step, last_block);
      float* to = batch() + step;
      ring().await_empty(slot_);
#pragma unroll 1
      for (int row = first_line; row < rows; row += kTermThreads / kSteps) {
        copy(to + (kSpans + row) * kPitch, hook.row(tile.row + row), block);
      }
      if (first_line < kSpans) {
        const int column = smaller<int>(tile.column + first_line * kSpan, product.b.count - 1);
        copy(to + first_line * kPitch, hook.column(tile.group, column), block);
      }
      // The first call makes the barrier wait for the asynchronous copies as well.
      ptx::cp_async_mbarrier_arrive(ring().full(slot_.stage));
      ptx::mbarrier_arrive(ring().full(slot_.stage));
      ring().advance(slot_);
    }
  }

  /// Before reading: `warp` counts from the first that multiplies.
  __device__ __forceinline__ void select_rows(int warp) {
    // The sums of rows that are not loaded are never stored, so any line will do for those.
    const int row = 16 * warp < plan_.loaded_rows ? 16 * warp + lane() / 4 : 0;
    own_line_ = (kSpans + row) * kPitch;
  }

  __device__ __forceinline__ Step next(bool ends_tile) {
    if (step_ == 0) ring().await_full(slot_);
    const float* from = batch() + step_;
    Step terms{{from[own_line_], from[own_line_ + 8 * kPitch]}, {}};
#pragma unroll
    for (int span = 0; span < kSpans; ++span) terms.columns[span] = from[span * kPitch];
    if (++step_ == kSteps || ends_tile) {
      ptx::mbarrier_arrive(ring().empty(slot_.stage));
      ring().advance(slot_);
      step_ = 0;
    }
    return terms;
  }

 private:
  __device__ __forceinline__ static void copy(float* to, Strided from, int block) {
    if (from.dtype == DType::kFloat32) {
      __pipeline_memcpy_async(to, static_cast<const float*>(from.data) + block * from.stride, 4);
    } else {
      *to = term_at(from, block);
    }
  }

  __device__ Ring<> ring() const {
    return {reinterpret_cast<uint64_t*>(shared_ + plan_.batch_barriers_offset),
            HopperPlan::kBatches};
  }
  __device__ float* batch() const {
    return reinterpret_cast<float*>(shared_ + plan_.batches_offset +
                                    slot_.stage * plan_.batch_bytes);
  }

  char* shared_;
  const HopperPlan& plan_;
  Slot slot_;
  int step_ = 0;  ///< Within the batch.
  int own_line_ = 0;
};

}  // namespace rabbet::detail::sm90
