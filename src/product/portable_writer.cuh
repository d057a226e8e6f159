// How the portable product's sums become elements of out. A thread takes a quad, four neighbouring
// columns, in one row after another, so that a warp stores whole lines.
#pragma once

#include "product/product.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

using Quad = Pack<uint32_t, 4>;

template <class Sum>
__device__ __forceinline__ void add_quad(Quad& total, const Quad& quad) {
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    total.values[e] =
        bit_cast<uint32_t>(bit_cast<Sum>(total.values[e]) + bit_cast<Sum>(quad.values[e]));
  }
}

/// The part of out that a block writes.
struct TileSpan {
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

/// An epilogue's terms for a tile, in shared memory.
template <class Epilogue, int kRows, int kColumns>
struct alignas(16) TileTerms {
  typename Epilogue::ColumnTerm columns[kColumns];
  typename Epilogue::RowTerm rows[kRows];
  uint32_t row_corrections[HasCorrection<Epilogue> ? kRows : 1];

  /// The whole block calls this, and must then synchronise. `group_column` is the index of the
  /// first column of the tile's group.
  template <int kThreads>
  __device__ void fetch(const Epilogue& epilogue, const TileSpan& span, int64_t group_column) {
    static_assert(kRows <= kThreads && kColumns <= kThreads);
    // Every thread loads, and only then stores, so that the loads' latencies overlap.
    const int own = threadIdx.x;
    const int64_t m = span.first_row + smaller(own, span.rows - 1);
    const auto row = epilogue.row(m);
    const auto column =
        epilogue.column(group_column + span.first_column + smaller(own, span.columns - 1));
    if constexpr (HasCorrection<Epilogue>) {
      const uint32_t correction = epilogue.correction.is_active() ? epilogue.correction.row(m) : 0;
      if (own < kRows) row_corrections[own] = correction;
    }
    if (own < kRows) rows[own] = row;
    if (own < kColumns) columns[own] = column;
  }

  /// The sum after the epilogue's correction, if it has one.
  __device__ uint32_t corrected(const Epilogue& epilogue, uint32_t sum, int row,
                                uint32_t column_correction) const {
    if constexpr (HasCorrection<Epilogue>) {
      sum = epilogue.correction.apply(sum, row_corrections[row], column_correction);
    }
    return sum;
  }
};

/// This thread's quads in a tile.
template <int kRows, int kColumns, int kThreads>
struct OwnQuads {
  static constexpr int kApart = kThreads / (kColumns / 4);
  static_assert(kThreads % (kColumns / 4) == 0 && kRows % kApart == 0);

  __device__ static int column() { return threadIdx.x % (kColumns / 4) * 4; }

