// The passes of the conjugate gradient method over its vectors, once for the CPU and the GPU.
//
// A pass is called for each unknown `i`, which is line `line` of its block, and may add to its
// sums. Then `finish` is called once with their totals. Scalars stay in a SolveState on the device,
// so a step needs nothing from the host.
//
// The recurrence solves A d = (b - A x) / scale from d = 0, where scale is a power of two near that
// residual's norm. Its dot products then neither overflow nor underflow, whatever the size of b,
// and x is rounded only once for each run.
#pragma once

#include <cstdint>

#include "ops/sparse/algebra/kernels.h"

namespace rabbet::detail {

enum class Pass : uint8_t {
  kKeepFixed,
  kResidual,
  kStart,
  kCurvature,
  kMove,
  kTurn,
  kCorrect,
  kFixedGradient
};

inline constexpr int kMostSums = 3;
/// Sums are formed in at most this many parts, whose bounds depend on the size alone.
inline constexpr int kMostParts = 1024;
/// Squares are also summed with their roots scaled up and down by this, and one sum is in range.
inline constexpr double kNormScale = 0x1p600;

struct SolveState {
  static constexpr int32_t kMet = 1;
  static constexpr int32_t kBrokeDown = 2;

  int32_t stopped;      ///< 0, or why the recurrence has ended.
  uint32_t parts_done;  ///< On a GPU; 0 between passes.
  int64_t steps;        ///< Of this run.
  double r_dot_z;
  double alpha;
  double beta;
  double squares[kMostSums];  ///< Of the true residual: scaled up, as they are, and scaled down.
};

/// Vectors have the matrix's dtype unless their type says otherwise.
struct SolveProblem {
  Bsr matrix;
  const void* b;
  const uint8_t* fixed;  ///< May be null.
  const void* from;      ///< The x that a pass reads; null for zeros in kKeepFixed.
  void* to;              ///< The x that it writes.
  double* residual;      ///< A x, until kResidual takes it from b.
  void* inverses;        ///< Of the diagonal blocks. Null without a preconditioner.
  double* elimination;   ///< Where they are worked out.
  void* d;
  void* r;
  void* next_r;  ///< kMove reads a whole block of r for each unknown, so it cannot write there.
  void* z;
  void* p;
  void* q;  ///< A p.
  double scale;
  double inverse_scale;
  double target;  ///< For r . r.
  SolveState* state;
  double* parts;  ///< [kMostSums, kMostParts]
};

template <class T, Pass kPass>
struct SolvePass {
  static constexpr int kSums = kPass == Pass::kResidual                        ? 3
                               : kPass == Pass::kStart || kPass == Pass::kMove ? 2
                               : kPass == Pass::kCurvature                     ? 1
                                                                               : 0;
  /// Whether it belongs to a step, and so is left out once the recurrence has ended.
  static constexpr bool kInStep =
      kPass == Pass::kCurvature || kPass == Pass::kMove || kPass == Pass::kTurn;

