// The product on the CPU, around a family's micro-kernel.
//
// Both operands are widened to 32-bit words, so that a lane sums one word of a with one of b:
//
//   struct Kernel {
//     using Sum;                             // what a lane's 32 bits are: uint32_t or float
//     static constexpr int kBytesPerWord;    // of the operand: 1, 2 or 4
//     static constexpr int kRows, kVectors;  // the tile of sums that stays in registers
//     static constexpr int kMaxSteps;        // that a running sum can take before finish()
//     static constexpr bool kBiased;         // widen_b adds a constant, which is taken off again
//     static Words widen_a(const char*), widen_b(const char*);
//     static Words step(Words sum, Words a, Words b);
//     static Words finish(Words sum);        // to one 32-bit sum a lane
//   };
//
// a is widened once. A task owns a part of out, and turns its part of b into panels as it goes, so
// b needs no preparation and no copy. With few rows that would cost more than the arithmetic, and
// b is streamed along K instead.
#pragma once

#include "cpu/simd.h"
#include "product/product.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {

using Words = Vec<uint32_t>;

/// Up to this many rows of a, b is streamed.
inline constexpr int kStreamedRows = 4;

/// Adds the lanes as the kernel's type of sum.
template <class Kernel>
RABBET_HOST_DEVICE Words add_sums(Words a, Words b) {
  using Sums = Vec<typename Kernel::Sum>;
  return bit_cast<Words>(bit_cast<Sums>(a) + bit_cast<Sums>(b));
}

/// What a hook with block terms makes of vectors of totals and sums.
template <class Hook>
RABBET_HOST_DEVICE Words add_block(Words totals, Words sums, float row, float column) {
  return bit_cast<Words>(
      Hook::add(bit_cast<Vec<float>>(totals), bit_cast<Vec<float>>(sums), row, column));
}

/// Sums a tile of Kernel::kRows x Kernel::kVectors in registers, and adds it to `sums`.
template <class Kernel>
struct RegisterTile {
  /// Whether a panel of b stays in L1 while a streams past, or a tile's rows of a stay.
  static constexpr bool kPanelStays = false;

  static void add(const uint32_t* a, int64_t a_pitch, const Words* panel, int words, uint32_t* sums,
                  int sums_pitch) {
    add(a, a_pitch, panel, words, sums, sums_pitch,
        [](Words totals, Words sum, int /*row*/) { return add_sums<Kernel>(totals, sum); });
  }

  /// The same, with combine(totals, sum, row of the tile) in place of the addition.
  static void add(const uint32_t* a, int64_t a_pitch, const Words* panel, int words, uint32_t* sums,
                  int sums_pitch, const auto& combine) {
    for (int first = 0; first < words; first += Kernel::kMaxSteps) {
      const int last = smaller(first + Kernel::kMaxSteps, words);
      Words running[Kernel::kRows][Kernel::kVectors] = {};
#pragma GCC unroll 2
      for (int word = first; word < last; ++word) {
#pragma GCC unroll 8
        for (int r = 0; r < Kernel::kRows; ++r) {
          const auto a_word = splat<Words>(a[r * a_pitch + word]);
#pragma GCC unroll 4
          for (int v = 0; v < Kernel::kVectors; ++v) {
            running[r][v] = Kernel::step(running[r][v], a_word, panel[word * Kernel::kVectors + v]);
          }
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < Kernel::kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Kernel::kVectors; ++v) {
          uint32_t* at = sums + r * sums_pitch + v * kLanes<uint32_t>;
          store(at, combine(load<Words>(at), Kernel::finish(running[r][v]), r));
        }
      }
    }
  }
};

template <class Kernel, BlockHook Hook = NoHook, class Tile = RegisterTile<Kernel>>
  requires(HasBlockTerms<Hook> || !AddsBlocks<Hook>)
class CpuProduct {
  static constexpr int kWordLanes = kLanes<uint32_t>;
  static constexpr int kVectorSource = kWordLanes * Kernel::kBytesPerWord;
  static constexpr int kPanelColumns = Kernel::kVectors * kWordLanes;
  // A task's sums (128 KiB) and panels (64 KiB) stay in L2, and a tile's rows of a in L1.
  static constexpr int kTaskRows = round_up(512, Kernel::kRows);
  static constexpr int kTaskColumns = 64;
  static constexpr int kPanelWords = 256;

  static constexpr int kBlockWords = kBlockBytes / Kernel::kBytesPerWord;