  /// Calls `function(row, sums)` for the rows before `end`, and perhaps for some later ones of the
  /// tile. A block has too few warps to hide the latency of one quad at a time.
  template <int kTogether = smaller(kRows / kApart, 4), class SumsAt, class Function>
  __device__ static void for_each(int end, const SumsAt& sums_at, const Function& function) {
    static_assert(kRows / kApart % kTogether == 0);
#pragma unroll 1
    for (int row = threadIdx.x / (kColumns / 4); row < end; row += kTogether * kApart) {
      Quad sums[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) sums[i] = sums_at(row + i * kApart, column());
#pragma unroll
      for (int i = 0; i < kTogether; ++i) function(row + i * kApart, sums[i]);
    }
  }
};

/// Stores `values` if `wanted`. The compiler would branch around the arithmetic that they come
/// from, and then one row could not overlap with the next.
template <class Values>
__device__ __forceinline__ void store_if(void* to, const Values& values, bool wanted) {
  auto words = bit_cast<Pack<uint32_t, sizeof(Values) / 4>>(values);
#pragma unroll
  for (uint32_t& word : words.values) asm volatile("" : "+r"(word));
  if (wanted) *static_cast<decltype(words)*>(to) = words;
}

/// Writes the tile's part of out. `sums_at(row, column)` gives a quad's sums.
template <int kThreads, class Epilogue, int kRows, int kColumns, class SumsAt>
__device__ __forceinline__ void write_rows(const Epilogue& epilogue,
                                           const TileTerms<Epilogue, kRows, kColumns>& terms,
                                           const Rows& out, const TileSpan& span,
                                           const SumsAt& sums_at) {
  using Quads = OwnQuads<kRows, kColumns, kThreads>;
  const int64_t n = span.first_column + Quads::column();
  const int columns = span.columns - Quads::column();
  typename Epilogue::ColumnTerm column_terms[4];
#pragma unroll
  for (int e = 0; e < 4; ++e) column_terms[e] = terms.columns[Quads::column() + e];

  if constexpr (WritesBits<Epilogue>) {
    const uint32_t existing = 0xf0 >> smaller(larger(columns, 0), 4) & 0xf;
    uint8_t* const to = out.row<uint8_t>(span.first_row) + n / 8;
    // Two neighbouring lanes have a byte between them. To exchange its halves, all lanes must take
    // the same number of turns.
    Quads::for_each(kRows, sums_at, [&](int row, const Quad& sums) {
      uint32_t bits = 0;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int32_t margin =
            epilogue.margin(static_cast<int32_t>(sums.values[e]), terms.rows[row], column_terms[e]);
        bits = __funnelshift_l(margin, bits, 1);
      }
      bits &= existing;
      const uint32_t byte = bits << 4 | __shfl_xor_sync(kAllLanes, bits, 1);
      if (threadIdx.x % 2 == 0 && columns > 0 && row < span.rows) to[row * out.pitch_bytes] = byte;
    });
  } else {
    uint32_t column_corrections[4] = {};
    if constexpr (HasCorrection<Epilogue>) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (!epilogue.correction.is_active() || e >= columns) continue;
        column_corrections[e] = epilogue.correction.column(n + e);
      }
    }
    visit_on_device(typename Epilogue::Outputs{}, out.dtype, [&]<class Out>(Out) {
      char* const to = out.row(span.first_row) + n * sizeof(Out);
      const auto results_of = [&](int row, const Quad& sums) {
        Pack<Out, 4> results;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const uint32_t sum =
              terms.corrected(epilogue, sums.values[e], row, column_corrections[e]);
          results.values[e] = epilogue.template apply<Out>(static_cast<int32_t>(sum),
                                                           terms.rows[row], column_terms[e]);
        }
        return results;
      };
      if (columns >= 4 && out.rows_aligned(alignof(Pack<Out, 4>))) {
        Quads::for_each(span.rows, sums_at, [&](int row, const Quad& sums) {
          store_if(to + row * out.pitch_bytes, results_of(row, sums), row < span.rows);
        });
      } else if (columns > 0) {
        Quads::template for_each<1>(span.rows, sums_at, [&](int row, const Quad& sums) {
          const Pack<Out, 4> results = results_of(row, sums);
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            if (e < columns)
              reinterpret_cast<Out*>(to + row * out.pitch_bytes)[e] = results.values[e];
          }
        });
      }
    });
  }
}

inline constexpr int kJoinRows = 4;
inline constexpr int kJoinColumns = 128;
inline constexpr int kJoinThreads = kJoinRows * kJoinColumns / 4;
/// Without a bound, ptxas spills on sm_80 to fit more blocks than this.
inline constexpr int kJoinBlocksPerSm = 10;

/// Adds the sums of the splits of K, in their order, and writes out. It is a launch of its own so
/// that no block has to wait for another.
template <class Sum, class Epilogue>
__global__ void __launch_bounds__(kJoinThreads, kJoinBlocksPerSm)
    join_kernel(const __grid_constant__ Rows partial_sums, int splits,
                const __grid_constant__ Rows out, const __grid_constant__ Epilogue epilogue) {
  __shared__ TileTerms<Epilogue, kJoinRows, kJoinColumns> terms;
  const auto across = static_cast<unsigned>(ceil_div(partial_sums.length, kJoinColumns));
  TileSpan span{int64_t{blockIdx.x / across} * kJoinRows,
                int64_t{blockIdx.x % across} * kJoinColumns};
  span.rows = smaller<int64_t>(out.count - span.first_row, kJoinRows);
  span.columns = smaller<int64_t>(partial_sums.length - span.first_column, kJoinColumns);

  Quad total = {};
  const int own_row = threadIdx.x / (kJoinColumns / 4);
  const int own_column = OwnQuads<kJoinRows, kJoinColumns, kJoinThreads>::column();
  if (own_row < span.rows && own_column < span.columns) {
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const Quad* quads = partial_sums.row<Quad>(split * out.count + span.first_row + own_row);
      add_quad<Sum>(total, Quad(quads[(span.first_column + own_column) / 4]));
    }
  }
  terms.template fetch<kJoinThreads>(epilogue, span, 0);
  __syncthreads();
  write_rows<kJoinThreads>(epilogue, terms, out, span,
                           [&](int /*row*/, int /*column*/) { return total; });
}

}  // namespace rabbet::detail::gpu
