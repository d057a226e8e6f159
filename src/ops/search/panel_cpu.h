// The CPU's micro-kernels: the distances of a few queries from a panel of 64 codes.
//
// A panel holds the codes transposed, one to a lane, so that sums need no reduction across lanes.
// Each instruction set has a Panel with:
//
//   prepare(query, bytes, to)   the query as add() reads it, kQueryGrowth times as long
//   fill(piece, first_byte)     takes kPieceBytes of kPieceRows codes from piece(row)
//   add<n>(queries, pitch, bytes, from, from_pitch, to)   to[query] = from[query] + distances
#pragma once

#include "cpu/simd.h"
#include "ops/search/plan.h"

namespace rabbet::detail::RABBET_TARGET {

inline constexpr int kPanelRows = CpuSearchPlan::kPanelRows;

/// Of each row. Longer rows take several panels, so that one stays in L1.
inline constexpr int kPanelBytes = 256;

using Words = Vec<uint32_t>;

struct alignas(kVectorBytes) Distances {
  uint32_t of[kPanelRows];
};

/// Where add() starts from and what it writes. A step of 0 starts every query alike.
struct Sums {
  const Distances* from;
  int from_step;
  Distances* to;
};

#if defined(__AVX2__) && !defined(__AVX512VPOPCNTDQ__)

/// A vector holds the same nibble of 32 codes. The query's nibble there picks a table of its
/// distances from all 16, so a step is one look-up and one addition, with no xor.
class Panel {
 public:
  static constexpr int kQueries = 6;
  static constexpr int kQueryGrowth = 2;
  static constexpr int kPieceRows = 32;
  using Piece = Vec<uint8_t, 16>;

  static void prepare(const char* query, int64_t bytes, char* to) {
    for (int64_t i = 0; i < bytes; ++i) {
      to[2 * i] = static_cast<char>(query[i] << 4);
      to[2 * i + 1] = static_cast<char>(query[i] & 0xf0);
    }
  }

  template <class Source>
  void fill(int first_row, int first_byte, const Source& piece) {
    __m256i rows[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      rows[i] = _mm256_set_m128i(bit_cast<__m128i>(piece(i + 16)), bit_cast<__m128i>(piece(i)));
    }
    // Four perfect shuffles transpose 16 x 16 bytes, in each half.
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
      __m256i mixed[16];
#pragma GCC unroll 8
      for (int64_t i = 0; i < 8; ++i) {
        mixed[2 * i] = _mm256_unpacklo_epi8(rows[i], rows[i + 8]);
        mixed[2 * i + 1] = _mm256_unpackhi_epi8(rows[i], rows[i + 8]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < 16; ++i) {
      const auto words = bit_cast<Words>(rows[i]);
      nibbles_[2 * (first_byte + i)][first_row / kPieceRows] = words & 0x0f0f0f0f;
      nibbles_[2 * (first_byte + i) + 1][first_row / kPieceRows] = words >> 4 & 0x0f0f0f0f;
    }
  }

  template <int kCount>
  void add(const char* queries, int64_t pitch, int bytes, Sums sums) const {
    // Running sums are bytes, and are widened before they can wrap: the even and odd codes apart.
    constexpr int kMostSteps = 255 / 4;
    using Halves = Vec<uint16_t>;
    Halves even[kCount][kVectors] = {};
    Halves odd[kCount][kVectors] = {};
    for (int first = 0; first < 2 * bytes; first += kMostSteps) {
      Halves counts[kCount][kVectors] = {};
      const int end = smaller(first + kMostSteps, 2 * bytes);
      for (int64_t step = first; step < end; ++step) {
#pragma GCC unroll 6
        for (int q = 0; q < kCount; ++q) {
          const auto at = static_cast<uint8_t>(queries[q * pitch + step]);
          const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kTables.distances + at));
#pragma GCC unroll 2
          for (int v = 0; v < kVectors; ++v) {
            // As one statement, so that the compiler needs a single spare register for all the
            // sums.
            Words found;
            asm("vpshufb %3, %2, %1\n\tvpaddb %1, %0, %0"
                : "+x"(counts[q][v]), "=&x"(found)
                : "x"(table), "x"(nibbles_[step][v]));
          }
        }
      }
#pragma GCC unroll 12
      for (int i = 0; i < kCount * kVectors; ++i) {
        even[i / kVectors][i % kVectors] += counts[i / kVectors][i % kVectors] & 0xff;
        odd[i / kVectors][i % kVectors] += counts[i / kVectors][i % kVectors] >> 8;
      }
    }
    for (int q = 0; q < kCount; ++q) {
      for (int v = 0; v < kVectors; ++v) {
        const auto evens = bit_cast<__m256i>(even[q][v]);
        const auto odds = bit_cast<__m256i>(odd[q][v]);
        const __m256i low = _mm256_unpacklo_epi16(evens, odds);
        const __m256i high = _mm256_unpackhi_epi16(evens, odds);
        const __m128i eights[] = {_mm256_castsi256_si128(low), _mm256_castsi256_si128(high),
                                  _mm256_extracti128_si256(low, 1),
                                  _mm256_extracti128_si256(high, 1)};
        for (int i = 0; i < 4; ++i) {
          const int row = v * kPieceRows + 8 * i;
          store(sums.to[q].of + row, load<Words>(sums.from[int64_t{q} * sums.from_step].of + row) +
                                         bit_cast<Words>(_mm256_cvtepu16_epi32(eights[i])));
        }
      }
    }
  }