  RABBET_HOST_DEVICE explicit SolvePass(const SolveProblem& problem)
      : problem_(problem),
        factor_(kPass == Pass::kMove   ? static_cast<T>(problem.state->alpha)
                : kPass == Pass::kTurn ? static_cast<T>(problem.state->beta)
                                       : 0) {}

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t line, double* sums) const {
    const SolveProblem& s = problem_;
    const bool fixed = s.fixed != nullptr && s.fixed[i] != 0;
    if constexpr (kPass == Pass::kKeepFixed) {
      at(s.to, i) = fixed && s.from != nullptr ? at(s.from, i) : 0;
    } else if constexpr (kPass == Pass::kResidual) {
      const double r = s.residual[i] = fixed ? 0 : at(s.b, i) - s.residual[i];
      sums[0] += (r * kNormScale) * (r * kNormScale);
      sums[1] += r * r;
      sums[2] += (r * (1 / kNormScale)) * (r * (1 / kNormScale));
    } else if constexpr (kPass == Pass::kStart) {
      const auto r = [&](int64_t j) { return static_cast<T>(s.residual[j] * s.inverse_scale); };
      at(s.p, i) = precondition(i, line, r, s.r, sums);
      at(s.d, i) = 0;
    } else if constexpr (kPass == Pass::kCurvature) {
      if (fixed) at(s.q, i) = 0;
      sums[0] += static_cast<double>(at(s.p, i)) * at(s.q, i);
    } else if constexpr (kPass == Pass::kMove) {
      const T d = at(s.d, i) + factor_ * at(s.p, i);
      const auto r = [&](int64_t j) { return at(s.r, j) - factor_ * at(s.q, j); };
      at(s.z, i) = precondition(i, line, r, s.next_r, sums);
      at(s.d, i) = d;
    } else if constexpr (kPass == Pass::kTurn) {
      at(s.p, i) = at(s.z, i) + factor_ * at(s.p, i);
    } else if constexpr (kPass == Pass::kCorrect) {
      at(s.to, i) = fixed ? at(s.from, i) : static_cast<T>(at(s.from, i) + s.scale * at(s.d, i));
    } else {
      at(s.to, i) = fixed ? at(s.b, i) - at(s.q, i) : 0;
    }
  }

  RABBET_HOST_DEVICE void finish(const double* sums) const {
    SolveState& state = *problem_.state;
    if constexpr (kPass == Pass::kResidual) {
      for (int i = 0; i < kSums; ++i) state.squares[i] = sums[i];
    } else if constexpr (kPass == Pass::kStart) {
      state.r_dot_z = sums[1];
      state.steps = state.stopped = 0;
    } else if constexpr (kPass == Pass::kCurvature) {
      state.alpha = state.r_dot_z / sums[0];
      if (!is_positive(sums[0]) || !is_positive(static_cast<T>(state.alpha))) {
        state.stopped = SolveState::kBrokeDown;
      }
    } else if constexpr (kPass == Pass::kMove) {
      ++state.steps;
      state.beta = sums[1] / state.r_dot_z;
      state.r_dot_z = sums[1];
      if (!is_positive(sums[1])) state.stopped = SolveState::kBrokeDown;
      if (sums[0] <= problem_.target) state.stopped = SolveState::kMet;
    }
  }

 private:
  RABBET_HOST_DEVICE static T at(const void* vector, int64_t i) {
    return static_cast<const T*>(vector)[i];
  }
  RABBET_HOST_DEVICE static T& at(void* vector, int64_t i) { return static_cast<T*>(vector)[i]; }

  /// And finite.
  RABBET_HOST_DEVICE static bool is_positive(double value) { return value > 0 && value * 0 == 0; }

  /// Stores r(i), adds to r . r and r . z, and returns z[i].
  template <class Residual>
  RABBET_HOST_DEVICE T precondition(int64_t i, int32_t line, const Residual& r, void* stored,
                                    double* sums) const {
    const T own = r(i);
    T z = own;
    if (problem_.inverses != nullptr) {
      const auto side = static_cast<int32_t>(problem_.matrix.block_rows);
      const T* inverse = static_cast<const T*>(problem_.inverses) + i * side;
      z = 0;
#ifdef __CUDA_ARCH__
      // Three at a time, so that a small block's loads are in flight together.
#pragma unroll 1
      for (int32_t first = 0; first < side; first += 3) {
#pragma unroll
        for (int32_t c = first; c < first + 3; ++c) {
          const int32_t within = smaller(c, side - 1);
          const T term = inverse[within] * r(i - line + within);
          z += c < side ? term : 0;
        }
      }
#else
      for (int32_t c = 0; c < side; ++c) z += inverse[c] * r(i - line + c);
#endif
    }
    at(stored, i) = own;
    sums[0] += static_cast<double>(own) * own;
    sums[1] += static_cast<double>(own) * z;
    return z;
  }

  const SolveProblem& problem_;
  T factor_;
};

