// Hopper's tensor copy engine, and the barriers that its copies complete on.
#pragma once

#include <cuda/ptx>

#include "core/layout.h"
#include "cuda/driver.cuh"

namespace rabbet::detail::sm90 {

namespace ptx = ::cuda::ptx;

/// Describes a matrix for copies of `box_rows` rows by 128 bytes, swizzled in shared memory.
/// Coordinates count bytes and rows. Reads past an edge give zeros, and writes there are dropped.
/// With fewer `box_bytes`, rows still lie 128 bytes apart and the rest of each is not written.
inline CUtensorMap describe_matrix(const Rows& rows, int box_rows, int box_bytes = 128) {
  static auto* const encode =
      gpu::driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(rows.length * size_of(rows.dtype)),
                              static_cast<cuuint64_t>(rows.count)};
  const cuuint64_t pitch = rows.pitch_bytes;
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, rows.data, sizes, &pitch, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("rabbet", "CUDA failed to describe a matrix for TMA: error ", int{status}, ".");
  }
  return map;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// True in one lane of the warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void prefetch_description(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void wait(uint64_t* barrier, uint32_t parity) {
  while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
  }
}

/// Arrives on a barrier, whose phase then also waits for copies of so many bytes.
__device__ __forceinline__ void expect_bytes(uint64_t* barrier, int bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                 bytes);
}

/// The same place in the shared memory of block `rank` of the cluster.
__device__ __forceinline__ uint32_t address_in_block(const void* pointer, uint32_t rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(remote)
      : "r"(shared_address(pointer)), "r"(rank));
  return remote;
}

/// Arrives on a barrier at an address_in_block(). cuda::ptx's function for this also releases at
/// cluster scope, a fence that freeing a stage does not need.
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Copies a box to `to`, and counts its bytes on `barrier`, in each block of the mask `blocks`.
__device__ __forceinline__ void load_box(void* to, const CUtensorMap& map, int byte, int row,
                                         uint64_t* barrier, uint16_t blocks) {
  const int32_t at[] = {byte, row};
  if ((blocks & (blocks - 1)) == 0) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, at, barrier);
  } else {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, at, barrier, blocks);
  }
}

/// Copies a box to global memory. With `evict_first`, L2 gives it up before anything else.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int byte, int row,
                                          const void* from, bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], "
      "%4;" ::"l"(&map),
      "r"(byte), "r"(row), "r"(shared_address(from)), "l"(policy)
      : "memory");
  ptx::cp_async_bulk_commit_group();
}

/// Where TMA's 128-byte swizzle puts a byte of a row.
__device__ __forceinline__ int swizzled(int row, int byte) {
  return row * 128 + (byte ^ (row % 8 * 16));
}

}  // namespace rabbet::detail::sm90
