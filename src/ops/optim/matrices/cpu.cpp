#include "ops/optim/matrices/math.h"

namespace rabbet::detail::RABBET_TARGET {

void pass_over_matrices(MatrixPass pass, const MatrixProblem& problem, const TypedBatch& batch,
                        const Queue& queue) {
  pass_over_matrices_with<CpuRunner, float>(pass, problem, batch, queue.stream);
}

}  // namespace rabbet::detail::RABBET_TARGET
