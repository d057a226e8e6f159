// The projection and its gradients on ordinary cores, for what tensor cores are not given: more
// than four streams, float64, and rows that are not a whole number of 16-byte pieces. A token's
// streams are one flat row here.
#include "ops/mhc/layer/runs.cuh"
#include "ops/mhc/sinkhorn/gates.h"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kTokens = MhcForwardPlan::kGeneralTokens;
constexpr int kStep = MhcForwardPlan::kGeneralStep;

/// Fills a tile from a matrix with rows of `length`, and with zeros past its edges.
template <class T, int kRows, int kPitch>
__device__ __forceinline__ void load_tile(T (&tile)[kRows][kPitch], const void* matrix, DType dtype,
                                          int64_t first_row, int64_t rows, int64_t first_column,
                                          int64_t length) {
  static_assert(kStep == kWarpSize);
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  visit_on_device(SummedIn<T>{}, dtype, [&]<class Stored>(Stored) {
    Stored values[kRows / kWarps] = {};
#pragma unroll
    for (int i = 0; i < kRows / kWarps; ++i) {
      const int64_t row = first_row + i * kWarps + warp;
      if (row >= rows || first_column + lane >= length) continue;
      values[i] = static_cast<const Stored*>(matrix)[row * length + first_column + lane];
    }
#pragma unroll
    for (int i = 0; i < kRows / kWarps; ++i)
      tile[i * kWarps + warp][lane] = static_cast<T>(values[i]);
  });
}

/// A lane takes two tokens, and a warp every eighth row of the weight. The columns are dealt to the
/// slices kStep at a time.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, sizeof(T) == 4 ? 2 : 1)
    project_kernel(const __grid_constant__ MhcPreProblem problem) {
  constexpr int kWide = kPieceValues<T>;
  constexpr int kWarpRows = kMostMixRows / kWarps;
  using Values = Run<T>;
  __shared__ __align__(16) T x[kTokens][kStep + kWide];
  __shared__ __align__(16) T weight[kMostMixRows][kStep];
  const MhcShape& shape = problem.gates.shape;
  const int rows = problem.gates.gating.rows;
  const auto [group, slice] = divide(blockIdx.x, problem.plan.slices);
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;

  T sums[2][kWarpRows + 1] = {};
  for (int64_t first = slice * kStep; first < shape.length();
       first += problem.plan.slices * kStep) {
    load_tile(x, problem.x, shape.dtype, group * kTokens, shape.tokens, first, shape.length());
    load_tile(weight, problem.weight.data, problem.weight.dtype, 0, rows, first, shape.length());
    __syncthreads();
    // Summing each step apart keeps the rounding of a long row small.
    T step_sums[2][kWarpRows + 1] = {};
#pragma unroll 1
    for (int k = 0; k < kStep; k += kWide) {
      const Values own[] = {Values::at(&x[lane][k]), Values::at(&x[lane + kWarpSize][k])};
      const auto add = [&](int r, const Values& first_factor, const Values& second_factor) {
#pragma unroll
        for (int i = 0; i < kWide; ++i) {
          step_sums[0][r] = multiply_add(own[0][i], first_factor[i], step_sums[0][r]);
          step_sums[1][r] = multiply_add(own[1][i], second_factor[i], step_sums[1][r]);
        }
      };
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        if (r * kWarps >= rows) break;
        const Values factor = Values::at(&weight[r * kWarps + warp][k]);
        add(r, factor, factor);
      }
      if (warp == 0) add(kWarpRows, own[0], own[1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * (kWarpRows + 1); ++i) sums[i % 2][i / 2] += step_sums[i % 2][i / 2];
    __syncthreads();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t token = group * kTokens + half * kWarpSize + lane;
    if (token >= shape.tokens) continue;
    T* shares =
        static_cast<T*>(problem.gates.mixes.data) + (slice * shape.tokens + token) * (rows + 1);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      if (r * kWarps + warp < rows) shares[r * kWarps + warp] = sums[half][r];
    }
    if (warp == 0) shares[rows] = sums[half][kWarpRows];
  }
}

constexpr int kColumns = MhcBackwardPlan::kGeneralColumns;

