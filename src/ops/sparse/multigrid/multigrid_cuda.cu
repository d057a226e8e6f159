#include <new>

#include "ops/sparse/for_each.cuh"
#include "ops/sparse/multigrid/aggregation.h"
#include "ops/sparse/multigrid/cycle_passes.h"
#include "ops/sparse/multigrid/hierarchy.h"
#include "ops/sparse/multigrid/transfer.h"

namespace rabbet::detail::gpu {

namespace {

/// kCols is the width of a block, or 0 for any.
template <int kCols>
__global__ void __launch_bounds__(kThreads, 6)
    multiply_and_relax_kernel(const __grid_constant__ Bsr matrix, const float* __restrict__ vector,
                              const __grid_constant__ Relax relax, int team_shift) {
  constexpr int kVector = kCols > 0 && kCols % 2 == 0 ? 2 : 1;
  using Vector = Pack<float, kVector>;
  const int team = 1 << team_shift;
  const int member = threadIdx.x & (team - 1);
  const int32_t rows = matrix.block_rows;
  const int32_t cols = kCols > 0 ? kCols : matrix.block_cols;
  const int64_t i = global_thread() >> team_shift;
  const auto [row, line] = divide(i, rows);
  float sum = 0;
  if (row < matrix.grid_rows) {
    const uint32_t end = __ldg(matrix.offsets + row + 1);
#pragma unroll(kCols == 0 ? 1 : kCols == 1 ? 4 : 2)
    for (uint32_t block = __ldg(matrix.offsets + row) + member; block < end; block += team) {
      const float* left =
          static_cast<const float*>(matrix.values) + (int64_t{block} * rows + line) * cols;
      const float* right = vector + int64_t{__ldg(matrix.columns + block)} * cols;
#pragma unroll(kCols == 0 ? 2 : kCols)
      for (int32_t c = 0; c < cols; c += kVector) {
        const Vector a = *reinterpret_cast<const Vector*>(left + c);
        const Vector b = *reinterpret_cast<const Vector*>(right + c);
#pragma unroll
        for (int e = 0; e < kVector; ++e) sum += a.values[e] * b.values[e];
      }
    }
  }
  sum = sum_over_team(sum, team);
  if (row < matrix.grid_rows && member == 0) relax.store(i, sum);
}

}  // namespace

void multiply_and_relax(const Bsr& matrix, const float* vector, const Relax& relax,
                        const Queue& queue) {
  constexpr int kBlocksEach = 6;  // The least that a thread takes of an average row.
  const int64_t lines = matrix.grid_rows * matrix.block_rows;
  const int team = team_for(matrix.room / matrix.grid_rows / kBlocksEach);
  const auto kernel = matrix.block_cols == 1   ? multiply_and_relax_kernel<1>
                      : matrix.block_cols == 3 ? multiply_and_relax_kernel<3>
                      : matrix.block_cols == 6 ? multiply_and_relax_kernel<6>
                                               : multiply_and_relax_kernel<0>;
  launch(kernel, {ceil_div(lines * team, kThreads), kThreads}, queue.stream, matrix, vector, relax,
         __builtin_ctz(team));
}

Owned<void> allocate_on_device(size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw std::bad_alloc();
  }
  check_cuda(status, "allocate memory");
  return {data, cudaFree};
}

RABBET_FOR_EACH(MeasureStrength);
RABBET_FOR_EACH(MeasureModes);
RABBET_FOR_EACH(FindStrongest);
RABBET_FOR_EACH(ListNeighbours);
RABBET_FOR_EACH(Nominate);
RABBET_FOR_EACH(SpreadRanks);
RABBET_FOR_EACH(FlagRoots);
RABBET_FOR_EACH(JoinAggregate);
RABBET_FOR_EACH(AimAtAggregates);
RABBET_FOR_EACH(InvertFactors);
RABBET_FOR_EACH(WeighBlocks);
RABBET_FOR_EACH(WeighModes);
RABBET_FOR_EACH(OverlapModes);
RABBET_FOR_EACH(CoarsenModes);
RABBET_FOR_EACH(SmoothModes);
RABBET_FOR_EACH(Eliminate);
RABBET_FOR_EACH(Relax);
RABBET_FOR_EACH(ClearExponent);
RABBET_FOR_EACH(FindExponent);
RABBET_FOR_EACH(Enter);
RABBET_FOR_EACH(Leave);
RABBET_FOR_EACH(ApplyInverse);
RABBET_TOTALS(Decide);
RABBET_TOTALS(CountTerms);
RABBET_TOTALS(CountLongRows);
RABBET_TOTALS(CompareIndices);
RABBET_TOTALS(CompareFlags);

}  // namespace rabbet::detail::gpu
