// The product on any GPU from sm_80: cp.async into a ring of stages, ldmatrix, and mma.sync.
//
// A block owns one tile of out, and one split of K. Its warps share out the tile, and in small
// tiles also each step of K. At the end the sums pass through shared memory, where the stages were,
// to portable_writer.cuh.
//
// A family supplies an Mma, which has these members:
//
//   mma(sums, a, b0, b1)  multiplies 16 rows by 8 columns, 32 bytes deep, with the operands in the
//                         registers that mma.sync uses for bytes
//   Sum                   the type of those sums
//   kSumsLoosely          whether they lack some of that type's bits; if not, a hook without terms
//                         has no use, and is left out
//   kIsRoutine            whether on some GPUs ptxas calls a routine in the instruction's place,
//                         which spills registers unless the loop around it is short
#pragma once

#include <utility>

#include "cuda/shared_memory.cuh"
#include "product/groups.cuh"
#include "product/portable_plan.h"
#include "product/portable_stages.cuh"
#include "product/portable_writer.cuh"

namespace rabbet::detail::gpu {

/// What follows from a tile of kPortableTiles, and where things lie in shared memory.
template <int kTile, class Hook, class Epilogue>
struct PortableLayout {
  static constexpr int kRows = kPortableTiles[kTile].rows;
  static constexpr int kColumns = kPortableTiles[kTile].columns;
  static constexpr int kStep = kPortableTiles[kTile].step_bytes;
  static constexpr int kWarpsDown = kPortableTiles[kTile].warps_down;
  static constexpr int kWarpsAcross = kPortableTiles[kTile].warps_across;
  static constexpr int kWarpsDeep = kPortableTiles[kTile].warps_deep;
  static constexpr bool kTurnsB = kPortableTiles[kTile].uses & kRowMajorB;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpsDeep * kWarpSize;

  // A warp's share of the tile, and of the slices of a step.
  static constexpr int kWarpRows = kRows / kWarpsDown;
  static constexpr int kWarpColumns = kColumns / kWarpsAcross;
  static constexpr int kSlices = kStep / kSliceBytes / kWarpsDeep;
  static_assert(kSlices % 2 == 0, "Two sets of registers take the slices in turn.");

  using A = RowsAlongK<kRows, kStep, kThreads>;
  using B = std::conditional_t<kTurnsB, RowsAcrossK<kColumns, kStep, kThreads>,
                               RowsAlongK<kColumns, kStep, kThreads>>;
  using Terms = TileTerms<Epilogue, kRows, kColumns>;

  /// A hook's terms come for this many blocks of K at a time. They are a line for each row, and
  /// then one for all the columns. An odd pitch puts neighbouring lines in different banks.
  static constexpr int kBatch = kRows <= 32 ? 32 : 16;
  static constexpr int kLines = kRows + 1;
  using BlockTerms = float[kLines][kBatch + 1];

  static constexpr int kTermBytes = sizeof(Terms) + (HasBlockTerms<Hook> ? sizeof(BlockTerms) : 0);
  static constexpr int kStageBytes = (kRows + kColumns) * kStep;
  static constexpr int kStages =
      smaller(kPortableTiles[kTile].most_stages, (kPortableSharedBytes - kTermBytes) / kStageBytes);
  static_assert(kStages >= 2);
  /// The sums take the place of the stages. The pitch keeps a fragment's rows in different banks.
  using TileSums = uint32_t[kWarpsDeep][kRows][kColumns + 8];
  static constexpr int kTermsOffset = kStages * kStageBytes;
  static_assert(sizeof(TileSums) <= kTermsOffset);