  // Bytes times rows times columns that are worth waking a thread for.
  static constexpr int64_t kGrainWork = 1 << 20;
  static constexpr bool kCanStream = std::is_same_v<Tile, RegisterTile<Kernel>>;
  static_assert(kTaskColumns % kPanelColumns == 0);

 public:
  explicit CpuProduct(const Product& product, const Hook& hook = {})
      : product_(product),
        hook_(hook),
        m_(product.a.count),
        n_(product.b.count),
        k_bytes_(product.a.length),
        words_(ceil_div(k_bytes_, kVectorSource) * kWordLanes),
        pitch_(packed_pitch(words_)) {}

  template <ProductEpilogue Epilogue>
  void run(const AnyScheduler& scheduler, const Epilogue& epilogue) const {
    const auto write = [&](const Task& task, const uint32_t* sums) {
      if constexpr (WritesBits<Epilogue>) {
        write_bits(task, sums, epilogue);
      } else {
        write_numbers(task, sums, epilogue);
      }
    };
    if (const auto* groups = std::get_if<GroupTiles>(&scheduler)) {
      run_groups(*groups, write);
    } else {
      for_each_task(AllTiles{}, m_, write);
    }
  }

 private:
  /// One of the scheduler's tiles.
  struct Task {
    int64_t row;
    int64_t column;
    int rows;
    int columns;
    int group;
    int64_t first_of_b;
    bool streams;
  };
  using Write = FunctionRef<void(const Task&, const uint32_t*)>;

