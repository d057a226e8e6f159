// Packing the sums of a tensor-core tile into bits. mma.sync and wgmma both give four neighbouring
// lanes the same row, and lane q of them columns 8 j + 2 q + {0, 1}: two bits of byte j.
#pragma once

#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// In each of the four lanes, the bytes whose bits say where margin(j, 0 or 1) is negative.
template <int kBytes, class Margin>
__device__ __forceinline__ uint32_t gather_signs(const Margin& margin) {
  uint32_t word = 0;
#pragma unroll
  for (int j = kBytes - 1; j >= 0; --j) {
    word = __funnelshift_l(margin(j, 0), word << 6, 1);
    word = __funnelshift_l(margin(j, 1), word, 1);
  }
  word <<= 6 - threadIdx.x % 4 * 2;
  word |= __shfl_xor_sync(kAllLanes, word, 1);
  return word | __shfl_xor_sync(kAllLanes, word, 2);
}

/// Stores up to 32 of a row's next `columns` bits, and pads the last byte with zeros.
__device__ __forceinline__ void store_bits(uint8_t* to, uint32_t word, int columns) {
  if (columns >= 32 && is_aligned(to, 4)) {
    *reinterpret_cast<uint32_t*>(to) = word;
    return;
  }
#pragma unroll 1
  for (columns = smaller(columns, 32); columns > 0; columns -= 8, word >>= 8) {
    *to++ = word & 0xff00 >> smaller(columns, 8);
  }
}

}  // namespace rabbet::detail::gpu
