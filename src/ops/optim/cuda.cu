#include "ops/optim/math.h"

namespace rabbet::detail::gpu {

void step_lists(const AnyRule& rule, const StepOptions& options, const StepScalars& scalars,
                const TypedBatch& batch, const Queue& queue) {
  step_lists_with<GpuRunner>(rule, options, scalars, batch, queue.stream);
}

}  // namespace rabbet::detail::gpu
