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
// a is widened first. A task owns a part of out, and turns its part of b into panels as it goes, so
// b needs no preparation and no copy. With few rows that would cost more than the arithmetic, and
// b is streamed along K instead. plan_cpu.h chooses the size of the tasks.
#pragma once

#include "product/plan_cpu.h"
#include "product/product.h"
#include "product/tile_cpu.h"
#include "rabbet/detail/parallel.h"
#include "rabbet/runtime.h"

namespace rabbet::detail::RABBET_TARGET {

/// Up to this many rows of a, b is streamed.
inline constexpr int kStreamedRows = 4;

/// What a hook with block terms makes of vectors of totals and sums.
template <class Hook>
RABBET_HOST_DEVICE Words add_block(Words totals, Words sums, float row, float column) {
  return bit_cast<Words>(
      Hook::add(bit_cast<Vec<float>>(totals), bit_cast<Vec<float>>(sums), row, column));
}

template <class Kernel, BlockHook Hook = NoHook, class Tile = RegisterTile<Kernel>>
  requires(HasBlockTerms<Hook> || !AddsBlocks<Hook>)
class CpuProduct {
  static constexpr int kWordLanes = kLanes<uint32_t>;
  static constexpr int kVectorSource = kWordLanes * Kernel::kBytesPerWord;
  static constexpr int kPanelColumns = Kernel::kVectors * kWordLanes;
  static constexpr int kTaskColumns = CpuProductPlan::kMostColumns;
  static constexpr int kPanelWords = Tile::kPanelWords;
  static constexpr int kBlockWords = kBlockBytes / Kernel::kBytesPerWord;
  static_assert(kTaskColumns % kPanelColumns == 0);

 public:
  explicit CpuProduct(const Product& product, const Hook& hook = {})
      : product_(product),
        hook_(hook),
        m_(product.a.count),
        n_(product.b.count),
        k_bytes_(product.a.length),
        words_(ceil_div(k_bytes_, kVectorSource) * kWordLanes) {}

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
    } else if (m_ > 0 && n_ > 0) {
      for_each_task(AllTiles{}, m_, plan_for(m_, 1, m_), write);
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
    WidenedRows a = {};  ///< From its own first row.
  };
  using Write = FunctionRef<void(const Task&, const uint32_t*)>;

  [[nodiscard]] CpuProductPlan plan_for(int64_t rows, int64_t groups, int64_t most_rows) const {
    // Streaming needs no panels, but a task's results should still fill a cache line.
    const bool all_stream = streams(most_rows);
    return plan_cpu_product({.rows = rows,
                             .groups = groups,
                             .most_rows = most_rows,
                             .columns = n_,
                             .words = words_,
                             .lanes = kWordLanes,
                             .tile_rows = all_stream ? kStreamedRows : Kernel::kRows,
                             .tile_columns = all_stream ? kCacheLineWords : kPanelColumns,
                             .most_task_rows = Tile::kMostTaskRows,
                             .rows_per_step = Tile::kRowsPerStep},
                            num_threads());
  }

  void run_groups(const GroupTiles& groups, Write write) const {
    // The plan depends on the groups' rows, and then the table's tiles depend on the plan.
    groups.fill_table(m_, CpuProductPlan::kMostRows);
    const int64_t grouped_rows = groups.rows_before(groups.groups);
    int64_t filled_groups = 0;
    int64_t most_rows = 0;
    for (int group = 0; group < groups.groups; ++group) {
      const int64_t rows = groups.rows_before(group + 1) - groups.rows_before(group);
      filled_groups += rows > 0 ? 1 : 0;
      most_rows = larger(most_rows, rows);
    }
    if (grouped_rows > 0 && n_ > 0) {
      const CpuProductPlan plan = plan_for(grouped_rows, filled_groups, most_rows);
      groups.fill_table(m_, plan.task_rows);
      for_each_task(groups, grouped_rows, plan, write);
    }
    const int64_t row_bytes = n_ * size_of(product_.out.dtype);
    parallel_for(m_ - grouped_rows, ceil_div(1 << 20, row_bytes), [&](int64_t begin, int64_t end) {
      for (int64_t m = begin; m < end; ++m)
        std::memset(product_.out.row(grouped_rows + m), 0, row_bytes);
    });
  }

