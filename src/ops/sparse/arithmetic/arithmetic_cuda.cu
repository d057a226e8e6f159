// Sums and products of matrices on the GPU.
//
// short_rows  A warp collects a row's columns in a hash table, and sorts them by their ranks.
// long_rows   For the rows that do not fit. A thread block marks the columns in a bitmap, a window
//             of them at a time.
// add_rows    A team adds multiples of b's rows to its row of the result.
#include "ops/sparse/arithmetic/product.h"
#include "ops/sparse/arithmetic/sums.h"
#include "ops/sparse/for_each.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMostShortColumns = 256;
constexpr int kMostShortBlocks = 2048;  ///< In a row of a.
constexpr int kSlotBits = 9;
constexpr int kSlots = 1 << kSlotBits;
// Each lane may add one more column before it sees that the row is long.
static_assert(kMostShortColumns + 2 * kWarpSize < kSlots);

/// `team` lanes share each row of b.
__global__ void __launch_bounds__(kThreads, 6)
    short_rows_kernel(const __grid_constant__ ProductProblem problem, int team) {
  __shared__ int32_t tables[kWarps][kSlots];
  __shared__ int32_t lists[kWarps][kMostShortColumns];
  __shared__ int32_t counts[kWarps];
  const Bsr& a = problem.a;
  const Bsr& b = problem.b;
  const int64_t row = global_thread() / kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (row == a.grid_rows && lane == 0 && problem.columns == nullptr) problem.offsets[row] = 0;
  if (row >= a.grid_rows) return;
  for (int slot = lane; slot < kSlots; slot += kWarpSize) tables[warp][slot] = -1;
  if (lane == 0) counts[warp] = 0;
  __syncwarp();

  const uint32_t last = a.offsets[row + 1];
  bool is_long = last - a.offsets[row] > kMostShortBlocks;
  for (uint32_t left = a.offsets[row] + lane / team; left < last && !is_long;
       left += kWarpSize / team) {
    const int32_t inner = a.columns[left];
    const uint32_t end = b.offsets[inner + 1];
    for (uint32_t right = b.offsets[inner] + lane % team; right < end && !is_long; right += team) {
      const int32_t column = b.columns[right];
      uint32_t slot = column * 0x9e3779b1U >> (32 - kSlotBits);
      int32_t found;
      while ((found = atomicCAS(&tables[warp][slot], -1, column)) >= 0 && found != column) {
        slot = (slot + 1) % kSlots;
      }
      if (found >= 0) continue;
      const int32_t place = atomicAdd(&counts[warp], 1);
      is_long = place >= kMostShortColumns;
      if (!is_long) lists[warp][place] = column;
    }
  }
  __syncwarp();

  const int32_t count = counts[warp];
  if (__any_sync(kAllLanes, is_long)) {
    if (lane == 0) problem.long_rows[1 + atomicAdd(problem.long_rows, 1)] = row;
  } else if (problem.columns == nullptr) {
    if (lane == 0) problem.offsets[row] = count;
  } else {
    for (int i = lane; i < count; i += kWarpSize) {
      const int32_t column = lists[warp][i];
      int32_t rank = 0;
      for (int j = 0; j < count; ++j) rank += lists[warp][j] < column;
      problem.columns[problem.offsets[row] + rank] = column;
    }
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    long_rows_kernel(const __grid_constant__ ProductProblem problem, int least_team) {
  // A thread reads this many neighbouring words. An odd number keeps a warp's in separate banks.
  constexpr int kWords = 33;
  constexpr int32_t kWindow = kThreads * kWords * 32;
  __shared__ uint32_t bitmap[kThreads * kWords];
  __shared__ int32_t counts[kThreads];
  __shared__ int32_t next_window;
  const Bsr& a = problem.a;
  const Bsr& b = problem.b;
  uint32_t* words = bitmap + threadIdx.x * kWords;
  for (uint32_t listed = blockIdx.x; listed < problem.long_rows[0]; listed += gridDim.x) {
    const int32_t row = problem.long_rows[1 + listed];
    const uint32_t last = a.offsets[row + 1];
    int team = least_team;
    while (team < kThreads && kThreads / team > last - a.offsets[row]) team *= 2;
    int32_t written = 0;
    for (int32_t window = 0; window != INT32_MAX;) {
      for (int i = 0; i < kWords; ++i) words[i] = 0;
      if (threadIdx.x == 0) next_window = INT32_MAX;
      __syncthreads();
      for (uint32_t left = a.offsets[row] + threadIdx.x / team; left < last;
           left += kThreads / team) {
        const int32_t inner = a.columns[left];
        const int32_t end = b.offsets[inner + 1];
        for (uint32_t right =
                 lower_bound(b.columns, b.offsets[inner], end, window) + threadIdx.x % team;
             right < end; right += team) {
          const int32_t bit = b.columns[right] - window;
          if (bit >= kWindow) {
            atomicMin(&next_window, window + bit);
            break;
          }
          atomicOr(&bitmap[bit / 32], 1U << bit % 32);
        }
      }
      __syncthreads();
      int32_t count = 0;
      for (int i = 0; i < kWords; ++i) count += __popc(words[i]);
      counts[threadIdx.x] = count;
      const int32_t first_column = window;
      window = next_window;
      __syncthreads();
      int32_t place = written;
#pragma unroll 8
      for (int i = 0; i < kThreads; ++i) {
        place += i < threadIdx.x ? counts[i] : 0;
        written += counts[i];
      }
      if (problem.columns == nullptr) continue;
      int32_t* to = problem.columns + problem.offsets[row] + place;
#pragma unroll 1
      for (int i = 0; i < kWords; ++i) {
        for (uint32_t bits = words[i]; bits != 0; bits &= bits - 1) {
          *to++ = first_column + (threadIdx.x * kWords + i) * 32 + __ffs(bits) - 1;
        }
      }
    }
    if (threadIdx.x == 0 && problem.columns == nullptr) problem.offsets[row] = written;
  }
}

/// A member takes one column of one block in b's row, so no two add to the same element.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    add_rows_kernel(const __grid_constant__ ProductProblem problem, int team) {
  const Bsr& a = problem.a;
  const Bsr& b = problem.b;
  const auto [row, member] = divide(global_thread(), team);
  if (row >= a.grid_rows || problem.is_long(row)) return;
  const uint32_t lanes = kAllLanes >> (kWarpSize - team) << (threadIdx.x % kWarpSize - member);
  const int32_t rows = a.block_rows;
  const int32_t terms = a.block_cols;
  const int32_t cols = b.block_cols;
  const int32_t begin = problem.offsets[row];
  const int32_t length = problem.offsets[row + 1] - begin;
  T* values = static_cast<T*>(problem.values) + int64_t{begin} * (rows * cols);
#pragma unroll 1
  for (int64_t i = member; i < int64_t{length} * (rows * cols); i += team) values[i] = 0;

  for (int32_t left = a.offsets[row]; left < a.offsets[row + 1]; ++left) {
    const int32_t first = b.offsets[a.columns[left]];
    const int64_t tasks = int64_t{b.offsets[a.columns[left] + 1] - first} * cols;
    const T* from_a = static_cast<const T*>(a.values) + int64_t{left} * (rows * terms);
    __syncwarp(lanes);
#pragma unroll 1
    for (int64_t task = member; task < tasks; task += team) {
      const auto [block, c] = divide(task, cols);
      const int64_t place =
          lower_bound(problem.columns + begin, 0, length, b.columns[first + block]);
      const T* from_b = static_cast<const T*>(b.values) + (first + block) * (terms * cols) + c;
      T* to = values + place * (rows * cols) + c;
#pragma unroll 1
      for (int32_t r = 0; r < rows; ++r) {
        auto sum = static_cast<Sum<T>>(to[r * cols]);
#pragma unroll 3
        for (int32_t term = 0; term < terms; ++term) {
          sum += static_cast<Sum<T>>(__ldg(from_a + r * terms + term)) *
                 static_cast<Sum<T>>(__ldg(from_b + term * cols));
        }
        to[r * cols] = static_cast<T>(sum);
      }
    }
  }
}

/// Enough threads for `each` of every block in an average row of b. It changes no bit.
int team_for_rows_of(const Bsr& b, int64_t each) {
  return team_for(3 * b.room * each / larger<int64_t>(2 * b.grid_rows, 1));
}

}  // namespace

