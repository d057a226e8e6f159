// A warpgroup's way through K for one tile of the Hopper product: it waits until a stage is full,
// runs wgmma on it, and frees the stage once that wgmma has finished reading.
#pragma once

#include "product/sm90_block_terms.cuh"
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
  /// With a hook, the widest tile has registers for half a block's sums, and so takes its columns
  /// in two parts.
  static constexpr int kParts = kColumns > 192 ? 2 : 1;
  using Terms = BlockTerms<Hook, kColumns>;

 public:
  /// `warp` counts from the first that multiplies. Stages are freed in each block of the cluster
  /// that shares them, from rank `first_block` on.
  __device__ Multiplier(char* shared, Ring<> ring, const HopperPlan& plan, int warp,
                        int first_block)
      : first_stage_{describe(shared + warp / 4 * HopperPlan::kWarpgroupRows * kBlockBytes),
                     describe(shared + plan.loaded_rows * kBlockBytes)},
        stage_step_(descriptor_step(plan.stage_bytes())),
        ring_(ring),
        plan_(plan),
        first_block_(first_block),
        terms_(shared, plan) {
    if constexpr (AddsBlocks<Hook>) keep_in_registers();
    terms_.select_rows(warp);
  }

  /// Returns the stage in which the next tile begins, once that is full.
  __device__ __forceinline__ int await_tile() const {
    ring_.await_full(slot_);
    return slot_.stage;
  }

  /// For a tile that has no rows for this warpgroup, which must still keep the rings turning.
  template <class Writer>
  __device__ __forceinline__ void skip_tile(Writer& writer) {
    terms_.open_batch();
#pragma unroll 1
    for (int left = plan_.k_bytes / kBlockBytes; left > 0; --left, ring_.advance(slot_)) {
      ring_.await_full(slot_);
      __syncwarp();
      release(slot_.stage);
      terms_.refill();
      terms_.next();
      writer.step();
    }
    terms_.close_batch();
    writer.hold_nothing();
  }

  /// Sums all of K in the tensor cores' own registers. Calls at_end() during the last step.
  template <class Writer, class Function>
  __device__ __forceinline__ void sum_tile(Sums<kColumns>& sums, Writer& writer,
                                           const Function& at_end)
    requires(!AddsBlocks<Hook>)
  {
    int previous = 0;
    begin_sums(sums);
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

  /// Gives the sum of each block of K to the hook, while the next block is being multiplied.
  template <class Writer, class Function>
  __device__ __forceinline__ void sum_tile(Sums<kColumns>& totals, Writer&, const Function& at_end)
    requires(AddsBlocks<Hook> && kColumns <= HopperPlan::kWidestDoubledTile)
  {
#pragma unroll
    for (uint32_t& total : totals) total = 0;
    Sums<kColumns> even;
    Sums<kColumns> odd;
    int even_stage = start_block(even);
    terms_.open_batch();
    int left = plan_.k_bytes / kBlockBytes - 1;
#pragma unroll 1
    for (; left >= 2; left -= 2) {
      terms_.refill();
      const int odd_stage = start_block(odd);
      finish_block<1>(totals, even, even_stage);
      even_stage = start_block(even);
      finish_block<1>(totals, odd, odd_stage);
    }
    terms_.refill();
    if (left == 1) {
      const int odd_stage = start_block(odd);
      finish_block<1>(totals, even, even_stage);
      finish_block<0>(totals, odd, odd_stage);
    } else {
      finish_block<0>(totals, even, even_stage);
    }
    terms_.close_batch();
    at_end();
  }

  /// The same for a wide tile. Here a warpgroup has nothing in flight while it is in the hook, and
  /// it is the other warpgroup that keeps the tensor cores busy.
  template <class Writer, class Function>
  __device__ __forceinline__ void sum_tile(Sums<kColumns>& totals, Writer&, const Function& at_end)
    requires(AddsBlocks<Hook> && kColumns > HopperPlan::kWidestDoubledTile)
  {
    constexpr int kPartColumns = kColumns / kParts;
#pragma unroll
    for (uint32_t& total : totals) total = 0;
    terms_.open_batch();
    Stage next = await_stage();
#pragma unroll 1
    for (int left = plan_.k_bytes / kBlockBytes; left > 0; --left) {
      const int stage = slot_.stage;
      typename Terms::Step terms;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        Sums<kPartColumns> sums;
        start(sums, {next.a, next.b + descriptor_step(part * kPartColumns * kBlockBytes)}, false);
        // Whatever else the step needs is done before the wait, while the tensor cores work.
        if (part == 0) {
          terms_.refill();
          terms = terms_.next();
        }
        if (part == kParts - 1) {
          ring_.advance(slot_);
          if (left > 1) next = await_stage();
        }
        wgmma_wait<0>();
        pin(sums);
        if (part == kParts - 1) release(stage);
        add(totals, sums, terms, part * kPartColumns / 2);
      }
    }
    terms_.close_batch();
    at_end();
  }

 private:
  /// The operands in a stage, by the low words of their descriptions. The high words never change,
  /// and leaving them out spares each step the carries.
  struct Stage {
    uint32_t a;
    uint32_t b;
  };

  /// With a hook, a warpgroup has hardly a cycle to spare before the tensor cores need it again. A
  /// value that has been through a shuffle stays in a register, where the compiler would otherwise
  /// work it out again from the plan in every step. Without a hook, registers are the scarcer.
  __device__ __forceinline__ void keep_in_registers() {
    const auto kept = [](auto value) { return __shfl_sync(gpu::kAllLanes, value, 0); };
    const uint32_t empty = releases() ? empty_barrier(0) : 0;
    first_stage_ = {kept(first_stage_.a), kept(first_stage_.b)};
    stage_step_ = kept(stage_step_);
    ring_ = {static_cast<uint64_t*>(__cvta_shared_to_generic(kept(shared_address(ring_.barriers)))),
             kept(ring_.stages)};
    first_empty_ = __shfl_sync(gpu::kAllLanes, empty, lane());
  }

  __device__ __forceinline__ static uint32_t describe(const char* operand) {
    return static_cast<uint32_t>(describe_operand(shared_address(operand)));
  }
  __device__ __forceinline__ static uint64_t with_high_word(uint32_t low) {
    return describe_operand(0) >> 32 << 32 | low;
  }

  __device__ __forceinline__ Stage await_stage() const {
    const uint32_t offset = slot_.stage * stage_step_;
    ring_.await_full(slot_);
    return {first_stage_.a + offset, first_stage_.b + offset};
  }

  /// Returns the stage that the block is in.
  __device__ __forceinline__ int start_block(Sums<kColumns>& sums) {
    const int stage = slot_.stage;
    start(sums, await_stage(), false);
    ring_.advance(slot_);
    return stage;
  }

  /// kLater blocks were started after this one, and stay in flight.
  template <int kLater>
  __device__ __forceinline__ void finish_block(Sums<kColumns>& totals, Sums<kColumns>& sums,
                                               int stage) {
    const typename Terms::Step terms = terms_.next();
    wgmma_wait<kLater>();
    pin(sums);
    release(stage);
    add(totals, sums, terms, 0);
  }

  template <int kCount>
  __device__ __forceinline__ static void add(Sums<kColumns>& totals, const uint32_t (&sums)[kCount],
                                             const typename Terms::Step& terms, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      uint32_t& total = totals[first + i];
      total =
          __float_as_uint(terms.add(__uint_as_float(total), __uint_as_float(sums[i]), first + i));
      // Otherwise the compiler may put this off, and need more registers for the next wgmma.
      asm volatile("" : "+r"(total));
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void start(uint32_t (&sums)[kCount], Stage stage,
                                               bool accumulates) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockBytes / 32; ++i) {
      wgmma<Mma>(sums, with_high_word(stage.a + 2 * i), with_high_word(stage.b + 2 * i),
                 accumulates || i > 0);
    }
    wgmma_commit();
  }

  /// The first lanes each free the stage in one block of the cluster.
  __device__ __forceinline__ bool releases() const { return lane() < plan_.sharing_blocks(); }
  __device__ __forceinline__ uint32_t empty_barrier(int stage) const {
    return address_in_block(ring_.empty(stage), first_block_ + lane());
  }

  __device__ __forceinline__ void release(int stage) const {
    if constexpr (AddsBlocks<Hook>) {
      if (first_empty_ != 0) arrive_in_cluster(first_empty_ + stage * 2 * int{sizeof(uint64_t)});
    } else if (releases()) {
      arrive_in_cluster(empty_barrier(stage));
    }
  }

  Stage first_stage_;
  uint32_t stage_step_;
  Ring<> ring_;
  const HopperPlan& plan_;
  int first_block_;
  uint32_t first_empty_ = 0;  ///< With a hook: empty_barrier(0), in a lane that releases().
  Slot slot_;
  Terms terms_;
};

}  // namespace rabbet::detail::sm90