  static constexpr int kSharedBytes = kTermsOffset + kTermBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

/// What a block computes.
struct BlockWork {
  TileSpan span;
  int group;
  int64_t first_of_b;  ///< The first row of the group's b.
  int split;
  int first_byte;  ///< Of K.
  int bytes;
};

/// Where a warp's share of the tile starts, and which share of each step it has.
template <class Layout>
struct WarpPlace {
  int row = threadIdx.x / kWarpSize / Layout::kWarpsAcross % Layout::kWarpsDown * Layout::kWarpRows;
  int column = threadIdx.x / kWarpSize % Layout::kWarpsAcross * Layout::kWarpColumns;
  int depth = Layout::kWarpsDeep == 1
                  ? 0
                  : threadIdx.x / kWarpSize / (Layout::kWarpsAcross * Layout::kWarpsDown);
};

template <class Layout>
using WarpSums = uint32_t[Layout::kWarpRows / 16][Layout::kWarpColumns / 8][4];

/// Fetches the hook's terms for a batch that starts `done` bytes into the block's part of K. A
/// block past the end of K gets terms of zero.
template <class Layout, class Hook>
__device__ __forceinline__ void fetch_block_terms(typename Layout::BlockTerms& terms,
                                                  const Hook& hook, const BlockWork& work,
                                                  int done) {
  static_assert(Hook::kTermColumns % Layout::kColumns == 0 &&
                Layout::kThreads % Layout::kBatch == 0);
  constexpr int kApart = Layout::kThreads / Layout::kBatch;
  constexpr int kTogether = 3;
  const int block = threadIdx.x % Layout::kBatch;
  const int byte = done + block * kBlockBytes;
  const TileSpan& span = work.span;
#pragma unroll 1
  for (int first = threadIdx.x / Layout::kBatch; first < Layout::kLines;
       first += kTogether * kApart) {
    // Several loads are issued before the first is awaited.
    float values[kTogether] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int line = first + i * kApart;
      if (byte >= work.bytes || (line >= span.rows && line != Layout::kRows)) continue;
      values[i] = term_at(line < Layout::kRows ? hook.row(span.first_row + line)
                                               : hook.column(work.group, span.first_column),
                          (work.first_byte + byte) / kBlockBytes);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kApart < Layout::kLines) terms[first + i * kApart][block] = values[i];
    }
  }
}

