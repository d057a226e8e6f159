// The product on any GPU from sm_80: cp.async into three stages, ldmatrix, and mma.sync.
//
// A block of 2 x 4 warps owns one tile of out and takes 64 bytes of K a step. A family's
// Mma::mma(sums, a, b0, b1) multiplies 16 rows by 8 columns, 32 bytes deep, with the operands in
// the registers that mma.sync uses for bytes.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "product/bits_out.cuh"
#include "product/groups.cuh"
#include "product/product.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

inline constexpr int kProductThreads = 256;
inline constexpr int kStepBytes = 64;
inline constexpr int kProductStages = 3;

/// A piece is 16 bytes of a row. A row's pieces are permuted, so that the same piece of eight
/// neighbouring rows fills all the banks.
__device__ __forceinline__ int piece_offset(int row, int piece) {
  return row * kStepBytes + (piece ^ (row / 2 % 4)) * 16;
}

/// Fills kRows rows of a stage, with zeros past the edges of the matrix.
template <int kRows>
__device__ __forceinline__ void load_stage(char* stage, const Rows& from, int64_t first_row,
                                           int64_t first_byte) {
#pragma unroll
  for (int i = threadIdx.x; i < kRows * 4; i += kProductThreads) {
    const int64_t row = first_row + i / 4;
    const int64_t byte = first_byte + i % 4 * 16;
    char* to = stage + piece_offset(i / 4, i % 4);
    if (row < from.count && byte + 16 <= from.length) {
      __pipeline_memcpy_async(to, from.row(row) + byte, 16);
      continue;
    }
    // cp.async can pad with zeros itself, but would address bytes past the end of the operand.
    *reinterpret_cast<uint4*>(to) = {};
    const int bytes = row < from.count ? from.length - byte : 0;
#pragma unroll 1
    for (int j = 0; j < bytes; ++j) to[j] = from.row(row)[byte + j];
  }
}

__device__ __forceinline__ void load_fragments(uint32_t (&to)[4], const char* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(from)))
               : "memory");
}

template <int kRows>
__global__ void __launch_bounds__(kProductThreads) table_kernel(GroupTiles scheduler, int64_t m) {
  fill_table(scheduler, m, kRows);
}

template <int kRows, int kColumns>
RABBET_HOST_DEVICE TileGrid<int64_t> tile_grid(const Product& product) {
  return {ceil_div(product.a.count, kRows), ceil_div(product.b.count, kColumns), 16};
}

