// A square team of kSide x kSide threads owns a matrix, and each thread a kTile x kTile tile. Up
// to 4 x 4 the team is one thread, and nothing is exchanged. Larger teams sum through shuffles;
// those that span several warps swap their column sums through shared memory.
#pragma once

#include "cuda/scalar.cuh"
#include "ops/mhc/sinkhorn/math.h"

namespace rabbet::detail::gpu {

template <class T, int kTile, int kSide, int kThreads>
struct MatrixTeam {
  static constexpr int kSize = kSide * kSide;
  static constexpr int kRowTerms = kSide;
  static constexpr int kColumnTerms = kSide;
  static_assert(kSide <= kWarpSize && kThreads % kSize == 0);

  // How many of the tile's rows and columns are inside the matrix. They may be negative.
  int rows;
  int columns;
  T floor_value;

  /// A team past the last matrix works on padding, since it must join the shuffles and barriers.
  __device__ static MatrixTeam of(bool has_matrix, int n, double floor) {
    return {has_matrix ? n - row() * kTile : 0, n - column() * kTile, static_cast<T>(floor)};
  }

  __device__ static int row() { return threadIdx.x % kSize / kSide; }
  __device__ static int column() { return threadIdx.x % kSide; }

  __device__ T row_max(T value) const {
#pragma unroll
    for (int step = 1; step < kSide; step *= 2) {
      value = larger(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }

  __device__ T row_sum(T value) const { return sum_over_team(value, kSide); }

  __device__ void column_sums(T (&sums)[kTile]) const {
#pragma unroll
    for (int step = kSide; step < smaller(kSize, kWarpSize); step *= 2) {
#pragma unroll
      for (T& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, step);
    }
    if constexpr (kSize > kWarpSize) {
      __shared__ T exchange[kTile][kThreads];
      __syncthreads();
#pragma unroll
      for (int c = 0; c < kTile; ++c) exchange[c][threadIdx.x] = sums[c];
      __syncthreads();
      const int first = threadIdx.x / kSize * kSize + column();
#pragma unroll
      for (int c = 0; c < kTile; ++c) {
        sums[c] = exchange[c][first];
#pragma unroll
        for (int other = kWarpSize; other < kSize; other += kWarpSize) {
          sums[c] += exchange[c][first + other];
        }
      }
    }
  }

  __device__ bool inside(int r, int c) const { return r < rows && c < columns; }
  __device__ T floor(int r, int c) const { return inside(r, c) ? floor_value : 0; }

  template <class Stored>
  __device__ void load(T (&tile)[kTile][kTile], const Stored* matrix, int n, T padding) const {
    const Stored* from = matrix + (row() * n + column()) * kTile;
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
#pragma unroll
      for (int c = 0; c < kTile; ++c) {
        tile[r][c] = inside(r, c) ? static_cast<T>(from[r * n + c]) : padding;
      }
    }
  }

  template <class Stored>
  __device__ void store(const T (&tile)[kTile][kTile], Stored* matrix, int n) const {
    Stored* to = matrix + (row() * n + column()) * kTile;
#pragma unroll
    for (int r = 0; r < kTile; ++r) {
#pragma unroll
      for (int c = 0; c < kTile; ++c) {
        if (inside(r, c)) to[r * n + c] = static_cast<Stored>(tile[r][c]);
      }
    }
  }
};

}  // namespace rabbet::detail::gpu
