// A ring of stages in shared memory. One side fills them in turn and the other empties them, and
// each stage has a barrier for either event. The ring knows only the barriers, not what is stored.
#pragma once

#include "cuda/tma.cuh"

namespace rabbet::detail::sm90 {

/// How far one thread has come round the ring.
struct Slot {
  int stage = 0;
  uint32_t parity = 0;  ///< Of the number of laps, which is how a barrier tells its phases apart.
};

/// With three barriers a stage, a third party works on each stage between the other two.
template <int kBarriersEach = 2>
struct Ring {
  uint64_t* barriers;
  int stages;

  __device__ uint64_t* full(int stage) const { return barriers + kBarriersEach * stage; }
  __device__ uint64_t* empty(int stage) const { return full(stage) + kBarriersEach - 1; }
  __device__ uint64_t* prepared(int stage) const
    requires(kBarriersEach == 3)
  {
    return full(stage) + 1;
  }

  /// The numbers are how many arrivals make the stage full, and empty.
  __device__ void set_up(int stage, uint32_t fillers, uint32_t readers) const {
    ptx::mbarrier_init(full(stage), fillers);
    ptx::mbarrier_init(empty(stage), readers);
  }

  __device__ __forceinline__ void advance(Slot& slot) const {
    const bool wraps = slot.stage + 1 == stages;
    slot = {wraps ? 0 : slot.stage + 1, slot.parity ^ wraps};
  }

  __device__ __forceinline__ void await_full(Slot slot) const {
    wait(full(slot.stage), slot.parity);
  }

  /// Returns at once on the first lap.
  __device__ __forceinline__ void await_empty(Slot slot) const {
    wait(empty(slot.stage), slot.parity ^ 1);
  }

  /// Waits until the stage is empty, and returns the barrier for TMA copies of `bytes` in all.
  __device__ __forceinline__ uint64_t* start_filling(Slot slot, int bytes) const {
    await_empty(slot);
    expect_bytes(full(slot.stage), bytes);
    return full(slot.stage);
  }
};

}  // namespace rabbet::detail::sm90