  void run_groups(const GroupTiles& groups, Write write) const {
    groups.fill_table(m_, kTaskRows);
    const int64_t grouped_rows = groups.rows_before(groups.groups);
    for_each_task(groups, grouped_rows, write);
    const int64_t row_bytes = n_ * size_of(product_.out.dtype);
    parallel_for(m_ - grouped_rows, ceil_div(kGrainWork, row_bytes),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t m = begin; m < end; ++m)
                     std::memset(product_.out.row(grouped_rows + m), 0, row_bytes);
                 });
  }

  /// The scheduler's tiles lie within the first `rows` rows.
  void for_each_task(const TileScheduler auto& scheduler, int64_t rows, Write write) const {
    if (rows == 0 || n_ == 0) return;
    // A micro-kernel takes kRows rows at once, from wherever a group starts.
    parallel_for(streams(rows) ? rows : rows + Kernel::kRows - 1, ceil_div(1 << 16, pitch_),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t m = begin; m < end; ++m) widen_row(m);
                 });
    const TileGrid<int64_t> grid{ceil_div(m_, kTaskRows), ceil_div(n_, kTaskColumns), 1};
    const int64_t work =
        smaller(ceil_div(rows, scheduler.groups), kTaskRows) * kTaskColumns * (k_bytes_ + 16);
    parallel_for(scheduler.count(grid), ceil_div(kGrainWork, work),
                 [&](int64_t begin, int64_t end) {
                   alignas(64) uint32_t sums[kTaskRows * kTaskColumns];
                   for (int64_t index = begin; index < end; ++index) {
                     const TilePlace<int64_t> place = scheduler.place(grid, index);
                     const Task task = task_at(place, scheduler.rows(place.group, m_));
                     if constexpr (kCanStream) {
                       if (task.streams) stream(task, sums);
                     }
                     if (!task.streams) multiply(task, sums);
                     write(task, sums);
                   }
                 });
  }

  static bool streams(int64_t group_rows) { return kCanStream && group_rows <= kStreamedRows; }

  [[nodiscard]] Task task_at(TilePlace<int64_t> place, GroupRows group) const {
    const int64_t row = group.first + place.down * kTaskRows;
    const int64_t column = place.across * kTaskColumns;
    return {.row = row,
            .column = column,
            .rows = static_cast<int>(smaller(group.end - row, kTaskRows)),
            .columns = static_cast<int>(smaller(n_ - column, kTaskColumns)),
            .group = place.group,
            .first_of_b = group.first_of_b,
            .streams = streams(group.end - group.first)};
  }

  /// The hook's terms for the block of K that starts at `word`. One serves all of a task's columns.
  [[nodiscard]] float row_term(const Task& task, int r, int64_t word) const {
    return term_at(hook_.row(task.row + smaller(r, task.rows - 1)), word / kBlockWords);
  }
  [[nodiscard]] float column_term(const Task& task, int64_t word) const {
    static_assert(Hook::kTermColumns % kTaskColumns == 0 && kPanelWords % kBlockWords == 0);
    return term_at(hook_.column(task.group, task.column), word / kBlockWords);
  }

  /// The vector of words that starts at `word` of a row, with zero bytes past its end.
  template <Words (*kWiden)(const char*)>
  [[nodiscard]] RABBET_HOST_DEVICE Words widen(const char* row, int64_t word) const {
    const int64_t byte = word * Kernel::kBytesPerWord;
    if (byte + kVectorSource <= k_bytes_) [[likely]] {
      return kWiden(row + byte);
    }
    char padded[kVectorSource] = {};
    std::memcpy(padded, row + byte, k_bytes_ - byte);
    return kWiden(padded);
  }

  [[nodiscard]] uint32_t* packed(int64_t m) const {
    return product_.prepared_a.row<uint32_t>(0) + m * pitch_;
  }

  void widen_row(int64_t m) const {
    if (m >= m_) {
      std::memset(packed(m), 0, pitch_ * sizeof(uint32_t));
      return;
    }
    const Words zeros{};
    [[maybe_unused]] const Words raised = Kernel::widen_b(reinterpret_cast<const char*>(&zeros));
    Words bias{};
    for (int64_t word = 0; word < words_; word += kWordLanes) {
      const Words words = widen<Kernel::widen_a>(product_.a.row(m), word);
      store(packed(m) + word, words);
      if constexpr (Kernel::kBiased) bias = Kernel::step(bias, words, raised);
    }
    packed(m)[words_] = sum_lanes(bias);
  }

  /// Columns past the end repeat the last one; their sums are never written.
  [[nodiscard]] const char* b_row(const Task& task, int c) const {
    return product_.b.row(task.first_of_b + task.column + smaller(c, task.columns - 1));
  }

  void stream(const Task& task, uint32_t* sums) const {
    constexpr int kTogether = 4;
    constexpr int64_t kSpan =
        HasBlockTerms<Hook> ? kBlockWords : int64_t{Kernel::kMaxSteps} * kWordLanes;
    for (int c = 0; c < task.columns; c += kTogether) {
      const char* b[kTogether];
      for (int i = 0; i < kTogether; ++i) b[i] = b_row(task, c + i);
      for (int r = 0; r < task.rows; ++r) {
        const uint32_t* a = packed(task.row + r);
        Words totals[kTogether] = {};
        for (int64_t first = 0; first < words_; first += kSpan) {
          Words running[kTogether] = {};
          const int64_t last = smaller(first + kSpan, words_);
          for (int64_t word = first; word < last; word += kWordLanes) {
            const auto a_words = load<Words>(a + word);
#pragma GCC unroll 4
            for (int i = 0; i < kTogether; ++i) {
              running[i] = Kernel::step(running[i], a_words, widen<Kernel::widen_b>(b[i], word));
            }
          }
#pragma GCC unroll 4
          for (int i = 0; i < kTogether; ++i) {
            const Words sum = Kernel::finish(running[i]);
            if constexpr (HasBlockTerms<Hook>) {
              totals[i] = add_block<Hook>(totals[i], sum, row_term(task, r, first),
                                          column_term(task, first));
            } else {
              totals[i] = add_sums<Kernel>(totals[i], sum);
            }
          }
        }
        for (int i = 0; i < kTogether; ++i) {
          const auto total = sum_lanes(bit_cast<Vec<typename Kernel::Sum>>(totals[i]));
          sums[r * kTaskColumns + c + i] = bit_cast<uint32_t>(total);
        }
      }
    }
  }

  /// panel[word][vector] holds that word of the rows of b that the vector's lanes stand for.
  void fill_panel(Words* panel, const Task& task, int column, int64_t first_word, int words) const {
    for (int v = 0; v < Kernel::kVectors; ++v, column += kWordLanes) {
      for (int word = 0; word < words; word += kWordLanes) {
        Words square[kWordLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kWordLanes; ++i) {
          square[i] = widen<Kernel::widen_b>(b_row(task, column + i), first_word + word);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kWordLanes; ++i) panel[(word + i) * Kernel::kVectors + v] = square[i];
      }
    }
  }

  void multiply(const Task& task, uint32_t* sums) const {
    const Tile tile;
    Words panels[kTaskColumns / kPanelColumns][kPanelWords * Kernel::kVectors];
    const int panel_count = static_cast<int>(ceil_div(task.columns, kPanelColumns));
    std::memset(sums, 0, round_up(task.rows, Kernel::kRows) * kTaskColumns * sizeof(uint32_t));
    for (int64_t first = 0; first < words_; first += kPanelWords) {
      const int words = static_cast<int>(smaller(words_ - first, kPanelWords));
      for (int p = 0; p < panel_count; ++p) {
        fill_panel(panels[p], task, p * kPanelColumns, first, words);
      }
      const int groups = static_cast<int>(ceil_div(task.rows, Kernel::kRows));
      for (int i = 0; i < groups * panel_count; ++i) {
        const int r = (Tile::kPanelStays ? i % groups : i / panel_count) * Kernel::kRows;
        const int p = Tile::kPanelStays ? i / groups : i % panel_count;
        uint32_t* tile_sums = sums + r * kTaskColumns + p * kPanelColumns;
        if constexpr (HasBlockTerms<Hook>) {
          add_blocks(task, r, first, panels[p], words, tile_sums);
        } else {
          tile.add(packed(task.row + r) + first, pitch_, panels[p], words, tile_sums, kTaskColumns);
        }
      }
    }
  }

  /// Tile::add for the task's rows from `r` on, with the hook called for each block of the panel.
  void add_blocks(const Task& task, int r, int64_t first, const Words* panel, int words,
                  uint32_t* sums) const {
    for (int word = 0; word < words; word += kBlockWords) {
      float rows[Kernel::kRows];
      for (int i = 0; i < Kernel::kRows; ++i) rows[i] = row_term(task, r + i, first + word);
      const float column = column_term(task, first + word);
      Tile::add(packed(task.row + r) + first + word, pitch_, panel + word * Kernel::kVectors,
                smaller(words - word, kBlockWords), sums, kTaskColumns,
                [&](Words totals, Words sum, int i) {
                  return add_block<Hook>(totals, sum, rows[i], column);
                });
    }
  }

  /// The epilogue is a copy, which cannot alias out, so that the loops vectorise.
  template <class Epilogue>
  void write_numbers(const Task& task, const uint32_t* sums, const Epilogue epilogue) const {
    typename Epilogue::ColumnTerm terms[kTaskColumns];
    [[maybe_unused]] uint32_t corrections[kTaskColumns] = {};
    const int columns = task.columns;
    const int64_t first_column = task.group * n_ + task.column;
    for (int c = 0; c < columns; ++c) {
      terms[c] = epilogue.column(first_column + c);
      if constexpr (HasCorrection<Epilogue>) {
        if (epilogue.correction.is_active())
          corrections[c] = epilogue.correction.column(first_column + c);
      }
    }
    visit(typename Epilogue::Outputs{}, product_.out.dtype, [&]<class Out>(Out) {
      for (int r = 0; r < task.rows; ++r, sums += kTaskColumns) {
        const int64_t m = task.row + r;
        const auto term = epilogue.row(m);
        [[maybe_unused]] uint32_t row_correction = 0;
        if constexpr (HasCorrection<Epilogue>) {
          if (epilogue.correction.is_active()) row_correction = epilogue.correction.row(m);
        }
        const uint32_t bias = packed(m)[words_];
        Out* __restrict out = product_.out.row<Out>(m) + task.column;
        for (int c = 0; c < columns; ++c) {
          uint32_t sum = sums[c] - bias;
          if constexpr (HasCorrection<Epilogue>) {
            sum = epilogue.correction.apply(sum, row_correction, corrections[c]);
          }
          out[c] = epilogue.template apply<Out>(static_cast<int32_t>(sum), term, terms[c]);
        }
      }
    });
  }

  template <class Epilogue>
  void write_bits(const Task& task, const uint32_t* sums, const Epilogue epilogue) const {
    static_assert(!Kernel::kBiased);
    typename Epilogue::ColumnTerm terms[kTaskColumns];
    const int columns = task.columns;
    for (int c = 0; c < columns; ++c) terms[c] = epilogue.column(task.group * n_ + task.column + c);
    uint8_t bits[kTaskColumns] = {};
    for (int r = 0; r < task.rows; ++r, sums += kTaskColumns) {
      const auto term = epilogue.row(task.row + r);
      for (int c = 0; c < columns; ++c) {
        bits[c] = epilogue.margin(static_cast<int32_t>(sums[c]), term, terms[c]) < 0;
      }
      uint8_t* out = product_.out.row<uint8_t>(task.row + r) + task.column / 8;
      for (int c = 0; c < columns; c += 8) {
        // The multiplication gathers eight bytes of 0 or 1 in its top byte, the first one highest.
        *out++ = load<uint64_t>(bits + c) * 0x8040201008040201 >> 56;
      }
    }
  }

  const Product& product_;
  Hook hook_;
  int64_t m_;
  int64_t n_;
  int64_t k_bytes_;
  int64_t words_;  ///< In a widened row: whole vectors.
  int64_t pitch_;
};

}  // namespace rabbet::detail::RABBET_TARGET
