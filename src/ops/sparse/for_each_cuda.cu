#include "ops/sparse/assembly/widening.h"
#include "ops/sparse/for_each.cuh"
#include "ops/sparse/running_sums.h"

namespace rabbet::detail::gpu {

RABBET_FOR_EACH(SumRuns);
RABBET_FOR_EACH(WidenIndices);

void read_back(const Queue& queue, void* to, const void* from, int64_t bytes) {
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copy to the host");
  check_cuda(cudaStreamSynchronize(stream), "wait for a stream");
}

}  // namespace rabbet::detail::gpu
