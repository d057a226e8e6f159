// BiCGStab and GMRES, for systems that need not be symmetric. Their scalars are on the host.
//
// Like conjugate gradients, they work in runs. Each solves for a correction from the true residual
// of the best x so far. The preconditioner stands on the right, so a run's own residual is the true
// one but for rounding.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/sparse/solve/solver.h"
#include "ops/sparse/solve/vectors.h"

namespace rabbet::detail {

class UnsymmetricSolver : public Solver {
 protected:
  UnsymmetricSolver(Frame& frame, LinearSystem& system, const sparse::CgOptions& options);

  /// One run, in units of residual_scale(), from residual_ until its norm is at most `target`. It
  /// adds to correction_, counts its steps, and returns false if it broke down.
  virtual bool run(double norm, double target) = 0;
  /// Whether another run from the same x would go differently.
  virtual bool changes_course() { return false; }

  Reals take_vector(Frame& frame) const;
  void precondition(Reals r, Reals z);
  /// Counts a step, unless maxiter is used up.
  bool takes_step();

  VectorSpace space_;
  Reals residual_;
  Reals correction_;

 private:
  void prepare() override;
  sparse::CgStop meet_bound() override;
  std::optional<double> try_run(double target) override;

  double* stiffness_;
  double* elimination_ = nullptr;
  double* inverses_ = nullptr;
  bool broke_down_ = false;  ///< In the last run.
};

class Bicgstab final : public UnsymmetricSolver {
 public:
  Bicgstab(Frame& frame, LinearSystem& system, const sparse::CgOptions& options);

 private:
  bool run(double norm, double target) override;
  bool changes_course() override;

  Reals shadow_;     ///< The vector that the residuals are tested against.
  Reals direction_;  ///< p in the literature.
  Reals image_;      ///< v: the matrix times the preconditioned direction.
  Reals smoothing_;  ///< t: the matrix times the preconditioned residual.
  Reals preconditioned_;
  Reals latest_;  ///< The latest correction; correction_ is the one with the smallest residual.
  bool wants_noise_ = false;
  bool had_noise_ = false;  ///< The last run's shadow was noise, and not the residual.
};

class Gmres final : public UnsymmetricSolver {
 public:
  Gmres(Frame& frame, LinearSystem& system, const sparse::CgOptions& options);

 private:
  bool run(double norm, double target) override;
  std::vector<double> orthogonalize(size_t last);

  std::vector<Reals> basis_;
  /// One for each step if the preconditioner runs apart, since it then need not be exactly linear.
  /// Otherwise a single one.
  std::vector<Reals> preconditioned_;
};

}  // namespace rabbet::detail
