// What the back ends of a solve are given.
//
// A solve is made of products with the matrix, and of passes over its vectors. A pass is written
// once, for the CPU and the GPU: it is called for each unknown `i`, which is line `line` of its
// block, and may add to its sums. Then its `finish` is called once with their totals. Scalars stay
// in a SolveState on the device, so a step needs nothing from the host.
#pragma once

#include <cstdint>

#include "ops/sparse/algebra/kernels.h"

namespace rabbet::detail {

/// Those of checks.h, which serve any method, and from kStart on those of recurrence.h.
enum class Pass : uint8_t {
  kKeepFixed,
  kResidual,
  kBackwardError,
  kAsymmetry,
  kFixedGradient,
  kStart,
  kCurvature,
  kMove,
  kTurn,
  kAim,
  kWeigh,
  kOverlap,
  kCorrect
};

inline constexpr int kMostSums = 9;
/// Sums are formed in at most this many parts, whose bounds depend on the size alone.
inline constexpr int kMostParts = 1024;

/// The corrections of a run are kept in two vectors: the latest, and the record, which is the one
/// whose residual was the smallest. A step overwrites the latest unless that is also the record.
struct Record {
  int32_t vector;  ///< Which of the two holds it.
  /// Not 0 once the residual has risen far above the record's. No later record then replaces this
  /// one until the host has seen it, since the recurrence may have parted from the true residual.
  int32_t held;
  int64_t step;
  double r_dot_r;
  double gain;  ///< SolveState::gain at its step.
};

struct SolveState {
  static constexpr int32_t kMet = 1;
  static constexpr int32_t kBrokeDown = 2;

  int32_t stopped;      ///< 0, or why the recurrence has ended.
  uint32_t parts_done;  ///< On a GPU, how many thread blocks have summed. It is 0 between passes.
  int64_t steps;        ///< Counted from the start of this run.
  double r_dot_z;
  double alpha;
  double beta;
  double gain;     ///< How far this run has lowered e . A e, where e is the error.
  int32_t latest;  ///< Which vector holds the latest correction.
  Record record;
  double totals[kMostSums];  ///< The sums of the last pass that leaves them for the host.
};

/// Vectors have the matrix's dtype unless their type says otherwise.
struct SolveProblem {
  Bsr matrix;
  const void* b;
  const uint8_t* fixed;  ///< May be null.
  const void* from;      ///< The vector that a pass reads, for those that take one.
  void* to;              ///< The vector that it writes.
  double* residual;      ///< A x, which kResidual replaces with b - A x.
  SolveState* state;
  double* parts;            ///< [kMostSums, kMostParts]
  const double* stiffness;  ///< Null, or what stands for the diagonal in kBackwardError.

  void* inverses;       ///< The inverses of the diagonal blocks; null without a preconditioner.
  double* elimination;  ///< Scratch for working them out.

  // The conjugate gradient method.
  void* corrections[2];
  void* r;
  void* next_r;  ///< kMove reads a whole block of r for each unknown, so it cannot write there.
  void* z;       ///< The preconditioned r.
  void* p;       ///< The direction of the next step.
  void* q;       ///< A p.
  bool preconditions_apart;  ///< The host has z worked out from r, between the passes.
  double scale;
  double inverse_scale;
  double target;      ///< A run ends when r . r is at most this.
  int64_t seen_step;  ///< The host needs to see no record up to this step.

  [[nodiscard]] RABBET_HOST_DEVICE int64_t size() const {
    return matrix.grid_rows * matrix.block_rows;
  }
  [[nodiscard]] RABBET_HOST_DEVICE bool is_fixed(int64_t i) const {
    return fixed != nullptr && fixed[i] != 0;
  }
};

/// What the passes over vectors of type T have in common.
template <class T>
struct VectorPass {
  RABBET_HOST_DEVICE static T at(const void* vector, int64_t i) {
    return static_cast<const T*>(vector)[i];
  }
  RABBET_HOST_DEVICE static T& at(void* vector, int64_t i) { return static_cast<T*>(vector)[i]; }
};

RABBET_DECLARE_KERNELS(
    /// Clears the state, and makes the preconditioner if there is one. It comes before any pass.
    void prepare_solve(const SolveProblem& problem, const Queue& queue);
    void run_pass(Pass pass, const SolveProblem& problem, const Queue& queue);)

}  // namespace rabbet::detail
