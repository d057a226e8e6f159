// The multi-tensor engine on the CPU: threads take chunks, and the compiler vectorises the functor
// for whatever instruction set the calling file is built for.
#pragma once

#include <utility>

#include "rabbet/detail/multi_tensor.h"

// Two lists' tensors are either the very same memory or do not overlap, so one iteration never
// depends on another.
#ifdef __clang__
#define RABBET_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define RABBET_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace rabbet::detail {

/// Calls body(entry, first element, count, chunk) in parallel; chunks are numbered in batch order.
void for_each_chunk(Batch batch, FunctionRef<void(const Entry&, int64_t, int64_t, int64_t)> body);

struct CpuRunner {
  /// Adds one to each entry's counter, unless the gate skips.
  template <class Extra, class Gate>
  static void advance(const Extra& extra, const Gate& gate, Batch batch, void* /*stream*/) {
    if (gate.skips()) return;
    for (const Entry& entry : batch) {
      if (float* counter = record_of(extra, entry).value) *counter += 1;
    }
  }

  template <class... Lists, class Functor, class Extra>
  static void apply(const Functor& functor, const Extra& extra, Batch batch, void* stream) {
    if constexpr (std::is_same_v<Extra, Steps>) advance(extra, OpenGate{}, batch, stream);
    for_each_chunk(batch, [&](const Entry& entry, int64_t first, int64_t count, int64_t) {
      Functor mine = functor;
      if (!begin_tensor(mine, entry.index, record_of(extra, entry))) return;
      with_cursors<Lists...>(entry, [&](Cursor<Lists>&&... cursors) {
        visit_chunk(mine, entry, first, count, cursors...);
      });
    });
  }

  template <class... Lists, class Functor, class Sum>
  static void reduce(const Functor& functor, Batch batch, Sum* partials, Sum* results,
                     void* /*stream*/) {
    for_each_chunk(batch, [&](const Entry& entry, int64_t first, int64_t count, int64_t chunk) {
      with_cursors<Lists...>(entry, [&](Cursor<Lists>&&... cursors) {
        Functor local = functor;
        begin_tensor(local, entry.index, NoExtra::Nothing{});
        // Separate sums vectorise without the compiler having to reorder any of them.
        constexpr int kSums = 32;
        Accumulator<Functor> sums[kSums];
        for (RowPart part(entry, first, count); part.next();) {
          for (int64_t base = part.begin, width = 0; base < part.end; base += width) {
            width = smaller(part.end - base, kSums - (base & (kSums - 1)));
            add_run<Lists...>(local, sums + (base & (kSums - 1)), width,
                              cursors.at(part.row, base)...);
          }
        }
        Sum total = Functor::identity();
        for (const auto& part : sums) total = Functor::combine(total, part.sum);
        partials[chunk] = total;
      });
    });
    for (const Entry& entry : batch) {
      Sum total = Functor::identity();
      for (int64_t done = 0; done < entry.numel; done += kChunkElements) {
        total = Functor::combine(total, *partials++);
      }
      results[entry.index] = total;
    }
  }

 private:
  static constexpr int kRunElements = 64;
  static constexpr int kLongRunElements = 256;  ///< For a functor that TakesRuns.
  static constexpr int kLineBytes = 64;
  static constexpr int kPrefetchBytes = 2048;

  /// Steps through the parts of a chunk that have no gap in them.
  struct RowPart {
    int64_t begin;
    int64_t end;
    int64_t chunk_end;
    int64_t row_length;
    int64_t row;

    RABBET_ALWAYS_INLINE RowPart(const Entry& entry, int64_t first, int64_t count)
        : begin(first),
          end(first),
          chunk_end(first + count),
          row_length(entry.gaps == nullptr ? entry.numel : entry.gaps->row_length),
          row(entry.gaps == nullptr ? -1 : first / row_length - 1) {}

    /// Moves on to the next part, or at first to the first. Returns false at the end of the chunk.
    RABBET_ALWAYS_INLINE bool next() {
      begin = end;
      end = smaller((++row + 1) * row_length, chunk_end);
      return begin < chunk_end;
    }
  };

  /// Walks through one list's tensor. For an absent tensor, it gives one small buffer each time.
  template <class L>
  struct Cursor {
    using T = typename L::Stored;
    char* data;
    int64_t gap_bytes = 0;
    int64_t ahead_bytes = kPrefetchBytes;
    T stand_in[L::kOptional ? kRunElements : 1] = {};

