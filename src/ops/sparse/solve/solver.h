// What every method of solving has in common: the bound, the best x so far, the test for
// penalties, and the preconditioners that run apart from the method's own passes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/interrupt.h"
#include "ops/sparse/multigrid/cycle.h"
#include "ops/sparse/solve/system.h"
#include "rabbet/sparse.h"

namespace rabbet::detail {

/// Work has helped if it leaves less than this share of the residual.
inline constexpr double kHelpfulShare = 0.9;
/// Rounding x alone leaves a backward error of up to this many times the precision.
inline constexpr double kRoundingErrors = 16;

/// Takes its memory from a frame when it is made, and is used inside Frame::run.
class Solver {
 public:
  Solver(Frame& frame, LinearSystem& system, const sparse::CgOptions& options);
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;
  virtual ~Solver() = default;

  /// Comes once, before any solve. The system must not be empty.
  void start(const char* op, const Queue& queue);
  /// x0 may be null.
  sparse::CgResult solve(const void* b, const void* x0, void* x);

 protected:
  virtual void prepare() {}
  /// Improves x_, whose residual the system holds at first, and on success at the end too.
  virtual sparse::CgStop meet_bound() = 0;
  /// Makes a candidate by one run from x_ towards a residual of `target`, and returns its true
  /// residual. It returns nothing if the run fails because the matrix is not symmetric.
  virtual std::optional<double> try_run(double target) = 0;

  void keep_candidate(double residual);
  /// A power of two near the residual's norm. A run works in this unit, so that its dot products
  /// neither overflow nor underflow.
  [[nodiscard]] double residual_scale() const;
  void multiply(const void* x, void* out, const int32_t* stopped = nullptr);

  [[nodiscard]] bool preconditions_apart() const { return cycle_ || options_.precondition; }
  [[nodiscard]] bool uses_block_jacobi() const {
    return !preconditions_apart() &&
           options_.preconditioner == sparse::Preconditioner::kBlockJacobi;
  }
  /// What it leaves on the fixed unknowns must be ignored.
  void precondition_apart(const void* r, void* z);

  LinearSystem& system_;
  SolveProblem& problem_;
  const sparse::CgOptions& options_;
  int64_t maxiter_;
  void* candidate_;  ///< An x with a correction, while it is being judged.
  Interruption interruption_;

  void* x_ = nullptr;  ///< The best so far, whose residual is in result_.
  sparse::CgResult result_;
  double bound_ = 0;

 private:
  sparse::CgStop meet_bound_despite_penalties();

  BsrProductPlan step_plan_;
  std::optional<Cycle> cycle_;
  bool stepped_ = false;
};

}  // namespace rabbet::detail
