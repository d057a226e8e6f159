// The int8 product on AMX, the only operator that has a use for it. Its tiles take a and b just as
// the driver lays them out for VNNI: rows of a, and panels of four bytes from each column.
#pragma once

#include "product/cpu.h"

namespace rabbet::detail::amx {

struct Int8Kernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 4;
  static constexpr int kRows = 32;
  static constexpr int kVectors = 2;
  static constexpr bool kBiased = false;

  static Words widen_a(const char* bytes) { return load<Words>(bytes); }
  static Words widen_b(const char* bytes) { return load<Words>(bytes); }
};

/// Registers 0 to 3 are a 2 x 2 grid of sums, 4 and 5 hold rows of a, and 6 and 7 columns of b.
/// Each is 16 rows of 64 bytes.
struct MatrixTile {
  static constexpr bool kCanStream = false;
  static constexpr int kPanelWords = 256;
  static constexpr bool kPanelStays = true;
  static constexpr int kRowsPerStep = 4;
  /// AMX reads a faster than L3 can supply it, so a task has fewer rows, which may stay in L2.
  static constexpr int kMostTaskRows = 256;

  MatrixTile() {
    struct alignas(64) Configuration {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    _tile_loadconfig(&kConfiguration);
  }
  // A thread that keeps its tiles has 8 KiB more to save at each switch, and cannot sleep deeply.
  ~MatrixTile() { _tile_release(); }
  MatrixTile(const MatrixTile&) = delete;
  MatrixTile& operator=(const MatrixTile&) = delete;

  static void add(const TileOperands& in, uint32_t* sums, int sums_pitch, Prefetcher& next_b) {
    const auto [a, panel, words] = in;
    constexpr int64_t kPanelPitch = 2 * sizeof(Words);
    const int64_t sums_bytes = 4 * sums_pitch;
    uint32_t* lower = sums + 16 * sums_pitch;
    // GCC's tile intrinsics do not say that they touch memory.
    asm volatile("" ::: "memory");
    _tile_loadd(0, sums, sums_bytes);
    _tile_loadd(1, sums + 16, sums_bytes);
    _tile_loadd(2, lower, sums_bytes);
    _tile_loadd(3, lower + 16, sums_bytes);
    for (int word = 0; word < words; word += 16) {
      next_b.next();
      // The streaming hint keeps a from pushing the panel out of L1.
      _tile_stream_loadd(4, a.at(0, word), kCacheLineBytes);
      _tile_loadd(6, panel + 2 * word, kPanelPitch);
      _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, panel + 2 * word + 1, kPanelPitch);
      _tile_dpbssd(1, 4, 7);
      _tile_stream_loadd(5, a.at(16, word), kCacheLineBytes);
      _tile_dpbssd(2, 5, 6);
      _tile_dpbssd(3, 5, 7);
    }
    _tile_stored(0, sums, sums_bytes);
    _tile_stored(1, sums + 16, sums_bytes);
    _tile_stored(2, lower, sums_bytes);
    _tile_stored(3, lower + 16, sums_bytes);
    asm volatile("" ::: "memory");
  }
};

}  // namespace rabbet::detail::amx
