#include <new>

#include "ops/sparse/for_each.cuh"
#include "ops/sparse/multigrid/aggregation.h"
#include "ops/sparse/multigrid/cycle_passes.h"
#include "ops/sparse/multigrid/hierarchy.h"
#include "ops/sparse/multigrid/transfer.h"

namespace rabbet::detail::gpu {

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
RABBET_FOR_EACH(ListTargets);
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
RABBET_TOTALS(Narrow);
RABBET_TOTALS(CountTerms);
RABBET_TOTALS(CountLongRows);
RABBET_TOTALS(CompareIndices);
RABBET_TOTALS(CompareFlags);

}  // namespace rabbet::detail::gpu
