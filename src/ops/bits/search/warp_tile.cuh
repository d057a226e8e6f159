// A warp's product of 16 queries and a tile of 64 codes, by the mma.sync of any GPU from sm_80.
//
// The order of a row's bits does not change a distance, so a lane loads 16 neighbouring bytes
// straight into the instruction's registers. The sums lie there as filter.cuh describes.
#pragma once

#include "cuda/pieces.cuh"
#include "ops/bits/search/filter.cuh"

namespace rabbet::detail::gpu {

inline constexpr int kWarpQueries = GpuSearchPlan::kWarpQueries;
inline constexpr int kTileRows = GpuSearchPlan::kPortableTileRows;
inline constexpr int kRowLanes = 4;  ///< The lanes that share a query, or a code.
inline constexpr int kStepBytes = 16 * kRowLanes;

using TileSums = uint32_t[kTileRows / 2];

__device__ __forceinline__ int count_ones(uint4 piece) {
  return __popc(piece.x) + __popc(piece.y) + __popc(piece.z) + __popc(piece.w);
}

/// The same value, but the compiler cannot keep what it derives from it from one tile to the next.
/// That would take more registers than there are.
__device__ __forceinline__ int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// The 1 to 15 bytes that end a row, from an aligned piece, with zeros after them. Unlike
/// load_exactly it waits for memory only once.
__device__ __forceinline__ uint4 load_last_piece(const char* piece, int left) {
  uint32_t rest = 0;
  if ((left & 2) != 0) rest = *reinterpret_cast<const uint16_t*>(piece + (left & ~3));
  if ((left & 1) != 0) rest |= static_cast<uint8_t>(piece[left - 1]) << 8 * (left & 2);
  const auto word = [&](int i) {
    return i < left / 4 ? reinterpret_cast<const uint32_t*>(piece)[i] : i == left / 4 ? rest : 0;
  };
  return {word(0), word(1), word(2), left >= 12 ? rest : 0};
}

/// A piece whose first `left` bytes are all ones, and whose others are zeros.
__device__ __forceinline__ uint4 first_bytes(int left) {
  const auto word = [&](int i) { return __funnelshift_lc(~0U, 0, larger(8 * left - 32 * i, 0)); };
  return {word(0), word(1), word(2), word(3)};
}

__device__ __forceinline__ void count_common(uint32_t* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/// The instruction has an XOR form, but from sm_90 on each use of it is a function call. Only the
/// `real` bits count, and `a` has no others set.
__device__ __forceinline__ void add_distances(uint32_t* sums, uint4 a, uint2 real, uint2 b) {
  count_common(sums, {a.x ^ real.x, a.y ^ real.x, a.z ^ real.y, a.w ^ real.y}, b.x, b.y);
  count_common(sums, a, ~b.x, ~b.y);
}

/// The rows that a lane reads: every eighth from `first`, with the last in place of those past it.
struct LaneRows {
  const char* first;
  int64_t pitch_bytes;
  int last;

  __device__ LaneRows(const Rows& rows, int64_t first_row)
      : first(rows.row(first_row)),
        pitch_bytes(rows.pitch_bytes),
        last(smaller<int64_t>(rows.count - first_row, kTileRows) - 1) {}

  __device__ const char* operator[](int j) const {
    return first + smaller<int>(8 * j + threadIdx.x % kWarpSize / 4, last) * pitch_bytes;
  }
};

/// Where a lane's upper or lower row of an operand starts. Under Overlap those are two queries, and
/// under Estimate they are one plane of each digit of one query. The last query stands in for those
/// past it.
template <class Score>
__device__ __forceinline__ const char* operand_row(const SearchProblem& problem, int first_query,
                                                   int plane, int which) {
  const int query =
      first_query + threadIdx.x % kWarpSize / kRowLanes + (Score::kDigits == 1 ? 8 * which : 0);
  const char* row = problem.queries.row(smaller<uint32_t>(query, problem.queries.count - 1));
  if constexpr (Score::kDigits == 1) return row;
  return row + (which * Score::kDigitPlanes + plane) * static_cast<int>(problem.codes.length);
}

/// A lane's two queries.
struct LaneQueries {
  LaneRows rows;
  const uint4* ends;  ///< The warp's queries' last, partial pieces, which are slow to load.

  __device__ uint4 piece(int which, int byte, int left) const {
    if (left >= 16) return load_aligned(rows[which] + byte);
    return left > 0 ? ends[8 * which + threadIdx.x % kWarpSize / 4] : uint4{};
  }
};

/// load(j) gives the lane's piece of its code j. Bytes past the row's end may hold anything.
template <class Load>
__device__ __forceinline__ void add_step(TileSums& sums, const LaneQueries& queries, int byte,
                                         int left, const Load& load) {
  uint4 pieces[kTileRows / 8];
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) pieces[j] = load(j);
  const uint4 upper = queries.piece(0, byte, left);
  const uint4 lower = queries.piece(1, byte, left);
  const uint4 real = first_bytes(left);
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) {
    add_distances(sums + 4 * j, {upper.x, lower.x, upper.y, lower.y}, {real.x, real.y},
                  {pieces[j].x, pieces[j].y});
  }
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) {
    add_distances(sums + 4 * j, {upper.z, lower.z, upper.w, lower.w}, {real.z, real.w},
                  {pieces[j].z, pieces[j].w});
  }
}

