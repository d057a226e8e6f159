#include "ops/sparse/solve/cg.h"

#include <cmath>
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
/// What stands for kHelpfulShare once a run has broken down.
constexpr double kHelpfulShareAtBreakdown = 0.01;

}  // namespace

ConjugateGradients::ConjugateGradients(Frame& frame, LinearSystem& system,
                                       const sparse::CgOptions& options)
    : Solver(frame, system, options), origin_(system.take_vector(frame)) {
  problem_.preconditions_apart = preconditions_apart();
  for (void** vector : {&problem_.corrections[0], &problem_.corrections[1], &problem_.r,
                        &problem_.next_r, &problem_.z, &problem_.p, &problem_.q}) {
    *vector = system.take_vector(frame);
  }
  if (uses_block_jacobi()) {
    const Bsr& matrix = problem_.matrix;
    problem_.inverses = frame.take_rows(matrix.dtype, problem_.size(), matrix.block_rows, 1).data;
    problem_.elimination = frame.take<double>(problem_.size() * matrix.block_rows);
  }
}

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

std::optional<double> ConjugateGradients::try_run(double target) {
  const Run run = recur(target, false);
  if (run.unsymmetric) return {};
  return try_correction(run.state.latest);
}

/// One run from x_, whose residual the system must hold, until the recurrence's own residual is at
/// most `target`. If it `keeps_records`, x_ is replaced on the way by any that is better.
ConjugateGradients::Run ConjugateGradients::recur(double target, bool keeps_records) {
  const double norm = result_.residual;
  problem_.scale = residual_scale();
  problem_.inverse_scale = 1 / problem_.scale;
  // Past the square of the precision, a run would only make its vectors underflow.
  const double least = norm / problem_.scale * system_.precision() * system_.precision();
  const double scaled = larger(target / problem_.scale, least);
  problem_.target = scaled * scaled;
  problem_.seen_step = keeps_records ? 0 : INT64_MAX;
  kept_gain_ = 0;
  system_.copy_vector(origin_, x_);
  system_.run(Pass::kStart);
  if (preconditions_apart()) {
    precondition_apart(problem_.r, problem_.z);
    system_.run(Pass::kAim);
  }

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
  for (; steps > 0; --steps) {
    interruption_.throw_if_requested();
    multiply(problem_.p, problem_.q, &problem_.state->stopped);
    system_.run(Pass::kCurvature);
    system_.run(Pass::kMove);
    if (preconditions_apart()) {
      if (system_.state().stopped != 0) return;
      precondition_apart(problem_.next_r, problem_.z);
      system_.run(Pass::kWeigh);
    }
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
