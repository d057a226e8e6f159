// The multi-tensor engine on the GPU. A table with one record for each tensor travels as the
// kernel's argument, so nothing is copied to the device and a graph captures it whole. A block
// finds its tensor by searching the running totals of chunks.
#pragma once

#include <utility>

#include "rabbet/detail/launch.cuh"
#include "rabbet/detail/multi_tensor.h"
#include "rabbet/detail/multi_tensor_gaps.cuh"

namespace rabbet::detail {

inline constexpr int kChunkThreads = 256;

// A kernel's arguments may fill 32,764 bytes, of which the functor needs some. Launching with that
// much takes the host about twice as long, so short lists get a table of their own.
inline constexpr int kLongTableBytes = 30000;
inline constexpr int kShortTableBytes = 1536;
// Tensors with gaps are rarer, and share one size.
inline constexpr int kGappedTableBytes = 4096;

template <int kLists, class Extra, int kBytes, class GapsOfRecord = NoGaps>
struct Table {
  using Gaps = GapsOfRecord;
  struct Record : Gaps {
    void* data[kLists];
    int64_t numel;
    int32_t index;
    uint32_t first_position;
    Extra extra;
  };
  static constexpr int kCapacity = larger<int>(kBytes / (sizeof(Record) + sizeof(int32_t)), 1);

  int32_t size;
  int32_t chunk_elements;
  /// Every tensor is one chunk, so a reduction's partial sums are its results, and go there.
  bool has_single_chunks;
  int32_t chunk_ends[kCapacity];
  Record records[kCapacity];

  __host__ __device__ int32_t first_chunk(int slot) const {
    return slot == 0 ? 0 : chunk_ends[slot - 1];
  }

  __device__ int slot_of(int32_t chunk) const {
    int low = 0;
    for (int high = size - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (chunk_ends[middle] <= chunk) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

/// One thread's share of one list: kUnroll packs, all loaded before any is stored.
template <class L, int kWidth, int kUnroll>
struct Share {
  /// One element. Pack<T, 1> would assume more alignment than a complex number need have.
  struct Single {
    typename L::Stored values[1];
  };
  using Packed = std::conditional_t<kWidth == 1, Single, Pack<typename L::Stored, kWidth>>;
  typename L::Stored* data;
  int32_t gap;
  bool present;
  bool aligned;  ///< In every row, to 16 bytes. A written list goes in packs only when it is.
  Packed packs[kUnroll];

  /// `data`, moved past the gaps that lie before the element.
  template <class Item, class Counter>
  __device__ __forceinline__ Item* base_for(int element, Counter gaps) const {
    return reinterpret_cast<Item*>(reinterpret_cast<char*>(data) + gaps.bytes_before(element, gap));
  }

  /// With kMayStraddle, a pack that is not aligned may have a gap inside it.
  template <bool kMayStraddle, class Counter>
  __device__ __forceinline__ void load(int u, int pack, Counter gaps) {
    const int first = pack * kWidth;
    if constexpr (!L::kWrites && kWidth > 1) {
      if (!aligned) {
        // The warp's loads fall in the same few lines, so L1 serves all but the first.
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          packs[u].values[i] =
              base_for<typename L::Stored>(first + kMayStraddle * i, gaps)[first + i];
        }
        return;
      }
    }
    if constexpr (L::kReads) packs[u] = present ? base_for<Packed>(first, gaps)[pack] : Packed{};
  }

  template <class Counter>
  __device__ __forceinline__ void store(int u, int pack, Counter gaps) {
    if constexpr (L::kWrites) {
      if (present) base_for<Packed>(pack * kWidth, gaps)[pack] = packs[u];
    }
  }
};

/// Lists that are only read go in packs whatever their rows, which keeps the order of a sum.
template <class... Lists>
inline constexpr bool kOnlyReads = (!Lists::kWrites && ...);

/// kPacks of a share's packs, from the one at `first`, as a functor that TakesRuns gets them.
template <class L, int kWidth, int kUnroll, int kPacks>
struct WideRun {
  Share<L, kWidth, kUnroll>& share;
  int first;
  Compute<typename L::Stored> values[kPacks * kWidth];

  __device__ __forceinline__ WideRun(Share<L, kWidth, kUnroll>& from, int u)
      : share(from), first(u) {
#pragma unroll
    for (int i = 0; i < kPacks * kWidth; ++i) values[i] = widen_element<L>(element(i));
  }
  __device__ __forceinline__ ~WideRun() {
#pragma unroll
    for (int i = 0; i < kPacks * kWidth; ++i) narrow_element<L>(element(i), values[i]);
  }
  __device__ __forceinline__ typename L::Stored& element(int i) {
    return share.packs[first + i / kWidth].values[i % kWidth];
  }
};

/// The block visits packs 0 to `end` of the shares, whose first element is at `position`.
template <int kWidth, int kUnroll, class Functor, class Counter, class... Lists>
__device__ __forceinline__ void visit_packs(Functor& functor, Accumulator<Functor>& accumulator,
                                            uint32_t position, int end, Counter gaps,
                                            Share<Lists, kWidth, kUnroll>... shares) {
#pragma unroll 1
  for (int base = threadIdx.x; base < end; base += kUnroll * kChunkThreads) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int pack = base + u * kChunkThreads;
      if (pack < end) (shares.template load<kOnlyReads<Lists...>>(u, pack, gaps), ...);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int pack = base + u * kChunkThreads;
      if (pack >= end) break;
      if constexpr (TakesRuns<Functor>) {
        // A pack is a run, and so are all of a thread's single elements together.
        constexpr int kPacks = kWidth == 1 ? kUnroll : 1;
        if (u % kPacks == 0) {
          functor(std::integral_constant<int, kPacks * kWidth>(),
                  &WideRun<Lists, kWidth, kUnroll, kPacks>(shares, u).values[0]...);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          Elements<Lists...>::visit(functor, accumulator, {position + pack * kWidth + i},
                                    shares.packs[u].values[i]...);
        }
      }
      (shares.store(u, pack, gaps), ...);
    }
  }
}

template <class... Lists>
struct ChunkVisitor {
  /// The elements in a pack: as many as fill 16 bytes of the narrowest list.
  static constexpr int kWidth = [] {
    size_t narrowest = 16;
    ((narrowest = smaller(narrowest, sizeof(typename Lists::Stored))), ...);
    return static_cast<int>(16 / narrowest);
  }();
  /// The packs that a thread loads at once, so that it has about 64 bytes in flight.
  static constexpr int kUnroll =
      larger<int>(1, 64 / (kWidth * (sizeof(typename Lists::Stored) + ...)));

