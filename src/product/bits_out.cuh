// Packing the sums of a tensor-core tile into bits. mma.sync and wgmma both give four neighbouring
// lanes the same row, and lane q of them columns 8 j + 2 q + {0, 1}: two bits of byte j.
#pragma once

#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// The four lanes make four words. Lane w gets word w, whose bits say where margin(w, byte, 0 or 1)
/// is negative in each of them.
template <class Margin>
__device__ __forceinline__ uint32_t gather_signs(const Margin& margin) {
  // Each byte has a place of two bits for each word, and after the transposition for each lane.
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) bits = __funnelshift_l(margin(i / 2 % 4, 3 - i / 8, i % 2), bits, 1);
#pragma unroll
  for (int apart = 1; apart <= 2; ++apart) {
    const bool is_second = (threadIdx.x & apart) != 0;
    const uint32_t first_places = apart == 1 ? 0xcccccccc : 0xf0f0f0f0;
    const uint32_t kept = is_second ? ~first_places : first_places;
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, apart);
    const uint32_t moved = __funnelshift_l(other, other, is_second ? 2 * apart : 32 - 2 * apart);
    bits = (bits & kept) | (moved & ~kept);
  }
  return bits;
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

/// The same for several words.
template <int kWords>
__device__ __forceinline__ void store_bits(uint8_t* to, Pack<uint32_t, kWords> words, int columns) {
  if (columns >= 32 * kWords && is_aligned(to, sizeof(words))) {
    *reinterpret_cast<Pack<uint32_t, kWords>*>(to) = words;
    return;
  }
  // Single bytes only as far as the first whole word in memory.
  const int head = -reinterpret_cast<uintptr_t>(to) % 4;
  columns = smaller(columns, 32 * kWords);
  store_bits(to, words.values[0], smaller(columns, 8 * head));
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const uint32_t next = i + 1 < kWords ? words.values[i + 1] : 0;
    store_bits(to + head + 4 * i, __funnelshift_r(words.values[i], next, 8 * head),
               columns - 8 * head - 32 * i);
  }
}

}  // namespace rabbet::detail::gpu