/// Forms this warp's sums. `meanwhile` is called once, while the first stages are on their way.
template <class Mma, class Layout, class Hook, class Meanwhile>
__device__ __forceinline__ void multiply_tile(WarpSums<Layout>& sums, char* shared,
                                              const Product& product, const Hook& hook,
                                              const BlockWork& work, const Meanwhile& meanwhile) {
  using A = typename Layout::A;
  using B = typename Layout::B;
  constexpr int kDown = Layout::kWarpRows / 16;
  constexpr int kAcross = Layout::kWarpColumns / 8;
  constexpr bool kHooked = HasBlockTerms<Hook> || (AddsBlocks<Hook> && Mma::kSumsLoosely);
  constexpr int kBOffset = Layout::kRows * Layout::kStep;
  const WarpPlace<Layout> warp;
  const auto ring = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  const int steps = (work.bytes + Layout::kStep - 1) / Layout::kStep;
  const int padded_step = work.bytes % Layout::kStep == 0 ? -1 : steps - 1;

  A a(product.a, work.span.first_row, work.span.rows, work.first_byte, work.bytes);
  B b(product.b, work.first_of_b + work.span.first_column, work.span.columns, work.first_byte,
      work.bytes);
  // The offsets of the stages that are being filled and read.
  int filled = 0;
  int read = 0;
  const auto after = [](int stage) {
    return stage == (Layout::kStages - 1) * Layout::kStageBytes ? 0 : stage + Layout::kStageBytes;
  };
  const auto copy = [&] {
    a.copy(ring + filled);
    b.copy(ring + filled + kBOffset);
  };
  const auto pad = [&](int step) {
    if (step != padded_step) return;
    a.pad(shared + filled);
    b.pad(shared + filled + kBOffset);
  };
  const auto commit = [&] {
    __pipeline_commit();
    a.advance();
    b.advance();
    filled = after(filled);
  };

  const int a_offset = A::lane_offset(warp.row, warp.depth * Layout::kSlices, false);
  const int b_offset = B::lane_offset(warp.column, warp.depth * Layout::kSlices, true);
  uint32_t a_slices[2][kDown][4];
  uint32_t b_slices[2][kAcross / 2][4];
  const auto load = [&](int slice) {
#pragma unroll
    for (int j = 0; j < kAcross / 2; ++j) {
      B::load(b_slices[slice % 2][j], ring + read + kBOffset, b_offset, j, slice);
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i)
      A::load(a_slices[slice % 2][i], ring + read, a_offset, i, slice);
  };

#pragma unroll 1
  for (int step = 0; step < Layout::kStages - 1; ++step) {
    copy();
    pad(step);
    commit();
  }
  copy();
  meanwhile();
  __pipeline_wait_prior(Layout::kStages - 2);
  __syncthreads();
  // A warp loads its next slice while it multiplies the present one. Float sums leave no registers
  // for that, since operands are converted or sums are held twice.
  constexpr bool kLoadsAhead = std::is_integral_v<typename Mma::Sum>;
  constexpr int kUnrolled = Mma::kIsRoutine ? 2 : Layout::kSlices;
  if constexpr (kLoadsAhead) load(0);

  [[maybe_unused]] auto& block_terms = *reinterpret_cast<typename Layout::BlockTerms*>(
      shared + Layout::kTermsOffset + sizeof(typename Layout::Terms));
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    pad(step + Layout::kStages - 1);
    [[maybe_unused]] const unsigned in_batch =
        static_cast<unsigned>(step) * Layout::kStep % (Layout::kBatch * kBlockBytes);
    if constexpr (HasBlockTerms<Hook>) {
      if (in_batch == 0) {
        __syncthreads();
        fetch_block_terms<Layout>(block_terms, hook, work, step * Layout::kStep);
      }
    }
    // With a hook, this warp's share of a step is summed on its own. It lies within one block of K.
    static_assert(!kHooked || kBlockBytes % (Layout::kSlices * kSliceBytes) == 0);
    WarpSums<Layout> part = {};
    WarpSums<Layout>& running = kHooked ? part : sums;
#pragma unroll kUnrolled
    for (int slice = 0; slice < Layout::kSlices; ++slice) {
      const int next = (slice + 1) % Layout::kSlices;
      if constexpr (!kLoadsAhead) load(slice);
      // The last slice is already in registers, so this stage can be refilled while it is
      // multiplied.
      if (next == 0) {
        commit();
        __pipeline_wait_prior(Layout::kStages - 2);
        __syncthreads();
        read = after(read);
      }
      if constexpr (kLoadsAhead) load(next);
      if (next == 0) copy();
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
#pragma unroll
        for (int turn = 0; turn < kAcross; ++turn) {
          // Going back and forth lets each instruction reuse an operand of the one before.
          const int j = i % 2 == 0 ? turn : kAcross - 1 - turn;
          const uint32_t* halves = &b_slices[slice % 2][j / 2][j % 2 * 2];
          Mma::mma(running[i][j], a_slices[slice % 2][i], halves[0], halves[1]);
        }
      }
    }
    if constexpr (kHooked) {
#pragma unroll
      for (int n = 0; n < kDown * kAcross * 4; ++n) {
        const int i = n / 4 / kAcross;
        const float sum = __uint_as_float(part[i][n / 4 % kAcross][n % 4]);
        uint32_t& total = sums[i][n / 4 % kAcross][n % 4];
        if constexpr (HasBlockTerms<Hook>) {
          const int block = (in_batch + warp.depth * Layout::kSlices * kSliceBytes) / kBlockBytes;
          const int row = warp.row + 16 * i + n / 2 % 2 * 8 + threadIdx.x % kWarpSize / 4;
          total = __float_as_uint(Hook::add(__uint_as_float(total), sum, block_terms[row][block],
                                            block_terms[Layout::kRows][block]));
        } else {
          total = __float_as_uint(Hook::add(__uint_as_float(total), sum));
        }
      }
    }
  }
}

