// Adding up the sums of a cluster whose blocks have split K between them. The blocks share out the
// tile's rows, 16 to a warp, and a warp sends its sums to the inbox of the block that owns its
// rows. With K split a block has a single tile, so its inbox and that inbox's barrier are used
// once.
#pragma once

#include "product/sm90_writer.cuh"

namespace rabbet::detail::sm90 {

/// Returns whether this warp now has the totals. The order of addition is fixed.
template <class Sum, class Epilogue, int kColumns>
__device__ __forceinline__ bool join_splits(Sums<kColumns>& sums,
                                            SharedMemory<Epilogue, kColumns> shared,
                                            const HopperPlan& plan, int warp, int rank) {
  constexpr int kQuads = kColumns / 8;
  using Quad = Pack<uint32_t, 4>;
  const int owner = warp & (plan.splits - 1);
  const int place = warp >> (plan.splits / 2);
  const auto slot = [&](int sender) {
    return reinterpret_cast<Quad*>(shared.inbox()) +
           (place * (plan.splits - 1) + sender) * kQuads * kWarpSize + lane();
  };
  if (rank != owner) {
    const uint32_t to = address_in_block(slot(rank - (rank > owner)), owner);
    const uint32_t barrier = address_in_block(shared.inbox_full(), owner);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to + i * kWarpSize * int{sizeof(Quad)}),
          "r"(barrier), "r"(sums[4 * i]), "r"(sums[4 * i + 1]), "r"(sums[4 * i + 2]),
          "r"(sums[4 * i + 3])
          : "memory");
    }
    return false;
  }
  while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, shared.inbox_full(),
                                        0)) {
  }
#pragma unroll 1
  for (int sender = 0; sender < plan.splits - 1; ++sender) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Quad quad = slot(sender)[i * kWarpSize];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[4 * i + j] =
            bit_cast<uint32_t>(bit_cast<Sum>(sums[4 * i + j]) + bit_cast<Sum>(quad.values[j]));
      }
    }
  }
  return true;
}

}  // namespace rabbet::detail::sm90
