// Counting differing bits on the CPU, and the distances of one query from rows as they lie.
#pragma once

#include "core/layout.h"
#include "cpu/simd.h"
#include "ops/bits/search/plan.h"

namespace rabbet::detail::RABBET_TARGET {

inline constexpr int kPanelRows = CpuSearchPlan::kPanelRows;

using Words = Vec<uint32_t>;

struct alignas(kVectorBytes) Distances {
  uint32_t of[kPanelRows];
};

// count_ones(x) may be summed kMostCounts times before widen() makes the sum one number a word.
#ifdef __AVX512VPOPCNTDQ__

inline constexpr int kMostCounts = 1 << 20;

RABBET_HOST_DEVICE Words count_ones(Words x) {
  return bit_cast<Words>(_mm512_popcnt_epi32(bit_cast<__m512i>(x)));
}
RABBET_HOST_DEVICE Words widen(Words sum) { return sum; }

#else

inline constexpr int kMostCounts = 255 / 8;

RABBET_HOST_DEVICE Words count_ones(Words x) {
#ifdef __AVX2__
  const auto look_up = [](Words nibbles) {
    constexpr Words kCounts = {0x02010100, 0x03020201, 0x03020201, 0x04030302,
                               0x02010100, 0x03020201, 0x03020201, 0x04030302};
    return bit_cast<Words>(
        _mm256_shuffle_epi8(bit_cast<__m256i>(kCounts), bit_cast<__m256i>(nibbles & 0x0f0f0f0f)));
  };
  return look_up(x) + look_up(x >> 4);
#elif defined(__aarch64__)
  return bit_cast<Words>(vcntq_u8(bit_cast<uint8x16_t>(x)));
#else
  const Words pairs = x - (x >> 1 & 0x55555555);
  const Words nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333);
  return (nibbles + (nibbles >> 4)) & 0x0f0f0f0f;
#endif
}

RABBET_HOST_DEVICE Words widen(Words sum) {
#ifdef __aarch64__
  return bit_cast<Words>(vpaddlq_u16(vpaddlq_u8(bit_cast<uint8x16_t>(sum))));
#else
  const Words halves = (sum & 0x00ff00ff) + (sum >> 8 & 0x00ff00ff);
  return (halves + (halves >> 16)) & 0xffff;
#endif
}

#endif

/// Ones in the first `count` bytes. A load may run on into the next row, whose bytes this clears.
template <class Bytes>
RABBET_HOST_DEVICE Bytes first_bytes(int64_t count) {
  Bytes places;
  for (size_t i = 0; i < sizeof(Bytes); ++i) places[i] = static_cast<uint8_t>(i);
  return bit_cast<Bytes>(places < static_cast<uint8_t>(smaller<int64_t>(count, sizeof(Bytes))));
}

RABBET_HOST_DEVICE void prefetch(const char* from, int64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may be past the array
  __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(from) + ahead));
}

/// Lane i is the sum of the lanes of rows[i], which are overwritten.
template <int kSide = kLanes<uint32_t> / 2>
RABBET_HOST_DEVICE Words sum_each(Words* rows) {
#pragma GCC unroll 8
  for (int i = 0; i < kSide; ++i) {
    swap_squares<kSide>(rows[i], rows[i + kSide],
                        std::make_integer_sequence<int, kLanesOf<Words>>());
    rows[i] += rows[i + kSide];
  }
  if constexpr (kSide > 1) return sum_each<kSide / 2>(rows);
  return rows[0];
}

/// Adds the distances of a query from kPanelRows rows, and prefetches `ahead` bytes further on.
/// Whole vectors must be readable in both, and the query is padded with zeros.
inline void add_row_distances(const char* query, const Rows& rows, int64_t ahead, Distances& sums) {
  constexpr int64_t kRun = int64_t{(kMostCounts + 1) / 2} * kVectorBytes;  // A power of two.
  const int64_t last = larger<int64_t>(rows.length - 1, 0) / kVectorBytes * kVectorBytes;
  const auto inside = bit_cast<Words>(first_bytes<Vec<uint8_t>>(rows.length - last));
  const auto last_of_query = load<Words>(query + last);
  for (int first = 0; first < kPanelRows; first += kLanesOf<Words>) {
    Words totals[kLanesOf<Words>];
    for (int i = 0; i < kLanesOf<Words>; ++i) {
      const char* row = rows.row(first + i);
      prefetch(row + last, ahead);
      Words counts = count_ones((load<Words>(row + last) & inside) ^ last_of_query);
      Words total = {};
      for (int64_t byte = 0; byte < last; byte += kVectorBytes) {
        if (kRun < bits::kMaxBits / 8 && (byte + kVectorBytes) % kRun == 0) {
          total += widen(counts);
          counts = Words{};
        }
        prefetch(row + byte, ahead);
        counts += count_ones(load<Words>(row + byte) ^ load<Words>(query + byte));
      }
      totals[i] = total + widen(counts);
    }
    store(sums.of + first, load<Words>(sums.of + first) + sum_each(totals));
  }
}

/// A bit for each distance that is below `limit`.
inline uint64_t below(const Distances& distances, int32_t limit) {
  using Signed = Vec<int32_t>;
  constexpr int kWidth = kLanes<int32_t>;
  auto least = load<Signed>(distances.of);
#pragma GCC unroll 16
  for (int row = kWidth; row < kPanelRows; row += kWidth) {
    const auto next = load<Signed>(distances.of + row);
    least = next < least ? next : least;
  }
  const auto bits_of = [limit](Signed values) -> uint64_t {
#if defined(__AVX512F__)
    uint16_t mask = _mm512_cmplt_epi32_mask(bit_cast<__m512i>(values), _mm512_set1_epi32(limit));
    // g++ 12 may spill the mask's 16 bits and reload 64, unless it is widened in a plain register.
    asm("" : "+r"(mask));
    return mask;
#elif defined(__AVX2__)
    return _mm256_movemask_ps(bit_cast<__m256>(values < limit));
#else
    return sum_lanes((values < limit) & Signed{1, 2, 4, 8});
#endif
  };
  if (bits_of(least) == 0) return 0;
  uint64_t bits = 0;
  for (int row = 0; row < kPanelRows; row += kWidth) {
    bits |= bits_of(load<Signed>(distances.of + row)) << row;
  }
  return bits;
}

}  // namespace rabbet::detail::RABBET_TARGET