/// Brings the warps' sums together in shared memory, and from there to out or, with K split, to the
/// partial sums.
template <class Sum, class Layout, class Epilogue>
__device__ __forceinline__ void write_tile(const WarpSums<Layout>& sums, char* shared,
                                           const Product& product, const Epilogue& epilogue,
                                           const BlockWork& work) {
  auto& tile_sums = *reinterpret_cast<typename Layout::TileSums*>(shared);
  const auto& terms = *reinterpret_cast<typename Layout::Terms*>(shared + Layout::kTermsOffset);
  const WarpPlace<Layout> warp;
  const TileSpan& span = work.span;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Layout::kWarpRows / 8; ++i) {
    const int row = warp.row + 8 * i + threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int j = 0; j < Layout::kWarpColumns / 8; ++j) {
      uint32_t* to = &tile_sums[warp.depth][row][warp.column + j / 2 * 16];
#pragma unroll
      for (int e = 0; e < 2; ++e)
        to[Layout::B::column_of(j % 2, e)] = sums[i / 2][j][i % 2 * 2 + e];
    }
  }
  __syncthreads();

  const auto sums_at = [&](int row, int column) {
    Quad total = *reinterpret_cast<Quad*>(&tile_sums[0][row][column]);
#pragma unroll
    for (int depth = 1; depth < Layout::kWarpsDeep; ++depth) {
      add_quad<Sum>(total, *reinterpret_cast<Quad*>(&tile_sums[depth][row][column]));
    }
    return total;
  };
  if (product.plan.portable.splits == 1) {
    return write_rows<Layout::kThreads>(epilogue, terms, product.out, span, sums_at);
  }
  using Quads = OwnQuads<Layout::kRows, Layout::kColumns, Layout::kThreads>;
  if (Quads::column() >= span.columns) return;
  const int64_t first_row = work.split * product.a.count + span.first_row;
  const int64_t place = (span.first_column + Quads::column()) / 4;
  Quads::for_each(span.rows, sums_at, [&](int row, const Quad& quad) {
    if (row < span.rows) product.partial_sums.row<Quad>(first_row + row)[place] = quad;
  });
}

/// `groups.groups` is 0 for a product that is not grouped. Only the first lines depend on that, so
/// one kernel serves both schedulers.
template <class Mma, int kTile, class Hook, class Epilogue>
__global__ void __launch_bounds__(PortableLayout<kTile, Hook, Epilogue>::kThreads, 1)
    product_kernel(const __grid_constant__ Product product, TileGrid<unsigned> grid,
                   const __grid_constant__ GroupTiles groups, const __grid_constant__ Hook hook,
                   const __grid_constant__ Epilogue epilogue) {
  using Layout = PortableLayout<kTile, Hook, Epilogue>;
  extern __shared__ __align__(128) char portable_shared[];
  const PortablePlan& plan = product.plan.portable;
  const int64_t n = Layout::kTurnsB ? product.b.length : product.b.count;

  BlockWork work{};
  TilePlace<unsigned> place;
  GroupRows rows = AllTiles{}.rows(0, product.a.count);
  if (groups.groups > 0) {
    clear_ungrouped_rows(groups, product.out, threadIdx.x / kWarpSize,
                         Layout::kThreads / kWarpSize);
    if (blockIdx.x >= groups.count(grid)) return;
    place = groups.place(grid, blockIdx.x);
    rows = groups.rows(place.group, product.a.count);
  } else {
    work.split = blockIdx.x % plan.splits;
    place = AllTiles{}.place(grid, blockIdx.x / plan.splits);
  }
  work.span.first_row = rows.first + int64_t{place.down} * Layout::kRows;
  work.span.first_column = int64_t{place.across} * Layout::kColumns;
  work.span.rows = smaller<int64_t>(rows.end - work.span.first_row, Layout::kRows);
  work.span.columns = smaller<int64_t>(n - work.span.first_column, Layout::kColumns);
  work.group = place.group;
  work.first_of_b = rows.first_of_b;
  work.first_byte = work.split * plan.k_bytes;
  work.bytes = smaller<int>(product.a.length - work.first_byte, plan.k_bytes);

  WarpSums<Layout> sums = {};
  multiply_tile<Mma, Layout>(sums, portable_shared, product, hook, work, [&] {
    if (plan.splits > 1) return;
    reinterpret_cast<typename Layout::Terms*>(portable_shared + Layout::kTermsOffset)
        ->template fetch<Layout::kThreads>(epilogue, work.span, work.group * n);
  });
  write_tile<typename Mma::Sum, Layout>(sums, portable_shared, product, epilogue, work);
}

