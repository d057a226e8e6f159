#include "ops/sparse/solve/cg.h"

#include <cmath>
#include <limits>
#include <utility>

namespace rabbet::detail {
namespace {

using sparse::CgStop;

/// The host looks at the recurrence after this many steps. The first look comes early, for the
/// systems that need only a few.
constexpr int64_t kStepsToFirstLook = 8;
constexpr int64_t kStepsToNextLook = 32;
/// After this many steps, and each time that they double, a run must have helped since the last
/// time. If it has not, the host asks whether asymmetry is the cause.
constexpr int64_t kStepsToFirstReview = 256;
/// Work has helped if it leaves less than this share of the residual.
constexpr double kHelpfulShare = 0.9;
constexpr double kHelpfulShareAtBreakdown = 0.01;

/// Rounding x alone leaves a backward error of up to this many times the precision.
constexpr double kRoundingErrors = 16;

}  // namespace

ConjugateGradients::ConjugateGradients(Frame& frame, LinearSystem& system,
                                       const sparse::CgOptions& options)
    : system_(system),
      problem_(system.problem),
      options_(options),
      maxiter_(options.maxiter.value_or(10 * problem_.size())),
      step_plan_(frame, problem_.matrix, 1),
      origin_(system.take_vector(frame)),
      candidate_(system.take_vector(frame)) {
  for (void** vector : {&problem_.corrections[0], &problem_.corrections[1], &problem_.r,
                        &problem_.next_r, &problem_.z, &problem_.p, &problem_.q}) {
    *vector = system.take_vector(frame);
  }
  if (options.preconditioner == sparse::Preconditioner::kBlockJacobi) {
    const Bsr& matrix = problem_.matrix;
    problem_.inverses = frame.take_rows(matrix.dtype, problem_.size(), matrix.block_rows, 1).data;
    problem_.elimination = frame.take<double>(problem_.size() * matrix.block_rows);
  }
}

sparse::CgResult ConjugateGradients::solve(const void* x0, void* x, const Queue& queue) {
  if (problem_.size() == 0) return result_;
  x_ = x;
  system_.start(queue);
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

/// On success, the system's residual is that of x_.
CgStop ConjugateGradients::meet_bound() {
  bool broke_down = false;
  for (int runs = 0; result_.residual > bound_; ++runs) {
    if (result_.iterations == maxiter_) return CgStop::kMaxiter;
    const double before = result_.residual;
    // Rounding spoiled the last run, so the next leaves more of the bound to it.
    const Run run = recur(std::ldexp(bound_, -smaller(runs, 3)), true);
    const double residual = try_correction(run.state.latest);
    const bool is_record = run.state.record.vector == run.state.latest;
    const bool uncontested = residual < result_.residual && (is_record || residual <= bound_);
    const bool prefers_latest = uncontested || (runs == 0 && error_has_fallen(run, residual));
    if (prefers_latest || residual < result_.residual) keep_candidate(residual);
    if (!prefers_latest && !is_record) see_record(run.state.record);

    if (result_.residual > bound_) {
      if (run.unsymmetric) return CgStop::kNotSymmetric;
      // Rounding can make a singular matrix break down, and a new run may still do better.
      broke_down = broke_down || run.state.stopped == SolveState::kBrokeDown;
      const bool helped =
          result_.residual < (broke_down ? kHelpfulShareAtBreakdown : kHelpfulShare) * before ||
          (runs == 0 && prefers_latest && !broke_down);
      if (!helped || result_.iterations == maxiter_) {
        return broke_down                       ? CgStop::kBreakdown
               : result_.iterations == maxiter_ ? CgStop::kMaxiter
                                                : CgStop::kStalled;
      }
    }
    if (!uncontested) system_.true_residual(x_);
  }
  return CgStop::kConverged;
}

/// A penalty of 1e12 in one equation makes |b| so large that the bound is met while the other
/// equations are still unsolved. The backward error shows that, when it has fewer than half of the
/// digits that rtol asks for. The solve then goes on until it has them all.
CgStop ConjugateGradients::meet_bound_despite_penalties() {
  if (result_.residual <= options_.atol) return CgStop::kConverged;
  const double wanted = larger(options_.rtol, system_.precision());
  BackwardError error = system_.backward_error(x_);
  const auto acceptable = [&] {
    return !(error.share > std::sqrt(wanted)) || result_.residual <= options_.atol;
  };
  if (acceptable()) return CgStop::kConverged;

  while (result_.iterations < maxiter_ && result_.residual > options_.atol) {
    const double target = larger(smaller(wanted * error.unit_residual, bound_), options_.atol);
    const Run run = recur(target, false);
    if (run.unsymmetric) return CgStop::kNotSymmetric;
    const double residual = try_correction(run.state.latest);
    const BackwardError next = system_.backward_error(candidate_);
    if (!(residual <= bound_ && next.share < kHelpfulShare * error.share)) break;
    keep_candidate(residual);
    error = next;
    if (error.share <= larger(wanted, kRoundingErrors * system_.precision())) break;
  }
  return acceptable() ? CgStop::kConverged : CgStop::kPenalties;
}

/// One run from x_, whose residual the system must hold, until the recurrence's own residual is at
/// most `target`. If it `keeps_records`, x_ is replaced on the way by any that is better.
ConjugateGradients::Run ConjugateGradients::recur(double target, bool keeps_records) {
  const double norm = result_.residual;
  problem_.scale = std::ldexp(1.0, std::ilogb(larger(norm, std::numeric_limits<double>::min())));
  problem_.inverse_scale = 1 / problem_.scale;
  // Past the square of the precision, a run would only make its vectors underflow.
  const double least = norm / problem_.scale * system_.precision() * system_.precision();
  const double scaled = larger(target / problem_.scale, least);
  problem_.target = scaled * scaled;
  problem_.seen_step = keeps_records ? 0 : INT64_MAX;
  kept_gain_ = 0;
  system_.copy_vector(origin_, x_);
  system_.run(Pass::kStart);

  const int64_t most_steps = maxiter_ - result_.iterations;
  int64_t next_review = kStepsToFirstReview;
  double helpful_r_dot_r = std::pow(kHelpfulShare * norm / problem_.scale, 2);
  Run run{};
  SolveState& state = run.state;
  while (state.stopped == 0 && state.steps < most_steps && !run.unsymmetric) {
    take_steps(
        smaller(state.steps == 0 ? kStepsToFirstLook : kStepsToNextLook, most_steps - state.steps));
    state = system_.state();
    if (state.record.held != 0) see_record(state.record);
    if (state.stopped == SolveState::kBrokeDown) {
      run.unsymmetric = !system_.is_symmetric(problem_.p);
    } else if (state.stopped == 0 && state.steps == most_steps) {
      run.unsymmetric = asymmetry_harms(state);
    } else if (state.stopped == 0 && state.steps >= next_review) {
      run.unsymmetric = state.record.r_dot_r > helpful_r_dot_r && asymmetry_harms(state);
      helpful_r_dot_r = kHelpfulShare * kHelpfulShare * state.record.r_dot_r;
      next_review *= 2;
    }
  }
  result_.iterations += state.steps;
  return run;
}

void ConjugateGradients::take_steps(int64_t steps) {
  const Queue& queue = system_.queue();
  for (; steps > 0; --steps) {
    interruption_.throw_if_requested();
    RABBET_KERNEL(queue.caps, multiply)({problem_.matrix, problem_.p, problem_.q, 1, step_plan_,
                                         std::exchange(stepped_, true), &problem_.state->stopped},
                                        queue);
    system_.run(Pass::kCurvature);
    system_.run(Pass::kMove);
    system_.run(Pass::kTurn);
    std::swap(problem_.r, problem_.next_r);
  }
}

/// For a run that has not stopped. With a symmetric matrix each residual is orthogonal to the one
/// before it, which is cheap to test. A matrix that nearly keeps that is solved all the same.
bool ConjugateGradients::asymmetry_harms(const SolveState& state) {
  constexpr double kHarmlessCosine = 0.1;
  system_.run(Pass::kOverlap);
  // r . z before the last step was r_dot_z / beta.
  const double cosine = system_.state().totals[0] * std::sqrt(state.beta) / state.r_dot_z;
  return std::abs(cosine) > kHarmlessCosine && !system_.is_symmetric(problem_.p);
}

/// Makes the candidate from one of the run's two corrections, and returns its true residual.
double ConjugateGradients::try_correction(int32_t vector) {
  system_.copy_vector(candidate_, origin_);
  system_.run(Pass::kCorrect, problem_.corrections[vector], candidate_);
  return system_.true_residual(candidate_);
}

void ConjugateGradients::keep_candidate(double residual) {
  system_.copy_vector(x_, candidate_);
  result_.residual = residual;
}

/// Keeps the record if its true residual is the best so far, and lets the recurrence replace it.
void ConjugateGradients::see_record(const Record& record) {
  if (record.step <= problem_.seen_step) return;
  problem_.seen_step = record.step;
  if (const double residual = try_correction(record.vector); residual < result_.residual) {
    keep_candidate(residual);
    kept_gain_ = record.gain;
  }
}

/// Whether the run's last x, which is the candidate, is better than x_ and the record although its
/// `residual` is larger. With a positive definite matrix every step lowers the error, while the
/// residual may rise for hundreds of steps. But it also rises as x drifts along a direction that
/// the matrix nearly maps to 0.
bool ConjugateGradients::error_has_fallen(const Run& run, double residual) {
  // The residual can rise by the square root of the condition number, which is this at 1 /
  // float32's precision.
  constexpr double kMostRise = 4096;
  constexpr double kNegligibleGain = 1e-6;
  const SolveState& state = run.state;
  const bool met = state.stopped == SolveState::kMet;
  // Exact arithmetic would have ended in as many steps as there are unknowns.
  const bool cut_short = state.stopped == 0 && !run.unsymmetric && state.steps < problem_.size();
  if (!(met || cut_short) || result_.residual <= bound_) return false;

  // The candidate's rival is whichever of those two has the least residual.
  double least = result_.residual;
  double gain_at_least = kept_gain_;
  if (const double of_record = std::sqrt(state.record.r_dot_r) * problem_.scale;
      state.record.vector != state.latest && of_record < least) {
    least = of_record;
    gain_at_least = state.record.gain;
  }
  if (!(residual <= kMostRise * least)) return false;
  if (state.gain - gain_at_least <= kNegligibleGain * state.gain) return false;

  // Once only rounding errors were left, any further move was drift. For a run that was cut short,
  // the candidate's backward error gives a fair estimate of the rival's, and saves a product.
  const double rounding = kRoundingErrors * system_.precision();
  if (cut_short) return system_.backward_error(candidate_).share * (least / residual) > rounding;
  if (residual <= 2 * least) return true;
  system_.true_residual(x_);
  return system_.backward_error(x_).share > rounding;
}

}  // namespace rabbet::detail
