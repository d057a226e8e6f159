// A @ x on the GPU, a tile of BsrProductPlan at a time.
//
// cut      Finds the row in which each tile starts.
// staged   For small blocks and few columns of x. A thread block copies its tile's values and
//          columns to shared memory, 16 bytes at a time whatever the block shape. A thread then
//          multiplies one line of a block by x, and teams add up each row's products.
//          The next tile's copy runs meanwhile.
// wide     For 1 x 1 blocks and many columns of x. A team walks a whole tile, and each of its
//          threads sums 16 bytes of every row of the result, or one element if the rows are odd.
// direct   For the rest: a team walks a row's blocks, for a few elements of the result.
// join     Adds up, in order, the fragments of the rows that several tiles share.
#include "cuda/scalar.cuh"
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/staging.cuh"

namespace rabbet::detail::gpu {
namespace {

__device__ __forceinline__ uint32_t item_count(const Bsr& matrix) {
  return matrix.grid_rows + __ldg(matrix.offsets + matrix.grid_rows);
}

/// Returns 0 if the product is to be skipped, so that no tile exists.
__device__ __forceinline__ uint32_t items_to_do(const BsrProductProblem& problem) {
  const uint32_t items = item_count(problem.matrix);
  return problem.stopped != nullptr && *problem.stopped != 0 ? 0 : items;
}

/// Each warp finds the first row of one tile.
__global__ void __launch_bounds__(kThreads, 8)
    cut_kernel(const __grid_constant__ BsrProductProblem problem) {
  const int64_t tile = global_thread() / kWarpSize;
  if (tile * problem.plan.tile_items >= item_count(problem.matrix)) return;
  const uint32_t edge = tile * problem.plan.tile_items;
  const int32_t row = warp_partition_point(0, problem.matrix.grid_rows, [&](uint32_t r) {
    return r + __ldg(problem.matrix.offsets + r + 1) < edge;
  });
  if (threadIdx.x % kWarpSize == 0) problem.plan.first_rows[tile] = row;
}

/// Rows first_row to last_row - 1 end in the tile, and last_row does not.
struct Tile {
  uint32_t index;
  int32_t first_row;
  int32_t last_row;
  int32_t first_block;
  int32_t last_block;

  /// A tile that lies past the last item has no blocks.
  __device__ __forceinline__ Tile(const BsrProductProblem& problem, uint32_t index, uint32_t items)
      : index(index) {
    const auto locate = [&](uint32_t tile, int32_t& row, int32_t& block) {
      const uint32_t edge = smaller<uint64_t>(uint64_t{tile} * problem.plan.tile_items, items);
      row = edge == items ? problem.matrix.grid_rows
            : tile == 0   ? 0
                          : __ldg(problem.plan.first_rows + tile);
      block = edge - row;
    };
    locate(index, first_row, first_block);
    locate(index + 1, last_row, last_block);
  }

  [[nodiscard]] __device__ __forceinline__ bool exists(const Bsr& matrix) const {
    return first_row < matrix.grid_rows;
  }

  /// The blocks of a row that are in the tile, counted from first_block.
  struct Fragment {
    int32_t begin = 0;
    int32_t end = 0;
    bool began_earlier = false;
  };

  __device__ __forceinline__ Fragment fragment(const Bsr& matrix, int32_t row) const {
    const int32_t begin = __ldg(matrix.offsets + row) - first_block;
    const int32_t end = row == last_row ? last_block : __ldg(matrix.offsets + row + 1);
    return {larger(begin, 0), end - first_block, begin < 0};
  }

