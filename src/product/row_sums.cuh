// A sum over each row of an operand, which some epilogues need as a term.
#pragma once

#include "core/layout.h"
#include "cuda/scalar.cuh"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

/// The sum of term(word) over the 32-bit words of a row that starts at a multiple of 16 bytes, by
/// `team` neighbouring lanes, a power of two. A last, partial word is padded with zeros. The whole
/// warp must call; a row past the last sums to 0.
template <class Term>
__device__ int32_t sum_row(const Rows& rows, int64_t index, int team, const Term& term) {
  const int member = threadIdx.x & (team - 1);
  const int64_t length = index < rows.count ? rows.length : 0;
  int32_t sum = 0;
#pragma unroll 4
  for (int64_t i = member; i < length / 16; i += team) {
    const uint4 words = rows.row<uint4>(index)[i];
    sum += term(words.x) + term(words.y) + term(words.z) + term(words.w);
  }
  for (int64_t i = length / 16 * 16 + member; i < length; i += team) {
    sum += term(rows.row<uint8_t>(index)[i]);
  }
  return sum_over_team(sum, team);
}

/// Enough lanes for each to read about 32 bytes.
inline int team_for_rows(int64_t length) {
  int team = 1;
  while (team < kWarpSize && team * 32 < length) team *= 2;
  return team;
}

}  // namespace rabbet::detail::gpu
