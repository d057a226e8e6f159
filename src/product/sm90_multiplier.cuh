// A warpgroup's way through K for one tile of the Hopper product: it waits until a stage is full,
// runs wgmma on it, and frees the stage once that wgmma has finished reading.
#pragma once

#include "cuda/wgmma.cuh"
#include "product/sm90_writer.cuh"

namespace rabbet::detail::sm90 {

/// A family's instruction. wgmma.cuh explains the two strings.
template <class Mma>
concept WarpgroupMma = sizeof(typename Mma::Sum) == 4 && requires {
  Mma::kWgmma;
  Mma::kSigns;
};

/// What the instructions with integer sums have in common.
struct IntegerMma {
  using Sum = uint32_t;
  static constexpr char kSigns[] = "";
};

template <class Mma, int kColumns, class Hook>
class Multiplier {
 public:
  /// Stages are freed in each block of the cluster that shares them, from rank `first_block` on.
  __device__ Multiplier(const char* stages, Ring<> ring, const HopperPlan& plan, int warpgroup,
                        int first_block)
      : stages_(stages),
        ring_(ring),
        plan_(plan),
        warpgroup_(warpgroup),
        first_block_(first_block) {}

  /// Sums all of K in the tensor cores' own registers. Calls at_end() during the last step.
  template <class Writer, class Function>
  __device__ __forceinline__ void sum_tile(Sums<kColumns>& sums, Writer& writer,
                                           const Function& at_end)
    requires(!AddsBlocks<Hook>)
  {
    int previous = 0;
#pragma unroll 1
    for (int byte = 0; byte < plan_.k_bytes; byte += kBlockBytes, ring_.advance(slot_)) {
      start(sums, await_stage(), byte > 0);
      // This step stays in flight while the one before it frees its stage.
      wgmma_wait<1>();
      if (byte > 0) release(previous);
      previous = slot_.stage;
      writer.step();
    }
    writer.hold_nothing();
    at_end();
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  /// Gives the sum of each block of K to the hook. While one warpgroup is in the hook, the other
  /// has the tensor cores.
  template <class Writer, class Function>
  __device__ __forceinline__ void sum_tile(Sums<kColumns>& totals, Writer&, const Function& at_end)
    requires AddsBlocks<Hook>
  {
#pragma unroll
    for (uint32_t& total : totals) total = 0;
    Stage next = await_stage();
#pragma unroll 1
    for (int byte = 0; byte < plan_.k_bytes; byte += kBlockBytes) {
      Sums<kColumns> sums;
      start(sums, next, false);
      const int stage = slot_.stage;
      ring_.advance(slot_);
      if (byte + kBlockBytes < plan_.k_bytes) next = await_stage();
      wgmma_wait<0>();
      pin(sums);
      release(stage);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        totals[i] =
            __float_as_uint(Hook::add(__uint_as_float(totals[i]), __uint_as_float(sums[i])));
      }
    }
    at_end();
  }

 private:
  /// The operands in a stage, as wgmma wants them described.
  struct Stage {
    uint64_t a;
    uint64_t b;
  };

  __device__ __forceinline__ Stage await_stage() const {
    const uint32_t stage = shared_address(stages_) + slot_.stage * plan_.stage_bytes();
    ring_.await_full(slot_);
    return {describe_operand(stage + warpgroup_ * HopperPlan::kWarpgroupRows * kBlockBytes),
            describe_operand(stage + plan_.loaded_rows * kBlockBytes)};
  }

  __device__ __forceinline__ static void start(Sums<kColumns>& sums, Stage stage,
                                               bool accumulates) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockBytes / 32; ++i) {
      wgmma<Mma>(sums, stage.a + 2 * i, stage.b + 2 * i, accumulates || i > 0);
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void release(int stage) const {
    if (lane() < plan_.sharing_blocks()) arrive_in_block(ring_.empty(stage), first_block_ + lane());
  }

  const char* stages_;
  Ring<> ring_;
  const HopperPlan& plan_;
  int warpgroup_;
  int first_block_;
  Slot slot_;
};

}  // namespace rabbet::detail::sm90