  /// Stores one of the `elements` sums of a fragment: in the result if the fragment is the whole
  /// row, and otherwise in the plan's heads or tails.
  template <class T, class S>
  __device__ __forceinline__ void deliver(const BsrProductProblem& problem, int32_t row,
                                          Fragment fragment, int64_t elements, int64_t element,
                                          S sum) const {
    const BsrProductPlan& plan = problem.plan;
    const bool is_head = fragment.began_earlier && row != last_row;

    if (is_head || row == last_row) {
      if (row == problem.matrix.grid_rows) return;
      static_cast<S*>(is_head ? plan.heads : plan.tails)[index * elements + element] = sum;
    } else {
      using Out = ProductResult<T, S>;
      static_cast<Out*>(problem.out)[row * elements + element] = static_cast<Out>(sum);
    }
  }
};

/// products[i] = line i of the values times its part of x, whose elements are `width` apart.
template <class T, class S, int kSide>
__device__ __forceinline__ void multiply_lines(const T* values, const int32_t* columns, int lines,
                                               uint32_t rows, int cols, const T* x, int width,
                                               S* products) {
  constexpr int kLineBytes = kSide * sizeof(T);
  constexpr int kVector = kSide == 0 ? 1 : smaller(kLineBytes & -kLineBytes, 16) / sizeof(T);
  constexpr int kBatch = kSide == 0 || kLineBytes >= 16 ? 2 : 4;
  using Vector = Pack<T, kVector>;
#pragma unroll 1
  for (int first = threadIdx.x; first < lines; first += kBatch * kThreads) {
    const T* left[kBatch];
    const T* right[kBatch];
    S sums[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t line = smaller(first + i * kThreads, lines - 1);
      left[i] = values + line * cols;
      right[i] = x + int64_t{columns[line / rows]} * (cols * width);
    }
#pragma unroll(kSide == 0 ? 2 : kSide)
    for (int c = 0; c < cols; c += kVector) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Vector a = *reinterpret_cast<const Vector*>(left[i] + c);
        const Vector b = *reinterpret_cast<const Vector*>(right[i] + c * width);
#pragma unroll
        for (int e = 0; e < kVector; ++e) {
          sums[i] += static_cast<S>(a.values[e]) * static_cast<S>(b.values[e]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < lines) products[first + i * kThreads] = sums[i];
    }
  }
}

/// kSide is the side of a square block, for one aligned column of x, or 0 for any shape. Both forms
/// sum in the same order.
template <class T, class S, int kSide>
__global__ void __launch_bounds__(kThreads, kSide == 0 || sizeof(T) == 8 ? 4 : 5)
    staged_kernel(const __grid_constant__ BsrProductProblem problem) {
  extern __shared__ __align__(16) char shared[];
  const Bsr& matrix = problem.matrix;
  const uint32_t rows = kSide == 0 ? matrix.block_rows : kSide;
  const int cols = kSide == 0 ? matrix.block_cols : kSide;
  const int width = kSide == 0 ? problem.width : 1;
  S* products = reinterpret_cast<S*>(shared + problem.plan.products_at);
  const uint32_t items = items_to_do(problem);
  const int32_t* columns;
  const T* values;
  const auto start_copies = [&](const Tile& tile) {
    const int blocks = tile.last_block - tile.first_block;
    columns =
        start_copy(shared + problem.plan.columns_at, matrix.columns + tile.first_block, blocks);
    values = start_copy(
        shared, static_cast<const T*>(matrix.values) + int64_t{tile.first_block} * (rows * cols),
        blocks * rows * cols);
  };

  Tile tile(problem, blockIdx.x, items);
  if (!tile.exists(matrix)) return;
  start_copies(tile);
  while (tile.exists(matrix)) {
    const Tile next(problem, tile.index + gridDim.x, items);
    const int lines = (tile.last_block - tile.first_block) * rows;
    const uint32_t sums = (tile.last_row - tile.first_row + 1) * rows;
    // Each sum gets as large a team of threads as the thread block can spare.
    const int team_shift = smaller(larger(__clz(sums - 1) - __clz(kThreads - 1), 0), 5);
    const int team = 1 << team_shift;
    wait_for_copies();

    for (int column = 0; column < width; ++column) {
      __syncthreads();
      multiply_lines<T, S, kSide>(values, columns, lines, rows, cols,
                                  static_cast<const T*>(problem.x) + column, width, products);
      __syncthreads();
      if (column == width - 1 && next.exists(matrix)) start_copies(next);
#pragma unroll 1
      for (uint32_t base = 0; base < sums; base += kThreads >> team_shift) {
        const uint32_t mine = base + (threadIdx.x >> team_shift);
        const int member = threadIdx.x & (team - 1);
        const int32_t row = tile.first_row + mine / rows;
        const Tile::Fragment fragment = mine < sums ? tile.fragment(matrix, row) : Tile::Fragment{};
        S sum = 0;
        const S* end = products + fragment.end * rows;
#pragma unroll 1
        for (const S* at = products + (fragment.begin + member) * rows + mine % rows; at < end;
             at += 4 * team * rows) {
          S terms[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            terms[i] = at + i * team * rows < end ? at[i * team * rows] : 0;
          sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
        sum = sum_over_team(sum, team);
        if (mine < sums && member == 0) {
          tile.deliver<T>(problem, row, fragment, rows * width, mine % rows * width + column, sum);
        }
      }
    }
    tile = next;
  }
}

/// The rows of x and of the result must be multiples of kVector elements, and aligned so.
template <class T, class S, int kVector>
__global__ void __launch_bounds__(kThreads, 4)
    wide_kernel(const __grid_constant__ BsrProductProblem problem) {
  constexpr int kBatch = 4;
  using Vector = Pack<T, kVector>;
  const Bsr& matrix = problem.matrix;
  const int64_t vectors = problem.width / kVector;
  const auto [index, member] = divide(global_thread(), vectors);
  const Tile tile(problem, index, items_to_do(problem));
  const Vector* x = static_cast<const Vector*>(problem.x) + member;
  const int32_t* columns = matrix.columns + tile.first_block;
  const T* values = static_cast<const T*>(matrix.values) + tile.first_block;
  for (int32_t row = tile.first_row; row <= tile.last_row && row < matrix.grid_rows; ++row) {
    const Tile::Fragment fragment = tile.fragment(matrix, row);
    S sums[kVector] = {};
#pragma unroll 1
    for (int32_t first = fragment.begin; first < fragment.end; first += kBatch) {
      Vector parts[kBatch];
      S factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int32_t block = smaller(first + i, fragment.end - 1);
        parts[i] = x[columns[block] * vectors];
        factors[i] = static_cast<S>(values[block]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int e = 0; e < kVector; ++e) {
          if (first + i < fragment.end) sums[e] += factors[i] * static_cast<S>(parts[i].values[e]);
        }
      }
    }
    if (fragment.began_earlier || row == tile.last_row) {
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        tile.deliver<T>(problem, row, fragment, problem.width, member * kVector + e, sums[e]);
      }
    } else {
      Vector whole;
#pragma unroll
      for (int e = 0; e < kVector; ++e) whole.values[e] = static_cast<T>(sums[e]);
      static_cast<Vector*>(problem.out)[row * vectors + member] = whole;
    }
  }
}

/// Returns false if the problem is not one for wide_kernel. direct_kernel sums in the same order.
template <class T, class S>
bool launch_wide(const BsrProductProblem& problem, const Queue& queue) {
  if constexpr (!std::is_integral_v<T> && std::is_same_v<S, Sum<T>>) {
    if (problem.matrix.block_rows * problem.matrix.block_cols == 1) {
      constexpr int kVector = 16 / sizeof(T);
      const bool has_vectors =
          problem.width % kVector == 0 && is_aligned(problem.x, 16) && is_aligned(problem.out, 16);
      const int64_t team = has_vectors ? problem.width / kVector : problem.width;
      launch(has_vectors ? wide_kernel<T, S, kVector> : wide_kernel<T, S, 1>,
             {ceil_div(problem.plan.most_tiles * team, kThreads), kThreads}, queue.stream, problem);
      return true;
    }
  }
  return false;
}

/// A thread of direct_kernel takes this many lines of a block, which share its loads of x.
constexpr int kLines = 4;

/// `slabs` thread blocks share a tile, and a team shares the columns of each block.
template <class T, class S>
__global__ void __launch_bounds__(kThreads, 3)
    direct_kernel(const __grid_constant__ BsrProductProblem problem, int team, int64_t slabs) {
  const Bsr& matrix = problem.matrix;
  const int32_t rows = matrix.block_rows;
  const int32_t cols = matrix.block_cols;
  const int64_t width = problem.width;
  const int64_t tasks_per_row = ceil_div(rows, kLines) * width;
  const int teams = kThreads / team;
  const int member = threadIdx.x % team;
  const uint32_t items = items_to_do(problem);
  for (int64_t unit = blockIdx.x;; unit += gridDim.x) {
    const auto [index, slab] = divide(unit, slabs);
    const Tile tile(problem, index, items);
    if (!tile.exists(matrix)) return;
    const int64_t tasks = (tile.last_row - tile.first_row + 1) * tasks_per_row;
    for (int64_t base = slab * teams; base < tasks; base += slabs * teams) {
      const int64_t mine = base + threadIdx.x / team;
      const auto [rows_on, task] = divide(mine, tasks_per_row);
      const auto [group, column] = divide(task, width);
      const int32_t first_line = group * kLines;
      const int32_t lines = rows - first_line;
      const int32_t row = tile.first_row + rows_on;
      const Tile::Fragment fragment = mine < tasks ? tile.fragment(matrix, row) : Tile::Fragment{};
      const int64_t first_block = tile.first_block + fragment.begin;
      S sums[kLines] = {};
#pragma unroll 1
      for (int32_t c = member; c < cols; c += team) {
        const T* left =
            static_cast<const T*>(matrix.values) + (first_block * rows + first_line) * cols + c;
        const T* right = static_cast<const T*>(problem.x) + c * width + column;
#pragma unroll(sizeof(S) == 4 && sizeof(T) == 4 ? 4 : 2)
        for (int32_t i = 0; i < fragment.end - fragment.begin; ++i, left += rows * cols) {
          const auto factor =
              static_cast<S>(right[matrix.columns[first_block + i] * (cols * width)]);
#pragma unroll
          for (int r = 0; r < kLines; ++r) {
            sums[r] += static_cast<S>(r < lines ? left[r * cols] : T{}) * factor;
          }
        }
      }
#pragma unroll
      for (int r = 0; r < kLines; ++r) {
        const S sum = sum_over_team(sums[r], team);
        if (mine < tasks && member == 0 && r < lines) {
          tile.deliver<T>(problem, row, fragment, rows * width, (first_line + r) * width + column,
                          sum);
        }
      }
    }
  }
}

/// A thread owns one element of a tile's head. Its warp helps when the row has many fragments.
template <class T, class S>
__global__ void __launch_bounds__(kThreads, 4)
    join_kernel(const __grid_constant__ BsrProductProblem problem) {
  constexpr int kMostAlone = 16;
  const BsrProductPlan& plan = problem.plan;
  const int64_t elements = problem.matrix.block_rows * problem.width;
  const auto [index, element] = divide(global_thread(), elements);
  const Tile tile(problem, index, items_to_do(problem));
  const int32_t row = tile.first_row;
  const bool has_head = row < tile.last_row && tile.fragment(problem.matrix, row).began_earlier;
  int32_t fragments = 0;
  S sum = 0;
  if (has_head) {
    fragments =
        index - (static_cast<uint32_t>(row) + problem.matrix.offsets[row]) / plan.tile_items;
    sum = static_cast<const S*>(plan.heads)[global_thread()];
  }
  // Fragment i is the tail of the tile that lies i tiles back.
  const S* tails = static_cast<const S*>(plan.tails) + global_thread();
  if (fragments <= kMostAlone) {
#pragma unroll 1
    for (int32_t i = 1; i <= fragments; ++i) sum += tails[-i * elements];
  }
  const int lane = threadIdx.x % kWarpSize;
  for (uint32_t left = __ballot_sync(kAllLanes, fragments > kMostAlone); left != 0;
       left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const int32_t count = __shfl_sync(kAllLanes, fragments, owner);
    S part = 0;
#pragma unroll 8
    for (int32_t i = lane + 1; i <= count; i += kWarpSize)
      part += tails[owner - lane - i * elements];
    part = sum_over_team(part, kWarpSize);
    if (lane == owner) sum += part;
  }
  using Out = ProductResult<T, S>;
  if (has_head) static_cast<Out*>(problem.out)[row * elements + element] = static_cast<Out>(sum);
}

template <class T, class S>
auto staged_kernel_for(const BsrProductProblem& problem) {
  const Bsr& matrix = problem.matrix;
  if constexpr (std::is_floating_point_v<T> && std::is_same_v<T, S>) {
    const bool aligned = is_aligned(matrix.values, 16) && is_aligned(problem.x, 16);
    if (aligned && problem.width == 1 && matrix.block_rows == matrix.block_cols) {
      switch (matrix.block_rows) {
        case 1: return staged_kernel<T, S, 1>;
        case 2: return staged_kernel<T, S, 2>;
        case 3: return staged_kernel<T, S, 3>;
        case 4: return staged_kernel<T, S, 4>;
        case 6: return staged_kernel<T, S, 6>;
      }
    }
  }
  return staged_kernel<T, S, 0>;
}

template <class T, class S>
void multiply_in(const BsrProductProblem& problem, const Queue& queue) {
  const BsrProductPlan& plan = problem.plan;
  const int64_t elements = problem.matrix.block_rows * problem.width;
  if (plan.most_tiles > 1 && !problem.cut_already) {
    launch(cut_kernel, {ceil_div(plan.most_tiles * kWarpSize, kThreads), kThreads}, queue.stream,
           problem);
  }
  if (plan.staged) {
    const auto kernel = staged_kernel_for<T, S>(problem);
    // The grid is two waves. The second goes to the SMs that end first, which evens out their
    // speeds.
    int64_t blocks = plan.most_tiles;
    if (blocks > 2 * queue.caps.sm_count) {
      int resident = 0;
      check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kThreads,
                                                               plan.shared_bytes),
                 "size a grid");
      blocks = smaller<int64_t>(blocks, 2 * resident * queue.caps.sm_count);
    }
    launch(kernel, {blocks, kThreads, plan.shared_bytes}, queue.stream, problem);
  } else if (!launch_wide<T, S>(problem, queue)) {
    const int team =
        problem.width < BsrProductPlan::kWide ? team_for(problem.matrix.block_cols) : 1;
    const int64_t slabs =
        ceil_div(ceil_div(problem.matrix.block_rows, kLines) * problem.width * team, kThreads);
    launch(direct_kernel<T, S>, looping_grid(plan.most_tiles * slabs * kThreads, queue),
           queue.stream, problem, team, slabs);
  }
  if (plan.most_tiles == 1) return;
  launch(join_kernel<T, S>, {ceil_div(plan.most_tiles * elements, kThreads), kThreads},
         queue.stream, problem);
}

}  // namespace

void multiply(const BsrProductProblem& problem, const Queue& queue) {
  if (problem.plan.in_float64 && problem.matrix.dtype == DType::kFloat32) {
    return multiply_in<float, double>(problem, queue);
  }
  visit(ValueTypes{}, problem.matrix.dtype,
        [&]<class T>(T) { multiply_in<T, Sum<T>>(problem, queue); });
}

}  // namespace rabbet::detail::gpu
