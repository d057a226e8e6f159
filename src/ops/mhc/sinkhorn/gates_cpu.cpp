// The gates and their gradients on the CPU. The logits of mix are left for Sinkhorn's own kernels.
#include "ops/mhc/sinkhorn/gates.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

constexpr int64_t kGrainTokens = 256;

template <class T>
void open_all_gates(const GatesProblem& problem) {
  const int rows = problem.gating.rows;
  const RowAffines<T> affines(problem.gating);
  parallel_for(problem.shape.tokens, kGrainTokens, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      T mixes[kMostMixRows];
      for (int row = 0; row < rows; ++row)
        mixes[row] = element<T>(problem.mixes, token * rows + row);
      open_gates(problem, token, mixes, T{1}, affines);
    }
  });
}

template <class T>
void batch_backward(const GatesBackwardProblem& problem, const RowAffines<T>& affines,
                    int64_t batch, const Queue& queue) {
  constexpr int kMostTokens = gate_batch(1);
  const Gating& gating = problem.gating;
  const int n = gating.n;
  const int64_t first = batch * gate_batch(n);
  const int64_t tokens = smaller(problem.shape.tokens - first, gate_batch(n));
  T mixes[kMostTokens][kMostMixRows];
  T terms[kMostTokens][kMostMixRows + 3];
  for (int t = 0; t < tokens; ++t) {
    for (int row = 0; row < gating.rows; ++row) {
      mixes[t][row] = mix_of<T>(problem, first + t, row);
      terms[t][row] =
          begin_gate_gradient(problem, first + t, row, mixes[t][row], affines.rows[row]);
    }
  }
  if (!gating.is_head()) {
    T matrices[kMostTokens * kMaxStreams * kMaxStreams];
    const size_t bytes = sizeof(T) * n * n;
    for (int t = 0; t < tokens; ++t) std::memcpy(matrices + t * n * n, terms[t] + 2 * n, bytes);
    sinkhorn_backward(matrices_of(gating, matrices, kDTypeOf<T>, tokens),
                      static_cast<const T*>(problem.grad_mix) + first * n * n, queue);
    for (int t = 0; t < tokens; ++t) std::memcpy(terms[t] + 2 * n, matrices + t * n * n, bytes);
  }
  for (int t = 0; t < tokens; ++t) {
    end_gate_gradients(problem, first + t, mixes[t], affines.rows, terms[t]);
  }
  for (int term = 0; term < gating.terms(); ++term) {
    T sum = 0;
    for (int t = 0; t < tokens; ++t) sum += terms[t][term];
    static_cast<T*>(problem.batch_sums)[term * gate_batches(problem.shape) + batch] = sum;
  }
}

template <class T>
void backward(const GatesBackwardProblem& problem, const Queue& queue) {
  const RowAffines<T> affines(problem.gating);
  const int64_t batches = gate_batches(problem.shape);
  parallel_for(batches, kGrainTokens / gate_batch(1), [&](int64_t begin, int64_t end) {
    for (int64_t batch = begin; batch < end; ++batch)
      batch_backward(problem, affines, batch, queue);
  });
  for (int term = 0; term < problem.gating.terms(); ++term) {
    const T* sums = static_cast<const T*>(problem.batch_sums) + term * batches;
    double sum = 0;
    for (int64_t batch = 0; batch < batches; ++batch) sum += sums[batch];
    set_term_sum(problem, term, sum);
  }
}

}  // namespace

void mhc_gates(const GatesProblem& problem, const Queue& queue) {
  const DType dtype = problem.shape.sum_dtype();
  (dtype == DType::kFloat64 ? open_all_gates<double> : open_all_gates<float>)(problem);
  sinkhorn(matrices_of(problem.gating, problem.mix, dtype, problem.shape.tokens), queue);
}

void mhc_gates_backward(const GatesBackwardProblem& problem, const Queue& queue) {
  (problem.shape.dtype == DType::kFloat64 ? backward<double> : backward<float>)(problem, queue);
}

}  // namespace rabbet::detail::RABBET_TARGET