/// Leaves a query's last, partial piece in `end`, and returns the query.
__device__ __forceinline__ const char* load_end(const Rows& queries, int64_t query, uint4& end) {
  const char* row = queries.row(smaller<int64_t>(query, queries.count - 1));
  end = load_exactly(row + queries.length / 16 * 16, queries.length % 16);
  return row;
}

/// Like load_end, but returns the query's set bits. An Estimate does not need them, and gets 0.
__device__ __forceinline__ int start_query(const SearchProblem& problem, int query, uint4& end) {
  const char* row = load_end(problem.queries, query, end);
  if (problem.measure() == Measure::kEstimate) return 0;
  int ones = count_ones(end);
  for (int byte = 0; byte + 16 <= problem.queries.length; byte += 16) {
    ones += count_ones(load_aligned(row + byte));
  }
  return ones;
}

template <class Sums>
__device__ __forceinline__ void add_tile(Sums& sums, const LaneQueries& queries,
                                         const Rows& all_codes, int64_t first_row) {
  const LaneRows codes(all_codes, first_row);
  const int length = all_codes.length;
  const int own = afresh(threadIdx.x % kRowLanes * 16);
  int step = 0;
  if (all_codes.rows_aligned(16)) {
#pragma unroll 1
    for (; step + kStepBytes <= length; step += kStepBytes) {
      const int byte = step + own;
      add_step(sums, queries, byte, 16, [&](int j) { return load_aligned(codes[j] + byte); });
    }
  } else if (first_row + kTileRows + kSkewedOverrun <= all_codes.count) {
#pragma unroll 1
    for (; step < length; step += kStepBytes) {
      const int byte = step + own;
      // Rows that are eight apart are equally skewed.
      const char* first = codes[0] + byte;
      add_step(sums, queries, byte, length - byte, [&](int j) {
        return load_skewed(first + 8 * j * codes.pitch_bytes, skew_of(first), length - byte);
      });
    }
  }
#pragma unroll 1
  for (; step < length; step += kStepBytes) {
    const int byte = step + own;
    add_step(sums, queries, byte, length - byte,
             [&](int j) { return load_exactly(codes[j] + byte, length - byte); });
  }
}

/// Turns zeros into kScale times each distance, plus low_part(code), or plus kExcluded for a code
/// that is masked or past the end. `code` counts from the lane's first.
template <int kScale, class LowPart>
__device__ __forceinline__ void score_tile(TileSums& scores, const LaneQueries& queries,
                                           const SearchProblem& problem, int64_t first_row,
                                           const LowPart& low_part) {
  const int lane = threadIdx.x % kWarpSize;
  const bool keeps[] = {problem.keeps(first_row + lane), problem.keeps(first_row + 32 + lane)};
  add_tile(scores, queries, problem.codes, first_row);
  const unsigned kept[] = {__ballot_sync(kAllLanes, keeps[0]) >> lane % 4 * 2,
                           __ballot_sync(kAllLanes, keeps[1]) >> lane % 4 * 2};
#pragma unroll
  for (int i = 0; i < kTileRows / 2; ++i) {
    const int code = i / 4 * 8 + i % 2;
    const bool is_kept = (kept[code / 32] >> code % 32 & 1) != 0;
    scores[i] = scores[i] * kScale + (is_kept ? low_part(code) : kExcluded);
  }
}

}  // namespace rabbet::detail::gpu
