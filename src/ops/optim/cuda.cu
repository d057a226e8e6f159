#include "ops/optim/math.h"

namespace rabbet::detail::gpu {

void step_lists(const StepProblem& problem, const StepScalars& scalars, const TypedBatch& batch,
                const Queue& queue) {
  step_lists_with<GpuRunner>(problem, scalars, batch, queue.stream);
}

}  // namespace rabbet::detail::gpu
