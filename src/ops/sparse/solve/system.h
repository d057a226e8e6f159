// A x = b as any method sees it from the host: its vectors, and the checks of a solution.
#pragma once

#include <cstdint>
#include <optional>

#include "core/frame.h"
#include "ops/sparse/solve/kernels.h"

namespace rabbet::detail {

/// The residual with each equation divided by its diagonal entry, so that a few very stiff
/// equations, such as penalties, cannot hide the others.
struct BackwardError {
  /// The norm of that residual, over the norm of x and of b scaled alike.
  double share;
  /// The norm of the plain residual that would make the share 1, if it lay in the same equations.
  double unit_residual;
};

/// Takes its memory from a frame when it is made, and is used inside Frame::run, after start().
/// Every function that returns a number or a verdict waits for the device.
class LinearSystem {
 public:
  LinearSystem(Frame& frame, const Bsr& matrix, const std::optional<TensorView>& fixed);

  /// Scratch for one vector of the matrix's dtype.
  void* take_vector(Frame& frame) const;
  /// The spacing of that dtype's numbers near 1.
  [[nodiscard]] double precision() const;

  /// A method fills in its own part of `problem` first.
  void start(const Queue& queue);

  /// Works out b - A x in float64, leaves it in problem.residual, and returns its norm.
  double true_residual(const void* x);
  /// `x` must be the one that true_residual was last given.
  BackwardError backward_error(const void* x);
  /// Whether the matrix is symmetric up to rounding, among the free unknowns. With a vector
  /// `reached`, the unknowns where that is 0 are left out too.
  bool is_symmetric(const void* reached = nullptr);

  void run(Pass pass, const void* from = nullptr, void* to = nullptr);
  void copy_vector(void* to, const void* from) const;
  [[nodiscard]] SolveState state() const;
  [[nodiscard]] const Queue& queue() const { return queue_; }

  SolveProblem problem{};

 private:
  BsrProductPlan residual_plan_;
  Queue queue_;
};

}  // namespace rabbet::detail