  /// The scheduler's tiles lie within the first `rows` rows.
  void for_each_task(const TileScheduler auto& scheduler, int64_t rows, const CpuProductPlan& plan,
                     Write write) const {
    const WidenedRows shared = widened_in(product_.prepared_a.row<uint32_t>(0), with_padding(rows));
    if (plan.widener != Widener::kEachThread) {
      const int64_t count = with_padding(rows);
      parallel_for(
          count, plan.widener == Widener::kTeam ? 1 : count,
          [&](int64_t begin, int64_t end) { widen_rows(shared.from(begin, 0), begin, end, rows); });
    }
    const TileGrid<int64_t> grid{ceil_div(m_, plan.task_rows), ceil_div(n_, plan.task_columns), 1};
    const int64_t tasks = scheduler.count(grid);
    parallel_for(tasks, plan.threaded ? 1 : tasks, [&](int64_t begin, int64_t end) {
      alignas(kCacheLineBytes) uint32_t sums[CpuProductPlan::kThreadWords];
      int64_t first_own_row = -1;
      for (int64_t index = begin; index < end; ++index) {
        const TilePlace<int64_t> place = scheduler.place(grid, index);
        Task task = task_at(plan, place, scheduler.rows(place.group, m_));
        if (plan.widener == Widener::kEachThread) {
          const int64_t count = task.streams ? task.rows : round_up(task.rows, Kernel::kRows);
          task.a = widened_in(sums + plan.task_rows * kTaskColumns, count);
          if (std::exchange(first_own_row, task.row) != task.row) {
            widen_rows(task.a, task.row, task.row + count, task.row + task.rows);
          }
        } else {
          task.a = shared.from(task.row, 0);
        }
        if constexpr (Tile::kCanStream) {
          if (task.streams) stream(task, sums);
        }
        if (!task.streams) multiply(task, sums);
        write(task, sums);
      }
    });
  }

  static bool streams(int64_t group_rows) {
    return Tile::kCanStream && group_rows <= kStreamedRows;
  }

  /// A micro-kernel takes kRows rows at once, from wherever a group starts.
  static int64_t with_padding(int64_t rows) {
    return streams(rows) ? rows : rows + Kernel::kRows - 1;
  }

  /// Room for an odd number of rows keeps the lines of one row from sharing cache sets.
  static WidenedRows widened_in(uint32_t* memory, int64_t rows) {
    return {memory, (rows | 1) * kCacheLineWords};
  }

