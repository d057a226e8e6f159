// The elementwise parts of Muon's step, for some matrices of one group on one device. The caller
// runs these passes in order, and orthogonalises the directions between the last two.
//
//   kMeasure   sums[i] = the sum of the squares of matrix i's direction; nothing else is written
//   kDirect    buffer    = momentum * buffer + (1 - momentum) * g
//              direction = nesterov ? momentum * buffer + (1 - momentum) * g : buffer
//              and the direction is stored, divided by max(sqrt(sums[i]), eps)
//   kDescend   param = param * (1 - lr * weight_decay) - lr * lr_factor * direction
//
// g is the gradient as rabbet/optim.h gives it. The norm has a pass of its own because a direction
// fits float16 only once it has been divided, and because ranks add up their shards' sums.
#pragma once

#include <vector>

#include "ops/optim/matrices/kernels.h"

namespace rabbet::detail {

/// One matrix, or several along the first of three axes. The views have one shape.
struct MatrixStack {
  TensorView param;
  TensorView grad;
  TensorView buffer;
  TensorView directions;
  std::optional<TensorView> ema;
  std::optional<TensorView> master;
  MatrixRecord record;
  uint32_t first_position;  ///< Becomes Entry::first_position of the first matrix.

  [[nodiscard]] int64_t count() const { return param.ndim() == 3 ? param.shape[0] : 1; }
};

class MatrixPasses {
 public:
  /// The views need not outlive the call. `sums` has room for each of their matrices.
  MatrixPasses(const char* op, const rules::Muon& rule, const StepOptions& options,
               const StepScalars& scalars, std::span<const MatrixStack> stacks, double* sums);

  /// Runs one pass, or with no context only returns the size of its workspace.
  size_t size_or_run(MatrixPass pass, Device device, const Context* ctx) const;

 private:
  MatrixProblem problem_;
  std::vector<MatrixRecord> records_;
  std::vector<ListPlan> plans_;  ///< One for each MatrixPass.
};

}  // namespace rabbet::detail
