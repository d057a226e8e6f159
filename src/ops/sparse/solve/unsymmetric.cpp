#include "ops/sparse/solve/unsymmetric.h"

#include <cmath>
#include <utility>

#include "ops/sparse/solve/unsymmetric_passes.h"

namespace rabbet::detail {
namespace {

using sparse::CgStop;

/// A run is followed by another if it leaves less than this share of the residual.
constexpr double kWorthwhileShare = 0.999;

bool is_usable(double divisor) { return std::isfinite(divisor) && divisor != 0; }

}  // namespace

UnsymmetricSolver::UnsymmetricSolver(Frame& frame, LinearSystem& system,
                                     const sparse::CgOptions& options)
    : Solver(frame, system, options),
      space_{{}, problem_.size(), problem_.fixed, frame.take<double>(kTotalsScratch)},
      residual_(take_vector(frame)),
      correction_(take_vector(frame)),
      stiffness_(frame.take<double>(problem_.size())) {
  problem_.stiffness = stiffness_;
  if (uses_block_jacobi()) {
    elimination_ = frame.take<double>(problem_.size() * problem_.matrix.block_rows);
    inverses_ = frame.take<double>(problem_.size() * problem_.matrix.block_rows);
  }
}

Reals UnsymmetricSolver::take_vector(Frame& frame) const {
  return {system_.take_vector(frame), problem_.matrix.dtype};
}

void UnsymmetricSolver::prepare() {
  const Queue& queue = space_.queue = system_.queue();
  const Bsr& matrix = problem_.matrix;
  const Reals values(matrix.values, matrix.dtype);
  for_each(queue, matrix.grid_rows, matrix.block_rows, FindStiffness{matrix, values, stiffness_});
  if (!uses_block_jacobi()) return;
  for_each(queue, matrix.grid_rows, 1,
           InvertDiagonal{matrix, values, problem_.fixed, elimination_, inverses_});
}

void UnsymmetricSolver::precondition(Reals r, Reals z) {
  const Bsr& matrix = problem_.matrix;
  if (uses_block_jacobi()) {
    for_each(space_.queue, matrix.grid_rows, matrix.block_rows,
             ApplyInverses{inverses_, matrix.block_rows, r, z});
  } else if (preconditions_apart()) {
    precondition_apart(r.data, z.data);
    if (problem_.fixed != nullptr) space_.combine(z, {{1, z}});
  } else {
    system_.copy_vector(z.data, r.data);
  }
}

bool UnsymmetricSolver::takes_step() {
  interruption_.throw_if_requested();
  if (result_.iterations == maxiter_) return false;
  ++result_.iterations;
  return true;
}

CgStop UnsymmetricSolver::meet_bound() {
  double target = bound_;
  while (result_.residual > bound_) {
    if (result_.iterations == maxiter_) return CgStop::kMaxiter;
    const double before = result_.residual;
    // Rounding may have spoiled the last run, so one that starts near the bound aims below it.
    if (before < 2 * bound_ && result_.iterations > 0) target = bound_ / 2;
    const double residual = try_run(target).value_or(before);
    if (residual < before) keep_candidate(residual);
    if (residual <= bound_ || residual < kWorthwhileShare * before) continue;
    if (result_.iterations == maxiter_) return CgStop::kMaxiter;
    if (!changes_course()) return broke_down_ ? CgStop::kBreakdown : CgStop::kStalled;
    system_.true_residual(x_);
  }
  return CgStop::kConverged;
}

std::optional<double> UnsymmetricSolver::try_run(double target) {
  const double scale = residual_scale();
  const double norm = result_.residual / scale;
  space_.combine(residual_, {{1 / scale, {problem_.residual, DType::kFloat64}}});
  space_.combine(correction_, {});
  // Past the precision, a run's own residual says nothing of the true one.
  broke_down_ = !run(norm, larger(target / scale, norm * system_.precision()));
  // This sum must keep the fixed unknowns, where the correction is 0.
  const DType dtype = problem_.matrix.dtype;
  VectorSpace{space_.queue, space_.size}.combine({candidate_, dtype},
                                                 {{1, {x_, dtype}}, {scale, correction_}});
  return system_.true_residual(candidate_);
}

Bicgstab::Bicgstab(Frame& frame, LinearSystem& system, const sparse::CgOptions& options)
    : UnsymmetricSolver(frame, system, options) {
  for (Reals* vector : {&shadow_, &direction_, &image_, &smoothing_, &preconditioned_, &latest_}) {
    *vector = take_vector(frame);
  }
}

/// The usual shadow, the first residual, can be orthogonal to what follows through the structure of
/// the problem alone. Noise is not.
bool Bicgstab::changes_course() { return wants_noise_ = !had_noise_; }

bool Bicgstab::run(double norm, double target) {
  had_noise_ = std::exchange(wants_noise_, false);
  had_noise_ ? space_.fill_with_noise(shadow_) : space_.combine(shadow_, {{1, residual_}});
  space_.combine(direction_, {{1, residual_}});
  space_.combine(latest_, {});
  double overlap = space_.dot(shadow_, residual_);
  double smallest = norm;
  // Moves by `length` times the preconditioned vector, whose image is given, and returns the new
  // residual's overlap with the shadow.
  const auto move = [&](double length, Reals image) {
    space_.combine(latest_, {{1, latest_}, {length, preconditioned_}});
    space_.combine(residual_, {{1, residual_}, {-length, image}});
    const std::vector<double> dots = space_.dots({residual_, shadow_}, residual_);
    norm = std::sqrt(dots[0]);
    if (norm < smallest) {
      smallest = norm;
      system_.copy_vector(correction_.data, latest_.data);
    }
    return dots[1];
  };

  while (takes_step()) {
    precondition(direction_, preconditioned_);
    multiply(preconditioned_.data, image_.data);
    const double alpha = overlap / space_.dot(shadow_, image_);
    if (!is_usable(alpha)) return false;
    move(alpha, image_);
    if (norm <= target) break;

    precondition(residual_, preconditioned_);
    multiply(preconditioned_.data, smoothing_.data);
    const std::vector<double> dots = space_.dots({residual_, smoothing_}, smoothing_);
    const double omega = dots[0] / dots[1];
    if (!is_usable(omega)) return false;
    const double next_overlap = move(omega, smoothing_);
    if (norm <= target) break;
    // After such a rise, rounding has wiped out all that the run had gained.
    if (!(norm * system_.precision() < smallest)) return false;

    const double beta = next_overlap / std::exchange(overlap, next_overlap) * (alpha / omega);
    space_.combine(direction_, {{beta, direction_}, {1, residual_}, {-beta * omega, image_}});
  }
  return true;
}

Gmres::Gmres(Frame& frame, LinearSystem& system, const sparse::CgOptions& options)
    : UnsymmetricSolver(frame, system, options), basis_{residual_} {
  const int64_t steps = smaller(options.restart, smaller(problem_.size(), maxiter_));
  for (int64_t step = 0; step < steps; ++step) {
    basis_.push_back(take_vector(frame));
    if (step == 0 || preconditions_apart()) preconditioned_.push_back(take_vector(frame));
  }
}

/// Takes the earlier vectors of the basis out of this one, twice so that rounding leaves nothing of
/// them. Returns how much of each it had, and then the norm of the rest.
std::vector<double> Gmres::orthogonalize(size_t last) {
  const Reals vector = basis_[last];
  std::vector<double> shares(last);
  for (int round = 0; round < 2; ++round) {
    const std::vector<double> dots = space_.dots({basis_.data(), last}, vector);
    std::vector<Term> terms{{1, vector}};
    for (size_t i = 0; i < last; ++i) {
      shares[i] += dots[i];
      terms.push_back({-dots[i], basis_[i]});
    }
    space_.combine(vector, terms);
  }
  shares.push_back(std::sqrt(space_.dot(vector, vector)));
  return shares;
}

bool Gmres::run(double norm, double target) {
  // Rotations make the least-squares problem triangular as it grows. These are its columns, and its
  // right-hand side, whose last element is the residual's norm.
  std::vector<std::vector<double>> columns;
  std::vector<std::pair<double, double>> rotations;
  std::vector<double> right{norm};
  bool sound = true;
  for (size_t step = 0; step + 1 < basis_.size() && takes_step(); ++step) {
    const Reals preconditioned = preconditioned_[step % preconditioned_.size()];
    space_.combine(basis_[step], {{1 / norm, basis_[step]}});
    precondition(basis_[step], preconditioned);
    multiply(preconditioned.data, basis_[step + 1].data);
    std::vector<double> column = orthogonalize(step + 1);
    norm = column.back();
    double size = 0;
    for (const double share : column) size = std::hypot(size, share);
    for (size_t i = 0; i < step; ++i) {
      const auto [cosine, sine] = rotations[i];
      const double upper = cosine * column[i] + sine * column[i + 1];
      column[i + 1] = cosine * column[i + 1] - sine * column[i];
      column[i] = upper;
    }
    const double pivot = std::hypot(column[step], norm);
    sound = pivot > system_.precision() * size;
    if (!sound) break;
    const auto [cosine, sine] = rotations.emplace_back(column[step] / pivot, norm / pivot);
    column[step] = pivot;
    columns.push_back(std::move(column));
    right.push_back(-sine * right[step]);
    right[step] *= cosine;
    if (std::abs(right.back()) <= target || norm <= system_.precision() * size) break;
  }

  std::vector<Term> terms;
  for (size_t step = columns.size(); step-- > 0;) {
    const double length = right[step] / columns[step][step];
    for (size_t i = 0; i < step; ++i) right[i] -= length * columns[step][i];
    terms.push_back({length, preconditions_apart() ? preconditioned_[step] : basis_[step]});
  }
  if (preconditions_apart()) {
    space_.combine(correction_, terms);
  } else if (!terms.empty()) {
    space_.combine(preconditioned_[0], terms);
    precondition(preconditioned_[0], correction_);
  }
  return sound;
}

}  // namespace rabbet::detail