  /// The same for single elements. If several written lists are aligned unlike each other, or their
  /// rows are not aligned, the whole tensor goes that way, so it pays to load several at once.
  template <class Functor, class Gaps>
  static constexpr int kSingleUnroll = (Lists::kWrites + ...) > 1 ? (kWidth >= 4 ? 4 : 1)
                                       : TakesRuns<Functor> ||
                                               (Gaps::kExist && !kOnlyReads<Lists...>)
                                           ? smaller(kWidth, 4)
                                           : 1;
  /// A chunk's elements, which are two rounds of loads for each thread. Longer chunks spread the
  /// running blocks over more memory, and shorter ones repeat begin() more often. Either costs a
  /// few percent.
  static constexpr int kElements = 2 * kChunkThreads * kWidth * kUnroll;
  static_assert(kElements <= RowGaps<1>::kLongestRow);

  /// Visits one chunk. Every chunk of a dense tensor is moved on by `head` elements, to where the
  /// written lists are aligned to 16 bytes, and the first chunk also takes the elements before
  /// that.
  template <class Functor, class Gaps, size_t... kList>
  __device__ __forceinline__ static void visit(Functor& functor, Accumulator<Functor>& accumulator,
                                               void* const* data, const Gaps& gaps, int64_t numel,
                                               uint32_t first_position, int64_t first,
                                               int chunk_elements, std::index_sequence<kList...>) {
    int head = Gaps::kExist ? 0 : -1;
    ((head = head < 0 && Lists::kWrites ? before_alignment<Lists>(data[kList]) : head), ...);
    head = larger(head, 0);
    const bool in_packs = ((!Lists::kWrites || (Lists::kOptional && data[kList] == nullptr) ||
                            packs_aligned<Lists>(data[kList], head, gaps, kList)) &&
                           ...);
    if (!in_packs) head = 0;
    const int64_t start = first + head;
    const int count = larger<int64_t>(smaller<int64_t>(numel - start, chunk_elements), 0);
    const int packs = in_packs ? count / kWidth : 0;
    const auto counter = gaps.counter_from(first);
    visit_packs(functor, accumulator, first_position + start, packs, counter,
                share<Lists, kWidth, kUnroll>(data[kList], start, gaps, kList)...);
#pragma unroll 1
    for (int is_head = 0; is_head <= (first == 0 && head > 0); ++is_head) {
      const int64_t from = is_head ? 0 : start + packs * kWidth;
      const int singles = is_head ? smaller<int64_t>(numel, head) : count - packs * kWidth;
      visit_packs(functor, accumulator, first_position + from, singles,
                  counter.moved_on(packs * kWidth),
                  share<Lists, 1, kSingleUnroll<Functor, Gaps>>(data[kList], from, gaps, kList)...);
    }
  }