template <class Mma, int kRows, int kColumns, class Scheduler, class Hook, class Epilogue>
__global__ void __launch_bounds__(kProductThreads, 2)
    product_kernel(const __grid_constant__ Product product,
                   const __grid_constant__ Scheduler scheduler, const __grid_constant__ Hook hook,
                   const __grid_constant__ Epilogue epilogue) {
  constexpr int kDown = kRows / 2 / 16;
  constexpr int kAcross = kColumns / 4 / 8;
  __shared__ __align__(128) char stages[kProductStages][(kRows + kColumns) * kStepBytes];

  const TileGrid<int64_t> grid = tile_grid<kRows, kColumns>(product);
  if constexpr (Scheduler::kGrouped) {
    clear_ungrouped_rows(scheduler, product.out, threadIdx.x / kWarpSize,
                         kProductThreads / kWarpSize);
    if (blockIdx.x >= scheduler.count(grid)) return;
  }
  const auto place = scheduler.place(grid, int64_t{blockIdx.x});
  const GroupRows group = scheduler.rows(place.group, product.a.count);
  Rows group_a = product.a;
  Rows group_b = product.b;
  group_a.count = group.end;
  group_b.data = product.b.row(group.first_of_b);
  const int64_t first_row = group.first + place.down * kRows;
  const int64_t first_column = place.across * kColumns;

  const int lane = threadIdx.x % kWarpSize;
  const int warp_row = threadIdx.x / kWarpSize / 4 * (kRows / 2);
  const int warp_column = threadIdx.x / kWarpSize % 4 * (kColumns / 4);
  const int steps =
      round_up(product.a.length, HasBlockTerms<Hook> ? kBlockBytes : kStepBytes) / kStepBytes;
  const auto load_step = [&](int step) {
    if (step < steps) {
      char* stage = stages[step % kProductStages];
      load_stage<kRows>(stage, group_a, first_row, step * kStepBytes);
      load_stage<kColumns>(stage + kRows * kStepBytes, group_b, first_column, step * kStepBytes);
    }
    __pipeline_commit();
  };

  // A hook's terms for a block of K are one for each row, and then one for all the tile's columns.
  // A thread fetches one in the block's first step, and shares it in the second.
  [[maybe_unused]] __shared__ float block_terms[HasBlockTerms<Hook> ? kRows + 1 : 1];
  [[maybe_unused]] float own_term = 0;
  [[maybe_unused]] float totals[kDown][kAcross][4] = {};

  uint32_t sums[kDown][kAcross][4] = {};
  for (int step = 0; step < kProductStages - 1; ++step) load_step(step);
  for (int step = 0; step < steps; ++step) {
    if constexpr (HasBlockTerms<Hook>) {
      static_assert(kBlockBytes == 2 * kStepBytes && Hook::kTermColumns % kColumns == 0);
      if (threadIdx.x <= kRows && step % 2 == 0) {
        own_term =
            term_at(threadIdx.x < kRows ? hook.row(smaller(first_row + threadIdx.x, group.end - 1))
                                        : hook.column(place.group, first_column),
                    step / 2);
      } else if (threadIdx.x <= kRows) {
        block_terms[threadIdx.x] = own_term;
      }
    }
    __pipeline_wait_prior(kProductStages - 2);
    __syncthreads();
    load_step(step + kProductStages - 1);
    const char* a_stage = stages[step % kProductStages];
    const char* b_stage = a_stage + kRows * kStepBytes;
#pragma unroll
    for (int piece = 0; piece < 4; piece += 2) {
      uint32_t b[kAcross / 2][4];
#pragma unroll
      for (int j = 0; j < kAcross / 2; ++j) {
        const int row = warp_column + 16 * j + lane / 16 * 8 + lane % 8;
        load_fragments(b[j], b_stage + piece_offset(row, piece + lane / 8 % 2));
      }
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        uint32_t a[4];
        load_fragments(a, a_stage + piece_offset(warp_row + 16 * i + lane % 16, piece + lane / 16));
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          Mma::mma(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
      }
    }
    if constexpr (HasBlockTerms<Hook>) {
      if (step % 2 == 0) continue;
#pragma unroll
      for (int n = 0; n < kDown * kAcross * 4; ++n) {
        const int i = n / 4 / kAcross;
        uint32_t& sum = sums[i][n / 4 % kAcross][n % 4];
        float& total = totals[i][n / 4 % kAcross][n % 4];
        total = Hook::add(total, __uint_as_float(sum),
                          block_terms[warp_row + 16 * i + n / 2 % 2 * 8 + lane / 4],
                          block_terms[kRows]);
        sum = 0;
      }
    }
  }
  if constexpr (HasBlockTerms<Hook>) memcpy(sums, totals, sizeof(sums));

  struct Terms {
    typename Epilogue::ColumnTerm columns[kColumns];
    typename Epilogue::RowTerm rows[kRows];
    uint32_t column_corrections[kColumns];
    uint32_t row_corrections[kRows];
  };
  Terms& terms = *reinterpret_cast<Terms*>(stages);
  __syncthreads();
  if (const int c = threadIdx.x; c < kColumns) {
    const int64_t n =
        place.group * product.b.count + smaller(first_column + c, product.b.count - 1);
    terms.columns[c] = epilogue.column(n);
    if constexpr (HasCorrection<Epilogue>) {
      terms.column_corrections[c] =
          epilogue.correction.is_active() ? epilogue.correction.column(n) : 0;
    }
  } else if (const int r = c - kColumns; r < kRows) {
    const int64_t m = smaller(first_row + r, product.a.count - 1);
    terms.rows[r] = epilogue.row(m);
    if constexpr (HasCorrection<Epilogue>) {
      terms.row_corrections[r] = epilogue.correction.is_active() ? epilogue.correction.row(m) : 0;
    }
  }
  __syncthreads();

  const int rows = smaller(group.end - first_row, kRows);
  const int columns = smaller(product.b.count - first_column, kColumns);
  if constexpr (WritesBits<Epilogue>) {
#pragma unroll
    for (int first = 0; first < 2 * kDown; first += 4) {
      const auto row_of = [&](int i) { return warp_row + 8 * i + lane / 4; };
      const uint32_t bits = gather_signs([&](int word, int j, int e) {
        const int i = first + word;
        if (i >= 2 * kDown || j >= kAcross) return 0;
        return epilogue.margin(static_cast<int32_t>(sums[i / 2][j][i % 2 * 2 + e]),
                               terms.rows[row_of(i)],
                               terms.columns[warp_column + 8 * j + lane % 4 * 2 + e]);
      });
      const int own = first + lane % 4;
      if (own < 2 * kDown && row_of(own) < rows) {
        uint8_t* out = product.out.row<uint8_t>(first_row + row_of(own));
        store_bits(out + (first_column + warp_column) / 8, bits,
                   smaller(columns - warp_column, 8 * kAcross));
      }
    }
  } else {
    visit_on_device(typename Epilogue::Outputs{}, product.out.dtype, [&]<class Out>(Out) {
      const bool pairs_aligned = product.out.rows_aligned(2 * sizeof(Out));
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) {
        const int r = warp_row + 8 * i + lane / 4;
        if (r >= rows) continue;
        Out* out = product.out.row<Out>(first_row + r) + first_column;
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          const int c = warp_column + 8 * j + lane % 4 * 2;
          Pack<Out, 2> pair;
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            uint32_t sum = sums[i / 2][j][i % 2 * 2 + e];
            if constexpr (HasCorrection<Epilogue>) {
              sum = epilogue.correction.apply(sum, terms.row_corrections[r],
                                              terms.column_corrections[c + e]);
            }
            pair.values[e] = epilogue.template apply<Out>(static_cast<int32_t>(sum), terms.rows[r],
                                                          terms.columns[c + e]);
          }
          if (pairs_aligned && c + 1 < columns) {
            *reinterpret_cast<Pack<Out, 2>*>(out + c) = pair;
          } else {
            if (c < columns) out[c] = pair.values[0];
            if (c + 1 < columns) out[c + 1] = pair.values[1];
          }
        }
      }
    });
  }
}