inline constexpr int kTableThreads = 256;

static __global__ void __launch_bounds__(kTableThreads)
    table_kernel(GroupTiles groups, int64_t m, int tile_rows) {
  fill_table(groups, m, tile_rows);
}

template <class Mma, int kTile, class Hook, class Epilogue>
void launch_tiles(const Product& product, const GroupTiles& groups, const Hook& hook,
                  const Epilogue& epilogue, const Queue& queue) {
  using Layout = PortableLayout<kTile, Hook, Epilogue>;
  constexpr auto kKernel = product_kernel<Mma, kTile, Hook, Epilogue>;
  const int64_t m = product.a.count;
  int64_t down = ceil_div(m, Layout::kRows);
  if (groups.groups > 0) {
    launch(table_kernel, {1, kTableThreads}, queue.stream, groups, m, Layout::kRows);
    down = GroupTiles::most_tile_rows(m, groups.groups, Layout::kRows);
  }
  const int64_t across =
      ceil_div(Layout::kTurnsB ? product.b.length : product.b.count, Layout::kColumns);
  allow_all_shared_memory<kKernel>(queue.caps);
  // The launch refuses more blocks than 32 bits can count.
  launch(kKernel,
         {down * across * product.plan.portable.splits, Layout::kThreads, Layout::kSharedBytes},
         queue.stream, product,
         TileGrid<unsigned>{static_cast<unsigned>(down), static_cast<unsigned>(across), 16}, groups,
         hook, epilogue);
}

/// kMoreUses is the set of PortableUse to compile for, beside the one that follows from Mma::Sum.
template <class Mma, int kMoreUses = 0, BlockHook Hook, ProductEpilogue Epilogue>
void run_product(const Product& product, const AnyScheduler& scheduler, const Hook& hook,
                 const Epilogue& epilogue, const Queue& queue) {
  const PortablePlan& plan = product.plan.portable;
  const GroupTiles* groups = std::get_if<GroupTiles>(&scheduler);
  constexpr int kUses =
      kMoreUses | (std::is_integral_v<typename Mma::Sum> ? kIntegerSums : kFloatSums);
  const auto launch_if_planned = [&]<int kTile>(std::integral_constant<int, kTile>) {
    if constexpr ((kUses & kPortableTiles[kTile].uses) != 0) {
      if (plan.tile != kTile) return;
      launch_tiles<Mma, kTile>(product, groups != nullptr ? *groups : GroupTiles{}, hook, epilogue,
                               queue);
    }
  };
  [&]<int... kTiles>(std::integer_sequence<int, kTiles...>) {
    (launch_if_planned(std::integral_constant<int, kTiles>{}), ...);
  }(std::make_integer_sequence<int, kPortableTileCount>{});

  if (plan.splits == 1) return;
  const int64_t blocks =
      ceil_div(product.a.count, kJoinRows) * ceil_div(product.partial_sums.length, kJoinColumns);
  launch(join_kernel<typename Mma::Sum, Epilogue>, {blocks, kJoinThreads}, queue.stream,
         product.partial_sums, plan.splits, product.out, epilogue);
}

}  // namespace rabbet::detail::gpu