 private:
  template <class L>
  __device__ __forceinline__ static typename L::Stored* element(void* data, int64_t index) {
    return static_cast<typename L::Stored*>(data) + index;
  }

  template <class L>
  __device__ __forceinline__ static int before_alignment(void* data) {
    return -reinterpret_cast<uintptr_t>(data) % 16 / sizeof(typename L::Stored);
  }

  /// Whether every pack from element `first` on lies within a row, and is aligned to 16 bytes.
  template <class L, class Gaps>
  __device__ __forceinline__ static bool packs_aligned(void* data, int64_t first, const Gaps& gaps,
                                                       int list) {
    return is_aligned(element<L>(data, first), 16) && gaps.gap_of(list) % 16 == 0 &&
           gaps.rows_hold_packs_of(kWidth);
  }

  template <class L, int kPack, int kPacks, class Gaps>
  __device__ __forceinline__ static Share<L, kPack, kPacks> share(void* data, int64_t first,
                                                                  const Gaps& gaps, int list) {
    return {element<L>(data, first),
            gaps.gap_of(list),
            !L::kOptional || data != nullptr,
            packs_aligned<L>(data, first, gaps, list),
            {}};
  }
};

/// Combines every thread's sum; the result is valid in thread 0.
template <class Functor>
__device__ typename Functor::Sum combine_block(typename Functor::Sum sum) {
  using Sum = typename Functor::Sum;
  __shared__ Pack<char, sizeof(Sum) * kChunkThreads> storage;
  Sum* sums = reinterpret_cast<Sum*>(storage.values);
  for (int half = kChunkThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum = Functor::combine(sum, sums[threadIdx.x + half]);
  }
  return sum;
}

/// The number of blocks for each SM in the kernel's launch bounds. Without one, ptxas spills a few
/// registers to fit one more block. With one, it takes all the registers that the number allows,
/// so a functor that is known to need fewer gives a higher kBlocksPerSm.
template <class Functor>
inline constexpr int kBlocksPerSm = 2;
template <class Functor>
  requires requires { Functor::kBlocksPerSm; }
inline constexpr int kBlocksPerSm<Functor> = Functor::kBlocksPerSm;

template <class Functor, class Records, class... Lists>
__global__ void __launch_bounds__(kChunkThreads, Records::Gaps::kExist
                                                     ? 2
                                                     : gpu::blocks_per_sm(kBlocksPerSm<Functor>))
    multi_tensor_kernel(const __grid_constant__ Records table, Functor functor, void* partials) {
  const int slot = table.slot_of(blockIdx.x);
  const auto& record = table.records[slot];
  const int64_t first = (blockIdx.x - table.first_chunk(slot)) * int64_t{table.chunk_elements};
  if (!begin_tensor(functor, record.index, record.extra)) return;
  Accumulator<Functor> accumulator;
  ChunkVisitor<Lists...>::visit(functor, accumulator, record.data,
                                static_cast<const typename Records::Gaps&>(record), record.numel,
                                record.first_position, first, table.chunk_elements,
                                std::index_sequence_for<Lists...>());
  if constexpr (Reducing<Functor>) {
    const auto sum = combine_block<Functor>(accumulator.sum);
    const int place = table.has_single_chunks ? record.index : blockIdx.x;
    if (threadIdx.x == 0) static_cast<typename Functor::Sum*>(partials)[place] = sum;
  }
}

/// Each block combines the partial sums of one tensor.
template <class Functor, class Records>
__global__ void __launch_bounds__(kChunkThreads)
    combine_partials_kernel(const __grid_constant__ Records table,
                            const typename Functor::Sum* partials, typename Functor::Sum* results) {
  auto sum = Functor::identity();
  for (int64_t chunk = int64_t{table.first_chunk(blockIdx.x)} + threadIdx.x;
       chunk < table.chunk_ends[blockIdx.x]; chunk += kChunkThreads) {
    sum = Functor::combine(sum, partials[chunk]);
  }
  sum = combine_block<Functor>(sum);
  if (threadIdx.x == 0) results[table.records[blockIdx.x].index] = sum;
}

template <int kBytes>
struct CounterTable {
  static constexpr int kCapacity = kBytes / sizeof(float*);

  int32_t size;
  float* counters[kCapacity];
};

/// The counters advance in a launch of their own, since the blocks that read a counter cannot wait
/// for another block to write it.
template <class Counters, class Gate>
__global__ void __launch_bounds__(gpu::kWarpSize, 1)
    advance_steps_kernel(const __grid_constant__ Counters table, Gate gate) {
  const int64_t slot = gpu::global_thread();
  if (slot < table.size && !gate.skips()) atomicAdd(table.counters[slot], 1.0F);
}

struct GpuRunner {
  static void check_usable() {}

