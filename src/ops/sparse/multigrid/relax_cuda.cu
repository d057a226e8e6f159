// The products of a cycle on the GPU, each with the sum of vectors that follows it.
//
// A thread block takes a few neighbouring rows, and copies their blocks to shared memory. A team of
// threads then walks each line. Neighbouring rows of a mesh have neighbouring columns, so the teams
// of a warp read the vector side by side.
#include "ops/sparse/multigrid/cycle_passes.h"
#include "ops/sparse/staging.cuh"

namespace rabbet::detail::gpu {
namespace {

/// How a matrix is shared out. It depends on the sizes alone, and so does the order of each sum.
struct Shares {
  /// With this much shared memory each, eight thread blocks fit on an SM of Hopper. Some of them
  /// then multiply while the others wait for their copies.
  static constexpr int64_t kMostBytes = 24 * 1024;
  /// A matrix that makes fewer thread blocks than this gets larger teams.
  static constexpr int64_t kLeastThreadBlocks = 512;

  int32_t team_shift = 0;
  int32_t rows;        ///< For each thread block.
  int32_t capacity;    ///< The blocks that shared memory holds. More are taken in turns.
  int32_t columns_at;  ///< The offset of their columns there, after their values.

  /// Takes the smallest teams with which average rows fit, with an eighth to spare.
  explicit Shares(const Bsr& matrix) {
    const int64_t value_bytes = matrix.block_rows * matrix.block_cols * size_of(matrix.dtype);
    const int64_t most_blocks = kMostBytes / (value_bytes + sizeof(int32_t));
    int64_t blocks = 0;
    for (;; ++team_shift) {
      rows = (kThreads >> team_shift) / matrix.block_rows;
      blocks = ceil_div(rows * matrix.room * 9 / 8, matrix.grid_rows);
      const bool is_too_coarse = matrix.grid_rows < rows * kLeastThreadBlocks &&
                                 matrix.room >= 2 * matrix.grid_rows << team_shift;
      if ((blocks <= most_blocks && !is_too_coarse) || 1 << team_shift == kWarpSize) break;
    }
    capacity = smaller(blocks * 5 / 4 + 32, most_blocks);
    // An array's copy is as misaligned as the array, so it needs up to 16 bytes more.
    columns_at = round_up(capacity * value_bytes, 16) + 16;
  }

  [[nodiscard]] int shared_bytes() const { return columns_at + capacity * sizeof(int32_t) + 16; }
};
static_assert(kMostFusedSide * kWarpSize <= kThreads, "A thread block must hold a whole row.");

/// Code for other GPUs keeps more in registers, and they have too little shared memory for eight.
#if __CUDA_ARCH__ == 900
constexpr int kResident = 8;
#else
constexpr int kResident = 5;
#endif

/// kCols is the width of a block, or 0 for any.
template <class T, int kCols>
__global__ void __launch_bounds__(kThreads, kCols == 0 ? 5 : kResident)
    relax_kernel(const __grid_constant__ Bsr matrix, const __grid_constant__ Relax relax,
                 const Shares shares) {
  constexpr int kVector = kCols > 0 && kCols % 2 == 0 ? 2 : 1;
  extern __shared__ __align__(16) char shared[];
  const uint32_t rows = matrix.block_rows;
  const int32_t cols = kCols > 0 ? kCols : matrix.block_cols;
  const int32_t size = rows * cols;
  const int team = 1 << shares.team_shift;
  const int member = threadIdx.x & (team - 1);
  const uint32_t line = threadIdx.x >> shares.team_shift;  // Counted from first_row's first.
  const uint32_t first_row = blockIdx.x * shares.rows;
  const uint32_t last_row = smaller<uint32_t>(first_row + shares.rows, matrix.grid_rows);
  const uint32_t row = smaller(first_row + line / rows, last_row);
  const uint32_t first_block = __ldg(matrix.offsets + first_row);
  const uint32_t last_block = __ldg(matrix.offsets + last_row);
  // This team's blocks, counted from the first in shared memory.
  int32_t begin = __ldg(matrix.offsets + row) - first_block;
  int32_t end = __ldg(matrix.offsets + smaller(row + 1, last_row)) - first_block;
  const int64_t i = int64_t{first_row} * rows + line;
  const bool stores = row < last_row && member == 0;
  const float rest = stores ? relax.x[i] + relax.b[i] : 0;

  float sum = 0;
#pragma unroll 1
  for (uint32_t turn = first_block; turn < last_block; turn += shares.capacity) {
    const int32_t count = smaller<uint32_t>(last_block - turn, shares.capacity);
    if (turn != first_block) __syncthreads();
    const int32_t* columns = start_copy(shared + shares.columns_at, matrix.columns + turn, count);
    const T* values = static_cast<const T*>(matrix.values) + int64_t{turn} * size;
    values = start_copy(shared, values, count * size) + line % rows * cols;
    wait_for_copies();
    __syncthreads();
    const int32_t stop = smaller(end, count);
#pragma unroll(kCols == 0 || kCols == 6 ? 1 : kCols == 1 ? 4 : 2)
    for (int32_t block = smaller(larger(begin, 0), count) + member; block < stop; block += team) {
      const T* left = values + block * size;
      const float* right = relax.y.vector + int64_t{columns[block]} * cols;
#pragma unroll(kCols == 0 ? 2 : kCols)
      for (int32_t c = 0; c < cols; c += kVector) {
        const auto a = *reinterpret_cast<const Pack<T, kVector>*>(left + c);
        const auto b = *reinterpret_cast<const Pack<float, kVector>*>(right + c);
#pragma unroll
        for (int e = 0; e < kVector; ++e) sum += static_cast<float>(a.values[e]) * b.values[e];
      }
    }
    begin -= count;
    end -= count;
  }
  sum = sum_over_team(sum, team);
  if (stores) relax.out[i] = rest + relax.y.factor * sum;
}

}  // namespace

void multiply_and_relax(const Bsr& matrix, const Relax& relax, const Queue& queue) {
  const Shares shares(matrix);
  visit<Float16, float>(matrix.dtype, [&]<class T>(T) {
    const auto kernel = matrix.block_cols == 1   ? relax_kernel<T, 1>
                        : matrix.block_cols == 3 ? relax_kernel<T, 3>
                        : matrix.block_cols == 6 ? relax_kernel<T, 6>
                                                 : relax_kernel<T, 0>;
    launch(kernel, {ceil_div(matrix.grid_rows, shares.rows), kThreads, shares.shared_bytes()},
           queue.stream, matrix, relax, shares);
  });
}

}  // namespace rabbet::detail::gpu