/// Calls function(SolvePass<T, kPass>*), with a null pointer, for the problem's dtype and this
/// pass.
template <class Function>
void visit_pass(DType dtype, Pass pass, const Function& function) {
  visit<float, double>(dtype, [&]<class T>(T) {
    [&]<int... kCode>(std::integer_sequence<int, kCode...>) {
      (void)((pass == Pass{kCode} &&
              (function(static_cast<SolvePass<T, Pass{kCode}>*>(nullptr)), true)) ||
             ...);
    }(std::make_integer_sequence<int, static_cast<int>(Pass::kFixedGradient) + 1>());
  });
}

/// One thread, as a team for invert_diagonal_block.
struct Alone {
  RABBET_HOST_DEVICE static int32_t member() { return 0; }
  RABBET_HOST_DEVICE static int32_t size() { return 1; }
  /// Waits for the team, and tells whether all its members passed true.
  RABBET_HOST_DEVICE static bool agree(bool verdict) { return verdict; }
};

/// Gauss-Jordan elimination in float64, on the block's lower triangle with identity in the rows and
/// columns of fixed unknowns. The pivots are all positive just when it is positive definite.
template <class T, class Team>
RABBET_HOST_DEVICE void invert_diagonal_block(const SolveProblem& problem, int64_t row) {
  // A pivot that has lost all of T's digits is rounding noise on a singular block.
  constexpr double kLeastPivot = sizeof(T) == 4 ? 0x1p-23 : 0x1p-50;
  const Bsr& matrix = problem.matrix;
  const auto side = static_cast<int32_t>(matrix.block_rows);
  const int32_t size = side * side;
  const int64_t block = find_block(matrix.offsets, matrix.columns, row, row);
  const auto entry = [&](int32_t r, int32_t c) -> double {
    const uint8_t* fixed = problem.fixed;
    if (block < 0 || (fixed != nullptr && (fixed[row * side + r] | fixed[row * side + c]) != 0)) {
      return r == c ? 1 : 0;
    }
    return static_cast<const T*>(matrix.values)[block * size + larger(r, c) * side + smaller(r, c)];
  };

  double* work = problem.elimination + row * size;
  for (int32_t e = Team::member(); e < size; e += Team::size()) work[e] = entry(e / side, e % side);
  bool definite = Team::agree(true);
  for (int32_t k = 0; k < side && definite; ++k) {
    const double pivot = work[k * side + k];
    for (int32_t e = Team::member(); e < size; e += Team::size()) {
      const int32_t r = e / side;
      const int32_t c = e % side;
      if (r != k && c != k) work[e] -= work[r * side + k] * (work[k * side + c] / pivot);
    }
    Team::agree(true);
    for (int32_t j = Team::member(); j < side; j += Team::size()) {
      work[k * side + j] = (j == k ? 1 : work[k * side + j]) / pivot;
      if (j != k) work[j * side + k] /= -pivot;
    }
    definite = Team::agree(pivot > 0 && pivot > kLeastPivot * entry(k, k));
  }
  for (int32_t e = Team::member(); e < size; e += Team::size()) {
    definite = definite && static_cast<T>(work[e]) * 0 == 0;
  }
  definite = Team::agree(definite);
  T* inverse = static_cast<T*>(problem.inverses) + row * size;
  for (int32_t e = Team::member(); e < size; e += Team::size()) {
    const int32_t r = e / side;
    const int32_t c = e % side;
    inverse[e] = definite ? static_cast<T>(work[larger(r, c) * side + smaller(r, c)]) : r == c;
  }
}

RABBET_DECLARE_KERNELS(
    /// Comes first: readies the state, and the preconditioner if there is one.
    void prepare_solve(const SolveProblem& problem, const Queue& queue);
    void run_pass(Pass pass, const SolveProblem& problem, const Queue& queue);
    /// Waits for the device.
    SolveState read_state(const SolveProblem& problem, const Queue& queue);)

}  // namespace rabbet::detail