  /// Adds one to each entry's counter, unless the gate skips.
  template <class Extra, class Gate>
  static void advance(const Extra& extra, const Gate& gate, Batch batch, void* stream) {
    const auto send = [&]<class Counters>(std::type_identity<Counters>) {
      Counters table;
      for (table.size = 0; table.size < Counters::kCapacity && !batch.empty();
           batch = batch.subspan(1)) {
        if (float* counter = record_of(extra, batch[0]).value)
          table.counters[table.size++] = counter;
      }
      gpu::launch(advance_steps_kernel<Counters, Gate>,
                  {ceil_div(table.size, gpu::kWarpSize), gpu::kWarpSize}, stream, table, gate);
    };
    using Short = CounterTable<2 * kShortTableBytes + 768>;
    while (!batch.empty()) {
      batch.size() <= Short::kCapacity ? send(std::type_identity<Short>())
                                       : send(std::type_identity<CounterTable<kLongTableBytes>>());
    }
  }

  template <class... Lists, class Functor, class Extra>
  static void apply(const Functor& functor, const Extra& extra, Batch batch, void* stream) {
    static_assert(!Reducing<Functor>, "a functor with a Sum goes to multi_tensor_reduce");
    if constexpr (std::is_same_v<Extra, Steps>) advance(extra, OpenGate{}, batch, stream);
    for_each_table<sizeof...(Lists)>(
        extra, batch, ChunkVisitor<Lists...>::kElements,
        [&](const auto& table) { visit<Lists...>(functor, table, nullptr, stream); });
  }

  template <class... Lists, class Functor, class Sum>
  static void reduce(const Functor& functor, Batch batch, Sum* partials, Sum* results,
                     void* stream) {
    for_each_table<sizeof...(Lists)>(
        NoExtra{}, batch, kChunkElements, [&]<class Records>(const Records& table) {
          visit<Lists...>(functor, table, table.has_single_chunks ? results : partials, stream);
          if (table.has_single_chunks) return;
          gpu::launch(combine_partials_kernel<Functor, Records>, {table.size, kChunkThreads},
                      stream, table, partials, results);
        });
  }

 private:
  template <class... Lists, class Functor, class Records>
  static void visit(const Functor& functor, const Records& table, void* partials, void* stream) {
    static_assert(std::is_trivially_copyable_v<Functor> && sizeof(Functor) <= 2048);
    gpu::launch(multi_tensor_kernel<Functor, Records, Lists...>,
                {table.first_chunk(table.size), kChunkThreads}, stream, table, functor, partials);
  }

  template <int kLists, class Extra, class Function>
  static void for_each_table(const Extra& extra, Batch batch, int chunk_elements,
                             const Function& function) {
    using Record = decltype(record_of(extra, batch[0]));
    using Short = Table<kLists, Record, kShortTableBytes>;
    using Long = Table<kLists, Record, kLongTableBytes>;
    using Gapped = Table<kLists, Record, kGappedTableBytes, RowGaps<kLists>>;
    while (!batch.empty()) {
      if (batch[0].gaps != nullptr) {
        batch = send<Gapped>(extra, batch, chunk_elements, function);
      } else if (batch.size() <= Short::kCapacity) {
        batch = send<Short>(extra, batch, chunk_elements, function);
      } else {
        batch = send<Long>(extra, batch, chunk_elements, function);
      }
    }
  }

  /// Fills one table and calls `function` on it. Returns the entries that did not fit.
  template <class Records, class Extra, class Function>
  static Batch send(const Extra& extra, Batch batch, int chunk_elements, const Function& function) {
    Records table;
    table.chunk_elements = chunk_elements;
    table.has_single_chunks = true;
    table.size = smaller<size_t>(batch.size(), Records::kCapacity);
    for (int slot = 0; slot < table.size; ++slot) {
      const Entry& entry = batch[slot];
      auto& record = table.records[slot];
      for (size_t list = 0; list < std::size(record.data); ++list)
        record.data[list] = entry.data[list];
      record.assign(entry);
      record.numel = entry.numel;
      record.index = static_cast<int32_t>(entry.index);
      record.first_position = entry.first_position;
      record.extra = record_of(extra, entry);
      // 2^31 chunks would be more elements than any GPU holds, so the totals fit.
      table.chunk_ends[slot] = table.first_chunk(slot) + ceil_div(entry.numel, chunk_elements);
      table.has_single_chunks &= table.chunk_ends[slot] == slot + 1;
    }
    function(table);
    return batch.subspan(table.size);
  }
};

}  // namespace rabbet::detail