  [[nodiscard]] Task task_at(const CpuProductPlan& plan, TilePlace<int64_t> place,
                             GroupRows group) const {
    const int64_t row = group.first + place.down * plan.task_rows;
    const int64_t column = place.across * plan.task_columns;
    return {.row = row,
            .column = column,
            .rows = static_cast<int>(smaller(group.end - row, plan.task_rows)),
            .columns = static_cast<int>(smaller(n_ - column, plan.task_columns)),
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

  /// What a biased micro-kernel adds to a row's sums. It lies in the line after the row's last.
  [[nodiscard]] uint32_t& bias_of(const WidenedRows& a, int64_t row) const {
    return *a.at(row, round_up(words_, kCacheLineWords));
  }

  /// Widens rows `begin` to `end` of a. Those from `padding` on are zeros.
  void widen_rows(const WidenedRows to, int64_t begin, int64_t end, int64_t padding) const {
    const Words zeros{};
    [[maybe_unused]] const Words raised = Kernel::widen_b(reinterpret_cast<const char*>(&zeros));
    for (int64_t m = begin; m < smaller(end, padding); ++m) {
      const char* row = product_.a.row(m);
      Words bias{};
      for (int64_t word = 0; word < words_; word += kWordLanes) {
        const Words words = widen<Kernel::widen_a>(row, word);
        store(to.at(m - begin, word), words);
        if constexpr (Kernel::kBiased) bias = Kernel::step(bias, words, raised);
      }
      if constexpr (Kernel::kBiased) bias_of(to, m - begin) = sum_lanes(bias);
    }
    for (int64_t m = larger(begin, padding); m < end; ++m) {
      for (int64_t word = 0; word < words_; word += kWordLanes)
        store(to.at(m - begin, word), zeros);
    }
  }

  /// Columns past the end repeat the last one; their sums are never written.
  [[nodiscard]] const char* b_row(const Task& task, int c) const {
    return product_.b.row(task.first_of_b + task.column + smaller(c, task.columns - 1));
  }

  /// Rows that are taken together share the reading and widening of b.
  void stream(const Task& task, uint32_t* sums) const {
    constexpr int kColumns = 4;
    constexpr int kMostRows = kVectorRegisters == 32 ? 4 : 2;
    for (int c = 0; c < task.columns; c += kColumns) {
      for (int r = 0; r < task.rows; r += kMostRows) {
        if (task.rows - r == 1) {
          stream_tile<1, kColumns>(task, r, c, sums);
        } else {
          stream_tile<kMostRows, kColumns>(task, r, c, sums);
        }
      }
    }
  }

  /// Rows past the task's end repeat its last one.
  template <int kRows, int kColumns>
  void stream_tile(const Task& task, int row, int column, uint32_t* sums) const {
    constexpr int64_t kMostLines = int64_t{Kernel::kMaxSteps} * kWordLanes / kCacheLineWords;
    constexpr int64_t kSpan = HasBlockTerms<Hook> ? kBlockWords : kMostLines * kCacheLineWords;
    const int64_t whole_lines = k_bytes_ / Kernel::kBytesPerWord / kCacheLineWords;
    const uint32_t* a[kRows];
    const char* b[kColumns];
    for (int r = 0; r < kRows; ++r) a[r] = task.a.at(smaller(row + r, task.rows - 1), 0);
    for (int c = 0; c < kColumns; ++c) b[c] = b_row(task, column + c);
    Words totals[kRows * kColumns] = {};
    for (int64_t first = 0; first < words_; first += kSpan) {
      Words running[kRows * kColumns] = {};
      const auto step = [&](int64_t a_offset, const auto& widen_b) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          const Words b_words = widen_b(b[c]);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) {
            Words& sum = running[r * kColumns + c];
            sum = Kernel::step(sum, load<Words>(a[r] + a_offset), b_words);
          }
        }
      };
      // Only a row's last line may need padding, whose call would push the sums out of registers.
      const int64_t last = smaller(first + kSpan, words_);
      const int64_t end_line = smaller(last / kCacheLineWords, whole_lines);
      for (int64_t line = first / kCacheLineWords; line < end_line; ++line) {
#pragma GCC unroll 2
        for (int word = 0; word < kCacheLineWords; word += kWordLanes) {
          const int64_t byte = (line * kCacheLineWords + word) * Kernel::kBytesPerWord;
          step(line * task.a.line_pitch + word,
               [&](const char* from) { return Kernel::widen_b(from + byte); });
        }
      }
      for (int64_t word = end_line * kCacheLineWords; word < last; word += kWordLanes) {
        step(task.a.at(0, word) - task.a.first,
             [&](const char* from) { return widen<Kernel::widen_b>(from, word); });
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kColumns; ++i) {
        const Words sum = Kernel::finish(running[i]);
        if constexpr (HasBlockTerms<Hook>) {
          totals[i] = add_block<Hook>(totals[i], sum, row_term(task, row + i / kColumns, first),
                                      column_term(task, first));
        } else {
          totals[i] = add_sums<Kernel>(totals[i], sum);
        }
      }
    }
    for (int i = 0; i < kRows * kColumns; ++i) {
      const auto total = sum_lanes(bit_cast<Vec<typename Kernel::Sum>>(totals[i]));
      sums[(row + i / kColumns) * kTaskColumns + column + i % kColumns] = bit_cast<uint32_t>(total);
    }
  }

  /// panel[word][vector] holds that word of the rows of b that the vector's lanes stand for.
  void fill_panel(Words* panel, const Task& task, int column, int64_t first_word, int words,
                  Prefetcher& next_b) const {
    for (int v = 0; v < Kernel::kVectors; ++v, column += kWordLanes) {
      for (int word = 0; word < words; word += kWordLanes) {
        next_b.next();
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

  /// For the part of b that comes after the panels at word `first`: further along K, or else the
  /// start of the next columns, which this thread is likely to take.
  [[nodiscard]] Prefetcher prefetcher_after(const Task& task, int64_t first, int calls) const {
    constexpr int64_t kPanelBytes = kPanelWords * Kernel::kBytesPerWord;
    const int64_t pitch = product_.b.pitch_bytes;
    const int64_t next_byte = first * Kernel::kBytesPerWord + kPanelBytes;
    const bool ends = next_byte >= k_bytes_;
    const auto bytes = static_cast<int>(smaller(k_bytes_ - (ends ? 0 : next_byte), kPanelBytes));
    return {b_row(task, 0), ends ? task.columns * pitch : next_byte, pitch, task.columns, bytes,
            calls};
  }

  void multiply(const Task& task, uint32_t* sums) const {
    const Tile tile;
    Words panels[kTaskColumns / kPanelColumns][kPanelWords * Kernel::kVectors];
    const int panel_count = static_cast<int>(ceil_div(task.columns, kPanelColumns));
    const int tiles_down = static_cast<int>(ceil_div(task.rows, Kernel::kRows));
    std::memset(sums, 0, round_up(task.rows, Kernel::kRows) * kTaskColumns * sizeof(uint32_t));
    for (int64_t first = 0; first < words_; first += kPanelWords) {
      const int words = static_cast<int>(smaller(words_ - first, kPanelWords));
      const int squares = Kernel::kVectors * words / kWordLanes;
      const int lines = tiles_down * static_cast<int>(ceil_div(words, kCacheLineWords));
      Prefetcher next_b = prefetcher_after(task, first, panel_count * (squares + lines));
      for (int p = 0; p < panel_count; ++p) {
        fill_panel(panels[p], task, p * kPanelColumns, first, words, next_b);
      }
      for (int i = 0; i < tiles_down * panel_count; ++i) {
        const int r = (Tile::kPanelStays ? i % tiles_down : i / panel_count) * Kernel::kRows;
        const int p = Tile::kPanelStays ? i / tiles_down : i % panel_count;
        const TileOperands operands{task.a.from(r, first), panels[p], words};
        uint32_t* tile_sums = sums + r * kTaskColumns + p * kPanelColumns;
        if constexpr (HasBlockTerms<Hook>) {
          add_blocks(task, r, first, operands, tile_sums, next_b);
        } else {
          tile.add(operands, tile_sums, kTaskColumns, next_b);
        }
      }
    }
  }

  /// Tile::add for the task's rows from `r` on, with the hook called for each block of the panel.
  void add_blocks(const Task& task, int r, int64_t first, const TileOperands& in, uint32_t* sums,
                  Prefetcher& next_b) const {
    for (int word = 0; word < in.words; word += kBlockWords) {
      float rows[Kernel::kRows];
      for (int i = 0; i < Kernel::kRows; ++i) rows[i] = row_term(task, r + i, first + word);
      const float column = column_term(task, first + word);
      const TileOperands block{in.a.from(0, word), in.panel + word * Kernel::kVectors,
                               smaller(in.words - word, kBlockWords)};
      Tile::add(block, sums, kTaskColumns, next_b, [&](Words totals, Words sum, int i) {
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
        const uint32_t bias = Kernel::kBiased ? bias_of(task.a, r) : 0;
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
};

}  // namespace rabbet::detail::RABBET_TARGET
