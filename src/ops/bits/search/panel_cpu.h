// For many queries on the CPU: the distances of a few queries from a panel of 64 codes.
//
// A panel holds the codes transposed, one to a lane, so that sums need no reduction across lanes.
// Each instruction set has a Panel with:
//
//   prepare(query, bytes, to)   writes the query as add() reads it, kQueryGrowth times as long;
//                               `to` holds zeros before
//   fill(row, byte, slice)      takes one Slice, a vector of bytes, from each of kSliceRows codes
//   add<n>(queries, ..., sums)  adds the distances of n queries, at most kQueries
#pragma once

#include "ops/bits/search/distances_cpu.h"

namespace rabbet::detail::RABBET_TARGET {

/// What a panel holds of each row. Longer rows take several panels, so that one stays in L1.
inline constexpr int kPanelBytes = 256;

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
  static constexpr int kSliceRows = 32;
  using Slice = Vec<uint8_t, 16>;

  static void prepare(const char* query, int64_t bytes, char* to) {
    for (int64_t i = 0; i < bytes; ++i) {
      to[2 * i] = static_cast<char>(query[i] << 4);
      to[2 * i + 1] = static_cast<char>(query[i] & 0xf0);
    }
  }

  template <class Source>
  void fill(int first_row, int first_byte, const Source& slice) {
    __m256i rows[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      rows[i] = _mm256_set_m128i(bit_cast<__m128i>(slice(i + 16)), bit_cast<__m128i>(slice(i)));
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
      nibbles_[2 * (first_byte + i)][first_row / kSliceRows] = words & 0x0f0f0f0f;
      nibbles_[2 * (first_byte + i) + 1][first_row / kSliceRows] = words >> 4 & 0x0f0f0f0f;
    }
  }

  template <int kCount>
  void add(const char* queries, int64_t pitch, int bytes, Sums sums) const {
    Halves even[kCount][kVectors] = {};
    Halves odd[kCount][kVectors] = {};
    for (int first = 0; first < 2 * bytes; first += kMostSteps) {
      add_steps<kCount>(queries, pitch, first, smaller(first + kMostSteps, 2 * bytes), even[0],
                        odd[0]);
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
          const int row = v * kSliceRows + 8 * i;
          store(sums.to[q].of + row, load<Words>(sums.from[int64_t{q} * sums.from_step].of + row) +
                                         bit_cast<Words>(_mm256_cvtepu16_epi32(eights[i])));
        }
      }
    }
  }

 private:
  static constexpr int kVectors = kPanelRows / kSliceRows;

  /// Running sums are bytes, and are widened before they can wrap: the even and odd codes apart.
  static constexpr int kMostSteps = 255 / 4;
  using Halves = Vec<uint16_t>;

  /// Not inlined, so that all 16 registers are its own.
  template <int kCount>
  [[gnu::noinline]] void add_steps(const char* queries, int64_t pitch, int64_t first, int64_t end,
                                   Halves* even, Halves* odd) const {
    const auto add_all = [&]<int... kQuery>(std::integer_sequence<int, kQuery...>) {
      struct {
        Halves left, right;
      } counts[kCount] = {};
      for (int64_t step = first; step < end; ++step) {
        (look_up(queries[kQuery * pitch + step], nibbles_[step], counts[kQuery].left,
                 counts[kQuery].right),
         ...);
      }
      ((even[2 * kQuery] += counts[kQuery].left & 0xff, odd[2 * kQuery] += counts[kQuery].left >> 8,
        even[2 * kQuery + 1] += counts[kQuery].right & 0xff,
        odd[2 * kQuery + 1] += counts[kQuery].right >> 8),
       ...);
    };
    add_all(std::make_integer_sequence<int, kCount>());
  }

  RABBET_HOST_DEVICE static void look_up(uint8_t table_at, const Words* nibbles, Halves& left,
                                         Halves& right) {
    Words table;
    Words found;
    // As one statement, so that the compiler needs only two spare registers for all the sums.
    asm("vbroadcasti128 %6, %2\n\t"
        "vpshufb %4, %2, %3\n\tvpaddb %3, %0, %0\n\t"
        "vpshufb %5, %2, %3\n\tvpaddb %3, %1, %1"
        : "+x"(left), "+x"(right), "=&x"(table), "=&x"(found)
        : "x"(nibbles[0]), "x"(nibbles[1]),
          "m"(*reinterpret_cast<const __m128i*>(kTables.distances + table_at)));
  }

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
  static constexpr int kSliceRows = kLanes<uint32_t>;
  using Slice = Vec<uint8_t>;

  static void prepare(const char* query, int64_t bytes, char* to) {
    for (int64_t i = 0; i < bytes; ++i) to[i] = query[i];
  }

  template <class Source>
  void fill(int first_row, int first_byte, const Source& slice) {
    Words rows[kSliceRows];
#pragma GCC unroll 16
    for (int i = 0; i < kSliceRows; ++i) rows[i] = bit_cast<Words>(slice(i));
    transpose(rows);
#pragma GCC unroll 16
    for (int i = 0; i < kSliceRows; ++i)
      words_[first_byte / 4 + i][first_row / kSliceRows] = rows[i];
  }

  template <int kCount>
  void add(const char* queries, int64_t pitch, int bytes, Sums sums) const {
    const int words = (bytes + 3) / 4;
    for (int first_vector = 0; first_vector < kPanelRows / kSliceRows; first_vector += kVectors) {
      Words totals[kCount * kVectors];
      const auto row_of = [&](int i) { return (first_vector + i % kVectors) * kSliceRows; };
#pragma GCC unroll 16
      for (int i = 0; i < kCount * kVectors; ++i) {
        totals[i] = load<Words>(sums.from[int64_t{i / kVectors} * sums.from_step].of + row_of(i));
      }
      for (int first = 0; first < words; first += kMostCounts) {
        Words counts[kCount * kVectors] = {};
        const int end = smaller(first + kMostCounts, words);
        for (int64_t word = first; word < end; ++word) {
#pragma GCC unroll 16
          for (int i = 0; i < kCount * kVectors; ++i) {
            const auto query =
                splat<Words>(load<uint32_t>(queries + i / kVectors * pitch + 4 * word));
            counts[i] += count_ones(query ^ words_[word][first_vector + i % kVectors]);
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

  Words words_[kPanelBytes / 4][kPanelRows / kSliceRows];
};

#endif

}  // namespace rabbet::detail::RABBET_TARGET
