// The innermost loop of the CPU's product, and the prefetching that runs inside it.
#pragma once

#include "cpu/simd.h"
#include "product/plan_cpu.h"

namespace rabbet::detail::RABBET_TARGET {

using Words = Vec<uint32_t>;

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kCacheLineWords = kCacheLineBytes / sizeof(uint32_t);

/// Asks L2 for a rectangle of memory, a few lines at a time. The hardware's prefetcher does badly
/// on short pieces of many rows, and asking for all of them at once would stall the core.
class Prefetcher {
 public:
  /// The rectangle starts `offset` bytes from `base` and may lie past the array, since a prefetch
  /// cannot fault. `calls` of next() cover it.
  Prefetcher(const void* base, int64_t offset, int64_t pitch, int rows, int row_bytes, int calls)
      : row_(reinterpret_cast<uintptr_t>(base) + offset),
        pitch_(pitch),
        row_bytes_(row_bytes),
        lines_left_(rows * ((row_bytes + kCacheLineBytes - 1) / kCacheLineBytes)),
        lines_per_call_((lines_left_ + calls - 1) / calls) {}

  RABBET_HOST_DEVICE void next() {
    for (int i = 0; i < lines_per_call_ && lines_left_ > 0; ++i, --lines_left_) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may be past the array
      __builtin_prefetch(reinterpret_cast<const char*>(row_ + byte_), /*rw=*/0, /*locality=*/2);
      byte_ += kCacheLineBytes;
      if (byte_ >= row_bytes_) {
        byte_ = 0;
        row_ += pitch_;
      }
    }
  }

 private:
  uintptr_t row_ = 0;
  int64_t pitch_ = 0;
  int byte_ = 0;
  int row_bytes_ = 0;
  int lines_left_ = 0;
  int lines_per_call_ = 0;
};

/// The widened rows of a. They are interleaved a cache line at a time: the first line of every row,
/// then the second of every row, and so on. So a tile finds all its rows at fixed offsets from one
/// pointer, whichever row it starts at.
struct WidenedRows {
  uint32_t* first;
  int64_t line_pitch;  ///< The words from one line of a row to its next.

  [[nodiscard]] RABBET_HOST_DEVICE uint32_t* at(int64_t row, uint64_t word) const {
    return first + static_cast<int64_t>(word / kCacheLineWords) * line_pitch +
           row * kCacheLineWords + word % kCacheLineWords;
  }
  /// `word` must start a line.
  [[nodiscard]] RABBET_HOST_DEVICE WidenedRows from(int64_t row, int64_t word) const {
    return {at(row, word), line_pitch};
  }
};

/// What a tile multiplies: `words` of each of its rows of a, by a panel of b.
struct TileOperands {
  WidenedRows a;
  const Words* panel;
  int words;
};

/// Adds the lanes as the kernel's type of sum.
template <class Kernel>
RABBET_HOST_DEVICE Words add_sums(Words a, Words b) {
  using Sums = Vec<typename Kernel::Sum>;
  return bit_cast<Words>(bit_cast<Sums>(a) + bit_cast<Sums>(b));
}

/// Sums a tile of Kernel::kRows x Kernel::kVectors in registers, and adds it to `sums`.
template <class Kernel, int kWords = 256>
struct RegisterTile {
  static constexpr bool kCanStream = true;
  /// How far along K a panel reaches. For a float sum, this also sets the order of the additions.
  static constexpr int kPanelWords = kWords;
  /// Whether a panel of b stays in L1 while a streams past, or a tile's rows of a stay.
  static constexpr bool kPanelStays = false;
  /// The rows that a vector of b is multiplied by in the time of one step.
  static constexpr int kRowsPerStep = 1;
  static constexpr int kMostTaskRows = CpuProductPlan::kMostRows;

  /// Calls next_b.next() once for each cache line of a row of a.
  static void add(const TileOperands& in, uint32_t* sums, int sums_pitch, Prefetcher& next_b) {
    add(in, sums, sums_pitch, next_b,
        [](Words totals, Words sum, int /*row*/) { return add_sums<Kernel>(totals, sum); });
  }

  /// The same, with combine(totals, sum, row of the tile) in place of the addition.
  static void add(const TileOperands& in, uint32_t* sums, int sums_pitch, Prefetcher& next_b,
                  const auto& combine) {
    constexpr int kSpan = Kernel::kMaxSteps / kCacheLineWords * kCacheLineWords;
    const uint32_t* line = in.a.first;
    const Words* panel = in.panel;
    for (int first = 0; first < in.words; first += kSpan) {
      const Words* const end = panel + smaller(kSpan, in.words - first) * Kernel::kVectors;
      Words running[Kernel::kRows][Kernel::kVectors] = {};
      for (; panel != end; line += in.a.line_pitch) {
        next_b.next();
        prefetch_next_rows(line);
        const uint32_t* a = line;
        // Rows are whole vectors, which may be shorter than a line.
        const int64_t words =
            kLanes<uint32_t> == kCacheLineWords
                ? kCacheLineWords
                : smaller<int64_t>((end - panel) / Kernel::kVectors, kCacheLineWords);
        const uint32_t* const line_end = a + words;
        // Two words at a time halve the loop's own cost.
        do {
#pragma GCC unroll 2
          for (int word = 0; word < 2; ++word, ++a, panel += Kernel::kVectors)
            step(running, a, panel);
        } while (a != line_end);
      }
#pragma GCC unroll 16
      for (int r = 0; r < Kernel::kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Kernel::kVectors; ++v) {
          uint32_t* at = sums + r * sums_pitch + v * kLanes<uint32_t>;
          store(at, combine(load<Words>(at), Kernel::finish(running[r][v]), r));
        }
      }
    }
  }

 private:
  /// Multiplies one word of each row by that word of the panel.
  RABBET_HOST_DEVICE static void step(Words (&running)[Kernel::kRows][Kernel::kVectors],
                                      const uint32_t* a, const Words* panel) {
#pragma GCC unroll 16
    for (int r = 0; r < Kernel::kRows; ++r) {
      const auto a_word = splat<Words>(a[r * kCacheLineWords]);
#pragma GCC unroll 4
      for (int v = 0; v < Kernel::kVectors; ++v) {
        running[r][v] = Kernel::step(running[r][v], a_word, panel[v]);
      }
    }
  }

  /// Asks for one line of each row of the tile below.
  RABBET_HOST_DEVICE static void prefetch_next_rows(const uint32_t* a) {
#pragma GCC unroll 16
    for (int r = Kernel::kRows; r < 2 * Kernel::kRows; ++r)
      __builtin_prefetch(a + r * kCacheLineWords);
  }
};

}  // namespace rabbet::detail::RABBET_TARGET
