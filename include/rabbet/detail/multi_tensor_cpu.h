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
      [&]<size_t... kList>(std::index_sequence<kList...>) {
        visit_chunk(mine, entry.first_position, first, count, Cursor<Lists>{entry.data[kList]}...);
      }(std::index_sequence_for<Lists...>());
    });
  }

  template <class... Lists, class Functor, class Sum>
  static void reduce(const Functor& functor, Batch batch, Sum* partials, Sum* results,
                     void* /*stream*/) {
    for_each_chunk(batch, [&](const Entry& entry, int64_t first, int64_t count, int64_t chunk) {
      with_pointers<Lists...>(entry, first, [&](typename Lists::Stored*... data) {
        Functor local = functor;
        begin_tensor(local, entry.index, NoExtra::Nothing{});
        // Separate sums vectorise without the compiler having to reorder any of them.
        constexpr int kSums = 32;
        Accumulator<Functor> sums[kSums];
        for (int64_t base = 0, end = count; base < end; base += kSums) {
          const int64_t width = smaller(end - base, kSums);
          RABBET_INDEPENDENT_ITERATIONS
          for (int64_t i = 0; i < width; ++i) {
            Elements<Lists...>::visit(local, sums[i], {}, data[base + i]...);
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
  static constexpr int kLineBytes = 64;
  static constexpr int kPrefetchBytes = 2048;

  /// Walks through one list's tensor. For an absent tensor, it gives one small buffer each time.
  template <class L>
  struct Cursor {
    using T = typename L::Stored;
    void* data;
    T stand_in[L::kOptional ? kRunElements : 1] = {};

    RABBET_ALWAYS_INLINE T* run_at(int64_t element) {
      if (L::kOptional && data == nullptr) return stand_in;
      T* run = static_cast<T*>(data) + element;
      // Intel's hardware prefetcher stops at the end of each page, so ask for what lies ahead.
      // These hints bring it into L2.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(run) + kPrefetchBytes;
      for (size_t byte = 0; byte < sizeof(T) * kRunElements; byte += kLineBytes) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), 0, 2);
      }
      return run;
    }
  };

  /// The functor is a copy whose address never escapes, so its fields stay in registers.
  template <class Functor, class... Lists>
  static void visit_chunk(const Functor& given, uint32_t first_position, int64_t first,
                          int64_t count, Cursor<Lists>&&... cursors) {
    Functor functor = given;
    Accumulator<Functor> accumulator;
    for (int64_t base = first; base < first + count; base += kRunElements) {
      const auto width = static_cast<int>(smaller(first + count - base, kRunElements));
      visit_run<Lists...>(functor, accumulator, first_position + static_cast<uint32_t>(base), width,
                          cursors.run_at(base)...);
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

  template <class... Lists, class Function>
  static void with_pointers(const Entry& entry, int64_t first, const Function& function) {
    [&]<size_t... kList>(std::index_sequence<kList...>) {
      function(static_cast<typename Lists::Stored*>(entry.data[kList]) + first...);
    }(std::index_sequence_for<Lists...>());
  }
};

}  // namespace rabbet::detail
