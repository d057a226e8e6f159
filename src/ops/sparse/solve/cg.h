// The conjugate gradient method as the host sees it: runs of the recurrence in recurrence.h, each
// from the true residual of the best x so far.
#pragma once

#include <cstdint>

#include "ops/sparse/solve/solver.h"

namespace rabbet::detail {

class ConjugateGradients final : public Solver {
 public:
  ConjugateGradients(Frame& frame, LinearSystem& system, const sparse::CgOptions& options);

 private:
  /// How a run ended.
  struct Run {
    SolveState state;
    bool unsymmetric;  ///< It failed, and the matrix is not symmetric.
  };

  sparse::CgStop meet_bound() override;
  std::optional<double> try_run(double target) override;

  Run recur(double target, bool keeps_records);
  void take_steps(int64_t steps);
  bool asymmetry_harms(const SolveState& state);

  double try_correction(int32_t vector);
  void see_record(const Record& record);
  bool error_has_fallen(const Run& run, double residual);

  void* origin_;          ///< The x that the present run corrects.
  double kept_gain_ = 0;  ///< SolveState::gain at the step of the present run that x_ is from.
};

}  // namespace rabbet::detail
