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
  __device__ void open_batch() {}
  __device__ void close_batch() {}
  __device__ void refill() {}
  __device__ Step next() { return {}; }
};

/// Each thread has its own object, which either fetches or reads.
template <HasBlockTerms Hook, int kColumns>
class BlockTerms<Hook, kColumns> {
  /// A tile's columns are cut into spans, none of which straddles two of the hook's column terms.
  static constexpr int kSpan = std::gcd(kColumns, Hook::kTermColumns);
  static constexpr int kSpans = kColumns / kSpan;
  static_assert(kSpans <= HopperPlan::kMostSpans);
  /// A batch has a line of so many steps for each span, and then for each row. The padding puts
  /// neighbouring lines in different banks, and keeps each at a multiple of 16 bytes.
  static constexpr int kSteps = HopperPlan::batch_steps(kColumns);
  static constexpr int kPitch = kSteps + 4;
  static_assert(kSteps % 4 == 0 && kTermThreads % kSteps == 0 && kTermThreads / kSteps >= kSpans);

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
    const int column = smaller<int>(tile.column + first_line * kSpan, product.b.count - 1);
    const int last_block = static_cast<int>(product.a.length - 1) / kBlockBytes;
#pragma unroll 1
    for (int first = 0; first * kBlockBytes < plan_.k_bytes; first += kSteps) {
      // The last block of a cluster that splits K may run past its end, where the sums are zero.
      const int block = smaller(first_block + first + step, last_block);
      float* to = batch() + step;
      ring().await_empty(slot_);
      copy_lines(to, first_line, kSpans, block,
                 [&](int) { return hook.column(tile.group, column); });
      if (rows_come_in_fours(hook, first_block | (last_block + 1))) {
        const int quad = thread % (kSteps / 4) * 4;
        const int from = smaller(first_block + first + quad, last_block - 3);
#pragma unroll 1
        for (int row = thread / (kSteps / 4); row < rows; row += 4 * kTermThreads / kSteps) {
          __pipeline_memcpy_async(batch() + (kSpans + row) * kPitch + quad,
                                  static_cast<const float*>(hook.row(tile.row + row).data) + from,
                                  16);
        }
      } else {
        copy_lines(to + kSpans * kPitch, first_line, rows, block,
                   [&](int line) { return hook.row(tile.row + line); });
      }
      // The barrier could wait for the copies itself, but compute-sanitizer takes that for a fault.
      __pipeline_commit();
      __pipeline_wait_prior(0);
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

  /// A tile's reading begins with open_batch(), takes next() for each step, and ends with
  /// close_batch(). It must refill() before every other step at least, from the first on.
  __device__ __forceinline__ void open_batch() {
    ring().await_full(slot_);
    columns_ = batch();
    rows_ = batch() + own_line_;
    steps_left_ = kSteps;
  }

  __device__ __forceinline__ void close_batch() {
    ptx::mbarrier_arrive(ring().empty(slot_.stage));
    ring().advance(slot_);
  }

  __device__ __forceinline__ void refill() {
    if (steps_left_ == 0) [[unlikely]] {
      close_batch();
      open_batch();
    }
  }

  __device__ __forceinline__ Step next() {
    Step terms{{rows_[0], rows_[8 * kPitch]}, {}};
#pragma unroll
    for (int span = 0; span < kSpans; ++span) terms.columns[span] = columns_[span * kPitch];
    ++rows_;
    ++columns_;
    --steps_left_;
    return terms;
  }

 private:
  /// Whether the rows' terms can be copied 16 bytes at a time, as the quantisers lay them out. That
  /// starts a tile sooner, and takes fewer turns from the warps that multiply. `bounds` has the
  /// bits of the first block and of the number of blocks.
  __device__ __forceinline__ static bool rows_come_in_fours(const Hook& hook, int bounds) {
    const Strided first = hook.row(0);
    return first.dtype == DType::kFloat32 && first.stride == 1 && bounds % 4 == 0 &&
           (reinterpret_cast<uintptr_t>(first.data) |
            reinterpret_cast<uintptr_t>(hook.row(1).data)) %
                   16 ==
               0;
  }

  /// Copies one block's term of this thread's lines, which all have the same dtype.
  template <class TermsOf>
  __device__ __forceinline__ static void copy_lines(float* to, int first, int end, int block,
                                                    const TermsOf& terms_of) {
    if (terms_of(first).dtype == DType::kFloat32) {
#pragma unroll 1
      for (int line = first; line < end; line += kTermThreads / kSteps) {
        const Strided from = terms_of(line);
        __pipeline_memcpy_async(to + line * kPitch,
                                static_cast<const float*>(from.data) + block * from.stride, 4);
      }
    } else {
#pragma unroll 1
      for (int line = first; line < end; line += kTermThreads / kSteps) {
        to[line * kPitch] = term_at(terms_of(line), block);
      }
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
  int own_line_ = 0;
  // Where the next step's terms are, and how many steps the open batch has from there on.
  const float* rows_ = nullptr;
  const float* columns_ = nullptr;
  int steps_left_ = 0;
};

}  // namespace rabbet::detail::sm90
