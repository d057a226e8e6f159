#include "ops/optim/matrices/math.h"

namespace rabbet::detail::gpu {

void pass_over_matrices(MatrixPass pass, const MatrixProblem& problem, const TypedBatch& batch,
                        const Queue& queue) {
  pass_over_matrices_with<GpuRunner, Float16>(pass, problem, batch, queue.stream);
}

}  // namespace rabbet::detail::gpu
