#include "ops/sparse/solve/solver.h"

#include <cmath>
#include <limits>
#include <utility>

namespace rabbet::detail {

using sparse::CgStop;

Solver::Solver(Frame& frame, LinearSystem& system, const sparse::CgOptions& options)
    : system_(system),
      problem_(system.problem),
      options_(options),
      maxiter_(options.maxiter.value_or(10 * problem_.size())),
      candidate_(system.take_vector(frame)),
      step_plan_(frame, problem_.matrix, 1) {
  if (options.multigrid != nullptr && !options.precondition) {
    cycle_.emplace(frame, hierarchy_of(*options.multigrid));
  }
}

void Solver::start(const char* op, const Queue& queue) {
  if (cycle_) cycle_->check_fixed(op, problem_.fixed, problem_.parts, queue);
  system_.start(queue);
  prepare();
}

sparse::CgResult Solver::solve(const void* b, const void* x0, void* x) {
  result_ = {};
  problem_.b = b;
  x_ = x;
  system_.run(Pass::kKeepFixed, x0, x);
  result_.residual = result_.b_norm = system_.true_residual(x);
  if (result_.b_norm == 0) return result_;
  if (x0 != nullptr) {
    system_.copy_vector(x, x0);
    result_.residual = system_.true_residual(x);
  }
  bound_ = larger(options_.rtol * result_.b_norm, options_.atol);
  const bool finite = std::isfinite(result_.b_norm) && std::isfinite(result_.residual);
  result_.stop = finite ? meet_bound() : CgStop::kBreakdown;
  if (result_.stop == CgStop::kConverged) result_.stop = meet_bound_despite_penalties();
  result_.converged = result_.stop == CgStop::kConverged;
  return result_;
}

/// A penalty of 1e12 in one equation makes |b| so large that the bound is met while the other
/// equations are still unsolved. The backward error shows that, when it has fewer than half of the
/// digits that rtol asks for. The solve then goes on until it has them all.
CgStop Solver::meet_bound_despite_penalties() {
  if (result_.residual <= options_.atol) return CgStop::kConverged;
  const double wanted = larger(options_.rtol, system_.precision());
  BackwardError error = system_.backward_error(x_);
  const auto acceptable = [&] {
    return !(error.share > std::sqrt(wanted)) || result_.residual <= options_.atol;
  };
  if (acceptable()) return CgStop::kConverged;

  while (result_.iterations < maxiter_ && result_.residual > options_.atol) {
    const double target = larger(smaller(wanted * error.unit_residual, bound_), options_.atol);
    const std::optional<double> tried = try_run(target);
    if (!tried) return CgStop::kNotSymmetric;
    const double residual = *tried;
    const BackwardError next = system_.backward_error(candidate_);
    if (!(residual <= bound_ && next.share < kHelpfulShare * error.share)) break;
    keep_candidate(residual);
    error = next;
    if (error.share <= larger(wanted, kRoundingErrors * system_.precision())) break;
  }
  return acceptable() ? CgStop::kConverged : CgStop::kPenalties;
}

void Solver::keep_candidate(double residual) {
  system_.copy_vector(x_, candidate_);
  result_.residual = residual;
}

double Solver::residual_scale() const {
  return std::ldexp(1.0, std::ilogb(larger(result_.residual, std::numeric_limits<double>::min())));
}

void Solver::multiply(const void* x, void* out, const int32_t* stopped) {
  const Queue& queue = system_.queue();
  RABBET_KERNEL(queue.caps, multiply)(
      {problem_.matrix, x, out, 1, step_plan_, std::exchange(stepped_, true), stopped}, queue);
}

void Solver::precondition_apart(const void* r, void* z) {
  const Queue& queue = system_.queue();
  if (cycle_) return cycle_->apply(r, z, queue);
  const Device device = queue.caps.cuda ? Device::cuda(queue.caps.index) : Device::cpu();
  const DType dtype = problem_.matrix.dtype;
  options_.precondition({r, dtype, {problem_.size()}, device},
                        {z, dtype, {problem_.size()}, device}, {device, queue.stream});
}

}  // namespace rabbet::detail