template <class Mma, int kRows, int kColumns, class Scheduler, class Hook, class Epilogue>
void launch_product(const Product& product, const Scheduler& scheduler, const Hook& hook,
                    const Epilogue& epilogue, const Queue& queue) {
  TileGrid<int64_t> grid = tile_grid<kRows, kColumns>(product);
  if constexpr (Scheduler::kGrouped) {
    launch(table_kernel<kRows>, {1, kProductThreads}, queue.stream, scheduler, product.a.count);
    grid.down = GroupTiles::most_tile_rows(product.a.count, scheduler.groups, kRows);
  }
  launch(product_kernel<Mma, kRows, kColumns, Scheduler, Hook, Epilogue>,
         {grid.down * grid.across, kProductThreads}, queue.stream, product, scheduler, hook,
         epilogue);
}

/// kWide is the width of the large tile.
template <class Mma, int kWide = 128, TileScheduler Scheduler, BlockHook Hook>
  requires(HasBlockTerms<Hook> || !AddsBlocks<Hook>)
void run_product(const Product& product, const Scheduler& scheduler, const Hook& hook,
                 const ProductEpilogue auto& epilogue, const Queue& queue) {
  // The small tile is for products whose large tiles would be mostly padding, or too few to go
  // round.
  const int64_t large_tiles = AllTiles{}.count(tile_grid<128, kWide>(product));
  if (product.a.count > int64_t{64} * scheduler.groups && 2 * large_tiles >= queue.caps.sm_count) {
    launch_product<Mma, 128, kWide>(product, scheduler, hook, epilogue, queue);
  } else {
    launch_product<Mma, 32, 64>(product, scheduler, hook, epilogue, queue);
  }
}

}  // namespace rabbet::detail::gpu