void find_columns(const ProductProblem& problem, const Queue& queue) {
  const int64_t rows = problem.a.grid_rows;
  const int team = team_for_rows_of(problem.b, 1);
  clear(problem.long_rows, sizeof(int32_t), queue.stream);
  launch(short_rows_kernel, {ceil_div(rows + 1, kWarps), kThreads}, queue.stream, problem, team);
  launch(long_rows_kernel, {smaller<int64_t>(rows, 6 * queue.caps.sm_count), kThreads},
         queue.stream, problem, team);
}

void make_rows(const ProductProblem& problem, const Queue& queue) {
  gpu::find_columns(problem, queue);
  const int team = larger(team_for_rows_of(problem.b, problem.b.block_cols), 4);
  visit(WideTypes{}, problem.a.dtype, [&]<class T>(T) {
    launch(add_rows_kernel<T>, {ceil_div(problem.a.grid_rows * team, kThreads), kThreads},
           queue.stream, problem, team);
  });
}

#define RABBET_ARITHMETIC_OF(T)   \
  RABBET_FOR_EACH(AddSources<T>); \
  RABBET_FOR_EACH(MapValues<T>);  \
  RABBET_FOR_EACH(DotProducts<T>)

RABBET_FOR_EACH(ListBlocks);
RABBET_ARITHMETIC_OF(int8_t);
RABBET_ARITHMETIC_OF(int16_t);
RABBET_ARITHMETIC_OF(int32_t);
RABBET_ARITHMETIC_OF(int64_t);
RABBET_ARITHMETIC_OF(Float16);
RABBET_ARITHMETIC_OF(BFloat16);
RABBET_ARITHMETIC_OF(float);
RABBET_ARITHMETIC_OF(double);

}  // namespace rabbet::detail::gpu