    RABBET_ALWAYS_INLINE Cursor(const Entry& entry, size_t list)
        : data(static_cast<char*>(entry.data[list])) {
      if (entry.gaps == nullptr) return;
      gap_bytes = entry.gaps->bytes[list];
      // A prefetch must not land in a gap, so it looks at the same column of a later row.
      const int64_t row_bytes = entry.gaps->row_length * int64_t{sizeof(T)};
      if (gap_bytes != 0 && row_bytes < 16 * kPrefetchBytes) {
        ahead_bytes = ceil_div(kPrefetchBytes, row_bytes) * (row_bytes + gap_bytes);
      }
    }

    [[nodiscard]] RABBET_ALWAYS_INLINE T* at(int64_t row, int64_t element) const {
      return reinterpret_cast<T*>(data + row * gap_bytes) + element;
    }

    RABBET_ALWAYS_INLINE T* prefetching_at(int64_t row, int64_t element, int width) {
      if (L::kOptional && data == nullptr) return stand_in;
      T* run = at(row, element);
      // Intel's hardware prefetcher stops at the end of each page, so ask for what lies ahead.
      // These hints bring it into L2.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(run) + ahead_bytes;
      for (size_t byte = 0; byte < sizeof(T) * width; byte += kLineBytes) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), 0, 2);
      }
      return run;
    }
  };

  /// A run as a functor that TakesRuns gets it. Only 16-bit floats need a copy.
  template <class L>
  struct WideRun {
    using T = typename L::Stored;
    static constexpr bool kIsCopy = !std::is_same_v<T, Compute<T>>;
    T* data;
    int width;
    Compute<T> copy[kIsCopy ? kLongRunElements : 1];

    RABBET_ALWAYS_INLINE WideRun(T* run, int count) : data(run), width(count) {
      for (int i = 0; kIsCopy && i < width; ++i) copy[i] = widen_element<L>(data[i]);
    }

    RABBET_ALWAYS_INLINE ~WideRun() {
      for (int i = 0; kIsCopy && i < width; ++i) narrow_element<L>(data[i], copy[i]);
    }

    RABBET_ALWAYS_INLINE Compute<T>* values() {
      if constexpr (kIsCopy) {
        return copy;
      } else {
        return data;
      }
    }
  };

  /// The functor is a copy whose address never escapes, so its fields stay in registers.
  template <class Functor, class... Lists>
  static void visit_chunk(const Functor& given, const Entry& entry, int64_t first, int64_t count,
                          Cursor<Lists>&... cursors) {
    Functor functor = given;
    Accumulator<Functor> accumulator;
    const uint32_t first_position = entry.first_position;
    constexpr int kMost = TakesRuns<Functor> ? kLongRunElements : kRunElements;
    for (RowPart part(entry, first, count); part.next();) {
      for (int64_t base = part.begin; base < part.end; base += kMost) {
        const auto width = static_cast<int>(smaller(part.end - base, kMost));
        if constexpr (TakesRuns<Functor>) {
          static_assert((!Lists::kOptional && ...));
          functor(width,
                  WideRun<Lists>(cursors.prefetching_at(part.row, base, width), width).values()...);
        } else {
          visit_run<Lists...>(functor, accumulator, first_position + static_cast<uint32_t>(base),
                              width, cursors.prefetching_at(part.row, base, width)...);
        }
      }
    }
  }

  template <class... Lists, class Functor>
  RABBET_ALWAYS_INLINE static void visit_run(Functor& functor, Accumulator<Functor>& accumulator,
                                             uint32_t position, int width,
                                             typename Lists::Stored*... data) {
    RABBET_INDEPENDENT_ITERATIONS
    for (int i = 0; i < width; ++i) {
      Elements<Lists...>::visit(functor, accumulator, {position + i}, data[i]...);
    }
  }

  /// Each element goes into a sum of its own.
  template <class... Lists, class Functor>
  RABBET_ALWAYS_INLINE static void add_run(Functor& functor, Accumulator<Functor>* sums,
                                           int64_t width, typename Lists::Stored*... data) {
    RABBET_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) Elements<Lists...>::visit(functor, sums[i], {}, data[i]...);
  }

  template <class... Lists, class Function>
  static void with_cursors(const Entry& entry, const Function& function) {
    [&]<size_t... kList>(std::index_sequence<kList...>) {
      function(Cursor<Lists>(entry, kList)...);
    }(std::index_sequence_for<Lists...>());
  }
};

}  // namespace rabbet::detail
