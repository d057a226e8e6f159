#include "ops/sparse/solve/system.h"

#include <cfloat>
#include <cmath>

#include "core/copy.h"
#include "ops/sparse/for_each.h"
#include "ops/sparse/solve/checks.h"

namespace rabbet::detail {
namespace {

/// The norm whose sums were the `index`-th that the last pass formed.
double norm_of(const SolveState& state, int64_t index) {
  const double* sums = state.totals + index * kNormSums;
  if (sums[1] < 0x1p-800) return std::sqrt(sums[0]) / kNormScale;
  return std::isinf(sums[1]) ? std::sqrt(sums[2]) * kNormScale : std::sqrt(sums[1]);
}

}  // namespace

LinearSystem::LinearSystem(Frame& frame, const Bsr& matrix, const std::optional<TensorView>& fixed)
    : residual_plan_(frame, matrix, 1, true) {
  problem.matrix = matrix;
  if (fixed) problem.fixed = static_cast<const uint8_t*>(frame.dense_input(*fixed));
  problem.residual = frame.take<double>(problem.size());
  problem.state = frame.take<SolveState>(1);
  problem.parts = frame.take<double>(int64_t{kMostSums} * kMostParts);
}

void* LinearSystem::take_vector(Frame& frame) const {
  return frame.take_rows(problem.matrix.dtype, problem.size(), 1, 1).data;
}

double LinearSystem::precision() const {
  return problem.matrix.dtype == DType::kFloat32 ? FLT_EPSILON : DBL_EPSILON;
}

void LinearSystem::start(const Queue& queue) {
  queue_ = queue;
  RABBET_KERNEL(queue.caps, prepare_solve)(problem, queue);
}

double LinearSystem::true_residual(const void* x) {
  RABBET_KERNEL(queue_.caps, multiply)({problem.matrix, x, problem.residual, 1, residual_plan_},
                                       queue_);
  run(Pass::kResidual);
  return norm_of(state(), 0);
}

BackwardError LinearSystem::backward_error(const void* x) {
  run(Pass::kBackwardError, x);
  const SolveState sums = state();
  const double error = norm_of(sums, 0);
  const double size = norm_of(sums, 1);
  if (error == 0) return {0, 0};
  // This is the typical diagonal entry of the equations where the error lies.
  const double stiffness = error / norm_of(sums, 2);
  return {error / size, stiffness * size};
}

bool LinearSystem::is_symmetric(const void* reached) {
  run(Pass::kAsymmetry, reached);
  return state().totals[0] == 0;
}

void LinearSystem::run(Pass pass, const void* from, void* to) {
  problem.from = from;
  problem.to = to;
  RABBET_KERNEL(queue_.caps, run_pass)(pass, problem, queue_);
}

void LinearSystem::copy_vector(void* to, const void* from) const {
  const DType dtype = problem.matrix.dtype;
  copy({to, dtype, {problem.size()}}, {from, dtype, {problem.size()}}, queue_);
}

SolveState LinearSystem::state() const { return read_back(queue_, problem.state, 1)[0]; }

}  // namespace rabbet::detail
