// A piece is 16 bytes of a row, the most that a thread moves in one access. These functions load
// one, wherever the row starts and ends. `left` is what remains of the
// row from the piece's start, and may be any number. The loads are ordinary ones: a kernel that
// starts early may not promise that its input never changes while it runs.
#pragma once

#include "core/layout.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

__device__ __forceinline__ uint4 load_aligned(const char* piece) {
  return *reinterpret_cast<const uint4*>(piece);
}

/// Gives zeros past the row's end, and reads nothing outside the row. It is slow unless the piece
/// is whole and aligned.
__device__ __forceinline__ uint4 load_exactly(const char* piece, int left) {
  if (left >= 16 && is_aligned(piece, 16)) return load_aligned(piece);
  uint4 bytes = {};
#pragma unroll 1
  for (int i = smaller(left, 16) - 1; i >= 0; --i) {
    bytes = {bytes.x << 8 | static_cast<uint8_t>(piece[i]), __funnelshift_l(bytes.x, bytes.y, 8),
             __funnelshift_l(bytes.y, bytes.z, 8), __funnelshift_l(bytes.z, bytes.w, 8)};
  }
  return bytes;
}

/// The bytes after a row that load_skewed may read.
inline constexpr int kSkewedOverrun = 3;

__device__ __forceinline__ int skew_of(const char* piece) {
  return reinterpret_cast<uintptr_t>(piece) % 4;
}

/// Shifts a piece together from the aligned words that hold it. Bytes past the row's end may hold
/// anything.
__device__ __forceinline__ uint4 load_skewed(const char* piece, int skew, int left) {
  const auto* aligned = reinterpret_cast<const uint32_t*>(piece - skew);
  const int end = left > 0 ? skew + smaller(left, 16) : 0;
  uint32_t words[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = 4 * i < end ? aligned[i] : 0;
  const auto joined = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * skew); };
  return {joined(0), joined(1), joined(2), joined(3)};
}

}  // namespace rabbet::detail::gpu
