#include "ops/sparse/for_each.cuh"
#include "ops/sparse/solve/unsymmetric_passes.h"
#include "ops/sparse/solve/vectors.h"

namespace rabbet::detail::gpu {

RABBET_FOR_EACH(Combine);
RABBET_TOTALS(Dots);
RABBET_FOR_EACH(Noise);
RABBET_FOR_EACH(FindStiffness);
RABBET_FOR_EACH(InvertDiagonal);
RABBET_FOR_EACH(ApplyInverses);

}  // namespace rabbet::detail::gpu