 private:
  static constexpr int kVectors = kPanelRows / kPieceRows;

  struct Tables {
    alignas(64) uint8_t distances[16 * 16];
  };
  static constexpr Tables kTables = [] {
    Tables tables{};
    for (int i = 0; i < 16 * 16; ++i) tables.distances[i] = __builtin_popcount(i / 16 ^ i % 16);
    return tables;
  }();

  Words nibbles_[2 * kPanelBytes][kVectors];
};

#else

/// A vector holds the same 32-bit word of as many codes as it has lanes.
class Panel {
 public:
  static constexpr int kQueries = kVectorBytes == 64 ? 4 : 2;
  static constexpr int kQueryGrowth = 1;
  static constexpr int kPieceRows = kLanes<uint32_t>;
  using Piece = Vec<uint8_t>;

  static void prepare(const char* query, int64_t bytes, char* to) {
    for (int64_t i = 0; i < bytes; ++i) to[i] = query[i];
    for (int64_t i = bytes; i % 4 != 0; ++i) to[i] = 0;
  }

  template <class Source>
  void fill(int first_row, int first_byte, const Source& piece) {
    Words rows[kPieceRows];
#pragma GCC unroll 16
    for (int i = 0; i < kPieceRows; ++i) rows[i] = bit_cast<Words>(piece(i));
    transpose(rows);
#pragma GCC unroll 16
    for (int i = 0; i < kPieceRows; ++i)
      words_[first_byte / 4 + i][first_row / kPieceRows] = rows[i];
  }

  template <int kCount>
  void add(const char* queries, int64_t pitch, int bytes, Sums sums) const {
    const int words = (bytes + 3) / 4;
    for (int first_vector = 0; first_vector < kPanelRows / kPieceRows; first_vector += kVectors) {
      Words totals[kCount * kVectors];
      const auto row_of = [&](int i) { return (first_vector + i % kVectors) * kPieceRows; };
#pragma GCC unroll 16
      for (int i = 0; i < kCount * kVectors; ++i) {
        totals[i] = load<Words>(sums.from[int64_t{i / kVectors} * sums.from_step].of + row_of(i));
      }
      for (int first = 0; first < words; first += kMostSteps) {
        Words counts[kCount * kVectors] = {};
        const int end = smaller(first + kMostSteps, words);
        for (int64_t word = first; word < end; ++word) {
#pragma GCC unroll 16
          for (int i = 0; i < kCount * kVectors; ++i) {
            const auto query =
                splat<Words>(load<uint32_t>(queries + i / kVectors * pitch + 4 * word));
            counts[i] = count(counts[i], query, words_[word][first_vector + i % kVectors]);
          }
        }
#pragma GCC unroll 16
        for (int i = 0; i < kCount * kVectors; ++i) totals[i] += widen(counts[i]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kCount * kVectors; ++i)
        store(sums.to[i / kVectors].of + row_of(i), totals[i]);
    }
  }

 private:
  static constexpr int kVectors = 4;

#ifdef __AVX512VPOPCNTDQ__
  static constexpr int kMostSteps = kPanelBytes / 4;

  static Words count(Words sum, Words a, Words b) {
    return sum + bit_cast<Words>(_mm512_popcnt_epi32(bit_cast<__m512i>(a ^ b)));
  }
  static Words widen(Words sum) { return sum; }
#else
  /// Running sums are bytes, and are widened before they can wrap.
  static constexpr int kMostSteps = 255 / 8;

  static Words count(Words sum, Words a, Words b) {
    Words pairs = a ^ b;
    pairs -= pairs >> 1 & 0x55555555;
    const Words nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333);
    return sum + ((nibbles + (nibbles >> 4)) & 0x0f0f0f0f);
  }
  static Words widen(Words sum) {
    const Words halves = (sum & 0x00ff00ff) + (sum >> 8 & 0x00ff00ff);
    return (halves & 0xffff) + (halves >> 16);
  }
#endif

  Words words_[kPanelBytes / 4][kPanelRows / kPieceRows];
};

#endif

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
    return _mm512_cmplt_epi32_mask(bit_cast<__m512i>(values), _mm512_set1_epi32(limit));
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
