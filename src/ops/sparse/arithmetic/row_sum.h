// On the CPU, a row of a product of matrices is a sum of multiples of the right one's rows.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "core/interrupt.h"
#include "ops/sparse/for_each.h"

namespace rabbet::detail::host {

/// Calls body(begin, end, stops) on ranges of rows, where stops(row) says whether to give up. The
/// body may run out of memory.
template <class Body>
void for_rows(const Bsr& a, const Body& body) {
  constexpr int64_t kGrainBlocks = 2048;
  constexpr int64_t kRowsToAsk = 64;
  Interruption interruption;
  std::atomic<bool> out_of_memory = false;
  const auto stops = [&](int64_t row) { return row % kRowsToAsk == 0 && interruption.requested(); };
  const int64_t blocks = a.offsets[a.grid_rows] * a.block_rows;
  parallel_for(a.grid_rows, kGrainBlocks * a.grid_rows / (blocks + 1) + 1,
               [&](int64_t begin, int64_t end) {
                 try {
                   body(begin, end, stops);
                 } catch (const std::bad_alloc&) {
                   out_of_memory = true;
                 }
               });
  interruption.throw_if_requested();
  if (out_of_memory) throw std::bad_alloc();
}

template <class T>
using Zeroed = std::unique_ptr<T[], decltype(&std::free)>;

/// With calloc, only the pages that are used take any memory or time.
template <class T>
Zeroed<T> zeroed(int64_t count) {
  Zeroed<T> array(static_cast<T*>(std::calloc(count + 1, sizeof(T))), &std::free);
  if (!array) throw std::bad_alloc();
  return array;
}

/// Sorts columns that all differ.
void sort_columns(std::span<int32_t> columns);

/// These stand for the type of the values where only the columns are wanted, or only their number.
struct OnlyColumns {};
struct OnlyCount {};

/// Adds up rows of a matrix b, for one row of a result after another. Values must be scalars.
///
/// A processor may hold back every load until it knows where the earlier stores go. So the loops
/// here load the indices of a group of stores before they make the first of them.
template <class T>
class RowSum {
 public:
  static constexpr bool kSums = std::is_arithmetic_v<T>;

  explicit RowSum(const Bsr& b) : b_(b), slots_(zeroed<Slot>(b.grid_cols)) {}

  /// Sums factors[i] times row rows[i], in that order, and returns how many columns occur. Unless
  /// they are only counted, they are written to `list` in no order, as far as it has room.
  int64_t add(std::span<const int32_t> rows, const T* factors, std::span<int32_t> list) {
    ++mark_;
    found_ = 0;
    list_ = list;
    add_in_batches(rows, factors);
    return found_;
  }

  /// The sum in a column. Every column's must be taken before the next add().
  T take(int32_t column) { return std::exchange(slots_[column].sum, T{}); }

 private:
  static constexpr int64_t kGroup = 4;

  struct Slot {
    int32_t mark;  ///< That of the last sum which had this column.
    [[no_unique_address]] T sum;
  };

  /// A loop over each short row would be mispredicted at almost every end. So such rows are laid
  /// end to end first. Each is copied at one length, and the next overwrites the excess.
  void add_in_batches(std::span<const int32_t> rows, const T* factors) {
    constexpr int64_t kShort = 8;
    constexpr int64_t kBatch = 512;
    const Bsr b = b_;
    const int64_t size = std::ssize(rows);
    const int64_t last_start = b.offsets[b.grid_rows] - kShort;
    int32_t columns[kBatch + kGroup * kShort];
    T products[kBatch + kGroup * kShort];
    int64_t count = 0;
    T one{};
    if constexpr (kSums) one = 1;
    for (int64_t first = 0; first < size; first += kGroup) {
      int64_t starts[kGroup];
      int64_t lengths[kGroup];
      for (int64_t i = 0; i < kGroup; ++i) {
        const int64_t row = rows[smaller(first + i, size - 1)];
        starts[i] = b.offsets[row];
        lengths[i] = b.offsets[row + 1] - starts[i];
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < kGroup; ++i) {
        if (first + i == size) break;
        const T* __restrict values = kSums ? static_cast<const T*>(b.values) + starts[i] : nullptr;
        const T factor = kSums ? factors[first + i] : one;
        if (lengths[i] > kShort || starts[i] > last_start) {
          if (count > 0) add_terms(columns, products, one, std::exchange(count, 0));
          add_terms(b.columns + starts[i], values, factor, lengths[i]);
          continue;
        }
        std::memcpy(columns + count, b.columns + starts[i], kShort * sizeof(int32_t));
        if constexpr (kSums) {
          for (int64_t k = 0; k < kShort; ++k) products[count + k] = factor * values[k];
        }
        count += lengths[i];
      }
      if (count > kBatch) add_terms(columns, products, one, std::exchange(count, 0));
    }
    if (count > 0) add_terms(columns, products, one, count);
  }

  /// Adds factor * values[i] to the sum of columns[i], and notes the columns that are new.
  [[gnu::noinline]] void add_terms(const int32_t* columns, const T* values, T factor,
                                   int64_t count) {
    constexpr bool kLists = !std::is_same_v<T, OnlyCount>;
    Slot* const slots = slots_.get();
    const int32_t mark = mark_;
    int64_t found = found_;
    for (int64_t first = 0; first < count; first += 64) {
      // Whether a column is new cannot be predicted, so that goes into a bit, with no branch. The
      // last term has the lowest bit.
      uint64_t news = 0;
      const auto add_term = [&](Slot& slot, int64_t i) {
        news = (kLists ? 2 * news : news) + (std::exchange(slot.mark, mark) != mark ? 1 : 0);
        if constexpr (kSums) slot.sum += factor * values[i];
      };
      const int64_t end = smaller(first + 64, count);
      int64_t i = first;
      for (; i + kGroup <= end; i += kGroup) {
        int64_t group[kGroup];
        for (int64_t k = 0; k < kGroup; ++k) group[k] = columns[i + k];
        for (int64_t k = 0; k < kGroup; ++k) add_term(slots[group[k]], i + k);
      }
      for (; i < end; ++i) add_term(slots[columns[i]], i);
      if constexpr (kLists) {
        for (; news != 0 && found < std::ssize(list_); news &= news - 1) {
          list_[found++] = columns[end - 1 - std::countr_zero(news)];
        }
      } else {
        found += static_cast<int64_t>(news);
      }
    }
    found_ = found;
  }

  Bsr b_;
  Zeroed<Slot> slots_;

  // The present sum.
  int32_t mark_ = 0;
  int64_t found_ = 0;
  std::span<int32_t> list_;
};

/// The columns of a row of `matrix`.
inline std::span<const int32_t> columns_of(const Bsr& matrix, int64_t row) {
  return {matrix.columns + matrix.offsets[row], matrix.columns + matrix.offsets[row + 1]};
}

}  // namespace rabbet::detail::host