/// A thread owns a column. It holds that column of the weight, to make grad_x, or with kOfWeight
/// that of the weight's gradient. There are not enough registers for both.
template <class T, bool kOfWeight>
__global__ void __launch_bounds__(kColumns, sizeof(T) == 4 ? 3 : 2)
    project_backward_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  constexpr int kAtOnce = 16 / sizeof(T);
  constexpr int kPitch = slopes_for(kMaxStreams).size;
  __shared__ __align__(16) T slopes[kTileTokens][kPitch];
  const MhcShape& shape = problem.gates.shape;
  const MhcSlopes at = slopes_for(shape.n);
  const int rows = problem.gates.gating.rows;
  const int64_t length = shape.length();
  const auto [group, slice] = divide(blockIdx.x, problem.plan.slices);
  const bool inside = slice * kColumns + threadIdx.x < length;
  const int64_t column = inside ? slice * kColumns + threadIdx.x : 0;
  const auto [j, c] = divide(column, shape.width);

  T held[kMostMixRows] = {};
  if constexpr (!kOfWeight) {
    visit_on_device(SummedIn<T>{}, problem.weight.dtype, [&]<class Stored>(Stored) {
      const Stored* from = static_cast<const Stored*>(problem.weight.data) + column;
#pragma unroll
      for (int r = 0; r < kMostMixRows; ++r, from += length)
        held[r] = r < rows ? static_cast<T>(*from) : 0;
    });
  }

  for (int64_t first = group * kTileTokens; first < shape.tokens;
       first += problem.plan.groups * kTileTokens) {
    const int tokens = smaller(shape.tokens - first, kTileTokens);
    __syncthreads();
    if (threadIdx.x < at.size) {
      const T* from = static_cast<const T*>(problem.gates.out.data) + first * at.size + threadIdx.x;
#pragma unroll 4
      for (int t = 0; t < kTileTokens; ++t)
        slopes[t][threadIdx.x] = t < tokens ? from[t * at.size] : 0;
    }
    __syncthreads();

#pragma unroll 1
    for (int t = 0; t < tokens; t += kAtOnce) {
      // The values of x for the weight's gradient, and otherwise the sums for x's.
      T values[kAtOnce] = {};
      visit_on_device(SummedIn<T>{}, shape.dtype, [&]<class Stored>(Stored) {
        const auto read = [&](const void* array, int64_t pitch, int64_t index, int i) {
          const int64_t token = first + min(t + i, tokens - 1);
          return static_cast<T>(static_cast<const Stored*>(array)[token * pitch + index]);
        };
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          values[i] = read(problem.x, length, column, i);
          if constexpr (kOfWeight) continue;
          values[i] = slopes[t + i][at.shrink] * values[i] +
                      slopes[t + i][at.pre + j] * read(problem.grad_u, shape.width, c, i);
        }
      });
#pragma unroll
      for (int first_row = 0; first_row < kMostMixRows; first_row += 8) {
        if (first_row >= rows) break;
#pragma unroll
        for (int k = 0; k < 8 * kAtOnce; ++k) {
          const int i = k / 8;
          const int r = first_row + k % 8;
          if constexpr (kOfWeight) {
            held[r] = multiply_add(slopes[t + i][r], values[i], held[r]);
          } else {
            values[i] = multiply_add(slopes[t + i][r], held[r], values[i]);
          }
        }
      }
      if (kOfWeight || !inside) continue;
      visit_on_device(SummedIn<T>{}, shape.dtype, [&]<class Stored>(Stored) {
        using Value = Run<Stored, 1>;
        const auto* addend = static_cast<const Stored*>(problem.addend);
        const int64_t index = (first + t) * length + column;
        Value addends[kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (addend != nullptr && t + i < tokens)
            addends[i] = Value::at(addend + index + i * length);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (t + i >= tokens) continue;
          (Value::of([&](int) { return values[i]; }) + addends[i])
              .store(static_cast<Stored*>(problem.grad_x) + index + i * length);
        }
      });
    }
  }

  if (!kOfWeight || !inside) return;
  visit_on_device(SummedIn<T>{}, problem.group_sums.dtype, [&]<class Stored>(Stored) {
    Stored* to = static_cast<Stored*>(problem.group_sums.data) + group * rows * length + column;
#pragma unroll
    for (int r = 0; r < kMostMixRows; ++r, to += length) {
      if (r < rows) *to = static_cast<Stored>(held[r]);
    }
  });
}

}  // namespace

void project_in_general(const MhcPreProblem& problem, const Queue& queue) {
  visit<float, double>(problem.gates.shape.sum_dtype(), [&]<class T>(T) {
    launch(project_kernel<T>, {problem.plan.slices * problem.plan.groups, kWarps * kWarpSize},
           queue.stream, problem);
  });
}

void project_backward_in_general(const MhcPreBackwardProblem& problem, const Queue& queue) {
  const Grid grid{problem.plan.slices * problem.plan.groups, kColumns};
  visit<float, double>(problem.gates.shape.sum_dtype(), [&]<class T>(T) {
    launch(project_backward_kernel<T, false>, grid, queue.stream, problem);
    launch(project_backward_kernel<T, true>, grid, queue.stream, problem);
  });
}

}  // namespace rabbet::detail::gpu
