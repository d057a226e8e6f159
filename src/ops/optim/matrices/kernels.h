#pragma once

#include "ops/optim/kernels.h"

namespace rabbet::detail {

/// What each pass does is told in passes.h. Its entries hold these lists, in this order:
enum class MatrixPass : uint8_t {
  kMeasure,  ///< The momentum and the gradient.
  kDirect,   ///< The momentum, the direction and the gradient.
  kDescend,  ///< The parameter, the direction, the EMA and the master. The last two may be null.
};

/// What the kernels know of one matrix besides its lists.
struct MatrixRecord {
  const float* counter;  ///< The step of its parameter, or null if that is not counted.
  double lr_factor;
  int32_t parameter;  ///< The index of its parameter, for the random bits.
};

/// An entry's index is its place in `records` and in `sums`.
struct MatrixProblem {
  rules::Muon rule;
  StepOptions options;
  StepScalars scalars;
  const MatrixRecord* records;  ///< On the host.
  double* sums;
  double* partials;  ///< For kMeasure: one for each chunk.
};

/// Directions are float16 on a GPU, and float32 on the CPU, few of which multiply float16 quickly.
constexpr DType direction_dtype(bool on_gpu) { return on_gpu ? DType::kFloat16 : DType::kFloat32; }

RABBET_DECLARE_KERNELS(void pass_over_matrices(MatrixPass pass, const MatrixProblem& problem,
                                               const TypedBatch& batch, const Queue& queue);)

}  // namespace rabbet::detail
