// The conjugate gradient method as the host sees it: runs of the recurrence in recurrence.h, each
// from the true residual of the best x so far.
#pragma once

#include <cstdint>

#include "core/interrupt.h"
#include "ops/sparse/solve/system.h"
#include "rabbet/sparse.h"

namespace rabbet::detail {

class ConjugateGradients {
 public:
  ConjugateGradients(Frame& frame, LinearSystem& system, const sparse::CgOptions& options);

  /// For use inside Frame::run, once. x0 may be null.
  sparse::CgResult solve(const void* x0, void* x, const Queue& queue);

 private:
  /// How a run ended.
  struct Run {
    SolveState state;
    bool unsymmetric;  ///< It failed, and the matrix is not symmetric.
  };

  sparse::CgStop meet_bound();
  sparse::CgStop meet_bound_despite_penalties();

  Run recur(double target, bool keeps_records);
  void take_steps(int64_t steps);
  bool asymmetry_harms(const SolveState& state);

  double try_correction(int32_t vector);
  void keep_candidate(double residual);
  void see_record(const Record& record);
  bool error_has_fallen(const Run& run, double residual);

  LinearSystem& system_;
  SolveProblem& problem_;
  const sparse::CgOptions& options_;
  int64_t maxiter_;
  BsrProductPlan step_plan_;
  void* origin_;     ///< The x that the present run corrects.
  void* candidate_;  ///< That x with a correction, while it is being judged.
  Interruption interruption_;

  void* x_ = nullptr;  ///< The best so far, whose residual is in result_.
  sparse::CgResult result_;
  double bound_ = 0;
  double kept_gain_ = 0;  ///< SolveState::gain at the step of the present run that x_ is from.
  bool stepped_ = false;
};

}  // namespace rabbet::detail
