// The layer on the CPU. Rows pass through L1 a chunk at a time, converted if they must be.
//
// Forward, a thread takes a block of tokens through every step while they are in its cache, and
// uses each chunk of the weight for all of them. For the gradients of x and the weight it takes a
// chunk of the columns through every token, so that no sum is shared between threads.
//
// The processor's own prefetching starts anew at each chunk of each row, and stops while a chunk is
// being worked on. So the forward loops ask for the next chunks as they go.
#include "ops/mhc/layer/kernels.h"
#include "ops/mhc/sinkhorn/gates.h"
#include "ops/mhc/values.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

template <class T>
constexpr int64_t kChunk = 2048 / sizeof(T);
constexpr int kBlockTokens = 32;
constexpr int kTokensAtOnce = 4;

/// How many tokens are worth waking a thread for.
int64_t grain_for(const MhcShape& shape) { return ceil_div(1 << 15, larger(shape.length(), 1)); }

/// One chunk of each of a few rows, as type T: where it lies, or converted into a buffer.
template <class T, int kRows>
struct Chunks {
  void read(int slot, const void* array, DType dtype, int64_t first, int64_t count) {
    rows[slot] = read_vectors(array, dtype, first, count, buffers[slot]);
  }
  void read_streams(const MhcShape& shape, const void* array, int64_t token, int64_t column,
                    int64_t count) {
    for (int j = 0; j < shape.n; ++j) {
      read(j, array, shape.dtype, (token * shape.n + j) * shape.width + column, count);
    }
  }

  const T* rows[kRows];
  alignas(kVectorBytes) T buffers[kRows][kChunk<T>];
};

const char* address_of(const void* array, DType dtype, int64_t index) {
  return static_cast<const char*>(array) + index * size_of(dtype);
}

/// Asks for as much of `ahead` as kVectors vectors from column `c` on take up.
template <class T, int kVectors = 1>
RABBET_HOST_DEVICE void prefetch(const char* ahead, int64_t c) {
  constexpr int kLineBytes = 64;
  for (int i = 0; i < kVectors * kVectorBytes; i += kLineBytes) {
    __builtin_prefetch(ahead + c * sizeof(T) + i, 0, 2);
  }
}

/// out = sum over i of factors[i] * rows[i]. Meanwhile it prefetches `ahead`, unless that is null.
template <class T>
__attribute__((noinline)) void combine(const T* const* rows, const T* factors, int terms,
                                       int64_t count, T* out, const char* ahead = nullptr) {
  using V = Vec<T>;
  int64_t c = 0;
  const auto take = [&]<int kVectors>() {
    for (; c + (kVectors - 1) * kLanes<T> < count; c += kVectors * kLanes<T>) {
      if (ahead != nullptr) prefetch<T, kVectors>(ahead, c);
      V sums[kVectors] = {};
      for (int i = 0; i < terms; ++i) {
#pragma GCC unroll 4
        for (int k = 0; k < kVectors; ++k) {
          sums[k] =
              multiply_add(splat<V>(factors[i]), load<V>(rows[i] + c + k * kLanes<T>), sums[k]);
        }
      }
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) store(out + c + k * kLanes<T>, sums[k]);
    }
  };
  take.template operator()<4>();
  take.template operator()<1>();
}

/// Does what combine does, for `count` values from array[first] on.
template <class T>
void combine_into(const T* const* rows, const T* factors, int terms, int64_t count, void* array,
                  DType dtype, int64_t first, const char* ahead) {
  if (dtype == kDTypeOf<T> && count % kLanes<T> == 0) {
    return combine(rows, factors, terms, count, static_cast<T*>(array) + first, ahead);
  }
  T result[kChunk<T>];
  combine(rows, factors, terms, count, result, ahead);
  write_values(result, count, array, dtype, first);
}

/// Adds the lanes of each vector to its sum. If this is inlined after a loop that sums into many
/// vectors, g++ 12 keeps those in memory throughout that loop.
template <int kCount, class T>
__attribute__((noinline)) void add_lanes(const T (*vectors)[kLanes<T>], T* sums) {
  for (int i = 0; i < kCount; ++i) sums[i] += sum_lanes(load<Vec<T>>(vectors[i]));
}

/// sums[i][k] += a[i] . b[k]. Meanwhile it prefetches each of `ahead`.
template <int kA, int kB, class T, class... Ahead>
__attribute__((noinline)) void add_dots(const T* const* a, const T* const* b, int64_t count,
                                        T* sums, int pitch, Ahead... ahead) {
  using V = Vec<T>;
  V lanes[kA][kB] = {};
  for (int64_t c = 0; c < count; c += kLanes<T>) {
    (prefetch<T>(ahead, c), ...);
#pragma GCC unroll 4
    for (int i = 0; i < kA; ++i) {
#pragma GCC unroll 4
      for (int k = 0; k < kB; ++k) {
        lanes[i][k] = multiply_add(load<V>(a[i] + c), load<V>(b[k] + c), lanes[i][k]);
      }
    }
  }
  T copies[kA * kB][kLanes<T>];
#pragma GCC unroll 16
  for (int i = 0; i < kA * kB; ++i) store(copies[i], lanes[i / kB][i % kB]);
  for (int i = 0; i < kA; ++i) add_lanes<kB>(copies + i * kB, sums + i * pitch);
}

/// sums[i] += rows[i] . rows[i], for kTokensAtOnce rows.
template <class T>
void add_squares(const T* const* rows, int64_t count, T* sums) {
  using V = Vec<T>;
  V lanes[kTokensAtOnce] = {};
  for (int64_t c = 0; c < count; c += kLanes<T>) {
#pragma GCC unroll 4
    for (int i = 0; i < kTokensAtOnce; ++i) {
      lanes[i] = multiply_add(load<V>(rows[i] + c), load<V>(rows[i] + c), lanes[i]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kTokensAtOnce; ++i) sums[i] += sum_lanes(lanes[i]);
}

/// sums[k] += a . b[k]
template <class T>
void add_dots_with(const T* a, const T* const* b, int terms, int64_t count, T* sums) {
  int k = 0;
  for (; k + 4 <= terms; k += 4) add_dots<1, 4>(&a, b + k, count, sums + k, 0);
  for (; k < terms; ++k) add_dots<1, 1>(&a, b + k, count, sums + k, 0);
}

template <class T>
void update_token(const MhcShape& shape, const MhcUpdate& update, int64_t token) {
  const int n = shape.n;
  T factors[kMaxStreams][kMaxStreams + 1];
  for (int k = 0; k < n; ++k) {
    for (int j = 0; j < n; ++j)
      factors[k][j] = static_cast<const T*>(update.mix)[(token * n + j) * n + k];
    factors[k][n] = static_cast<const T*>(update.post)[token * n + k];
  }
  Chunks<T, kMaxStreams + 1> terms;
  for (int64_t c = 0; c < shape.width; c += kChunk<T>) {
    const auto count = smaller(shape.width - c, kChunk<T>);
    terms.read_streams(shape, update.x, token, c, count);
    terms.read(n, update.f, shape.dtype, token * shape.width + c, count);
    // The chunk after a stream's last is the first of that stream in the next token.
    const int64_t next = c + count < shape.width ? c + count : shape.length();
    for (int k = 0; k < n; ++k) {
      const int64_t row = (token * n + k) * shape.width;
      combine_into(terms.rows, factors[k], n + 1, count, update.out, shape.dtype, row + c,
                   address_of(update.x, shape.dtype, row + next));
    }
  }
}

template <class T>
void collapse_token(const MhcPreProblem& problem, int64_t token) {
  const MhcShape& shape = problem.gates.shape;
  Chunks<T, kMaxStreams> streams;
  for (int64_t c = 0; c < shape.width; c += kChunk<T>) {
    const auto count = smaller(shape.width - c, kChunk<T>);
    streams.read_streams(shape, problem.x, token, c, count);
    combine_into(streams.rows, static_cast<const T*>(problem.gates.pre) + token * shape.n, shape.n,
                 count, problem.u, shape.dtype, token * shape.width + c, nullptr);
  }
}

template <class T>
void pre_block(const MhcPreProblem& problem, const RowAffines<T>& affines, int64_t first,
               int tokens) {
  constexpr int kRowsAtOnce = kVectorBytes == 64 ? 4 : 3;
  constexpr int kPitch = kMostMixRows + kRowsAtOnce;
  const MhcShape& shape = problem.gates.shape;
  const Gating& gating = problem.gates.gating;
  const int64_t length = shape.length();
  for (int t = 0; problem.updates && t < tokens; ++t)
    update_token<T>(shape, problem.update, first + t);

  // Past the last token or row, the last is repeated and its sums are ignored.
  T sums[kBlockTokens][kPitch] = {};
  T squares[kBlockTokens] = {};
  Chunks<T, kBlockTokens> x;
  Chunks<T, kRowsAtOnce> weight;
  for (int64_t c = 0; c < length; c += kChunk<T>) {
    const auto count = smaller(length - c, kChunk<T>);
    for (int t = 0; t < tokens; ++t) {
      x.read(t, problem.x, shape.dtype, (first + t) * length + c, count);
    }
    for (int t = tokens; t < kBlockTokens; ++t) x.rows[t] = x.rows[t - 1];
    for (int t = 0; t < tokens; t += kTokensAtOnce) add_squares(x.rows + t, count, squares + t);
    // Each product prefetches the next chunk of one token, and of one row of the weight.
    int product = 0;
    for (int row = 0; row < gating.rows; row += kRowsAtOnce) {
      const auto in_weight = [&](int r) { return smaller(r, gating.rows - 1) * length + c; };
      const AnyFloats& w = problem.weight;
      for (int r = 0; r < kRowsAtOnce; ++r)
        weight.read(r, w.data, w.dtype, in_weight(row + r), count);
      for (int t = 0; t < tokens; t += kTokensAtOnce, ++product) {
        const int64_t token = first + smaller(product, tokens - 1);
        add_dots<kTokensAtOnce, kRowsAtOnce>(
            x.rows + t, weight.rows, count, &sums[t][row], kPitch,
            address_of(problem.x, shape.dtype, token * length + c + count),
            address_of(w.data, w.dtype, in_weight(row + t / kTokensAtOnce % kRowsAtOnce) + count));
      }
    }
  }
  for (int t = 0; t < tokens; ++t) {
    open_gates(problem.gates, first + t, sums[t], norm_factor(squares[t], length, gating.norm_eps),
               affines);
    collapse_token<T>(problem, first + t);
  }
}

template <class T>
void pre_forward(const MhcPreProblem& problem) {
  const MhcShape& shape = problem.gates.shape;
  const RowAffines<T> affines(problem.gates.gating);
  const int64_t grain = round_up(grain_for(shape), kTokensAtOnce);
  parallel_for(shape.tokens, grain, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlockTokens) {
      pre_block(problem, affines, first, static_cast<int>(smaller(end - first, kBlockTokens)));
    }
  });
}

/// The gradients of post's inputs. It treats f as one more stream, whose row of mix is post.
template <class T>
void update_token_backward(const MhcPostBackwardProblem& problem, int64_t token) {
  const MhcShape& shape = problem.shape;
  const int n = shape.n;
  const auto row_of = [&](auto* post, auto* mix, int j) {
    return j == n ? post + token * n : mix + (token * n + j) * n;
  };
  T sums[kMaxStreams + 1][kMaxStreams] = {};
  Chunks<T, kMaxStreams> grads;
  Chunks<T, kMaxStreams + 1> inputs;
  T results[kMaxStreams + 1][kChunk<T>];
  for (int64_t c = 0; c < shape.width; c += kChunk<T>) {
    const auto count = smaller(shape.width - c, kChunk<T>);
    grads.read_streams(shape, problem.grad_out, token, c, count);
    inputs.read_streams(shape, problem.x, token, c, count);
    inputs.read(n, problem.f, shape.dtype, token * shape.width + c, count);
    for (int j = 0; j <= n; ++j) {
      add_dots_with(inputs.rows[j], grads.rows, n, count, sums[j]);
      combine(grads.rows,
              row_of(static_cast<const T*>(problem.post), static_cast<const T*>(problem.mix), j), n,
              count, results[j]);
    }
    for (int j = 0; j < n; ++j) {
      write_values(results[j], count, problem.grad_x, shape.dtype,
                   (token * n + j) * shape.width + c);
    }
    write_values(results[n], count, problem.grad_f, shape.dtype, token * shape.width + c);
  }
  for (int j = 0; j <= n; ++j) {
    std::memcpy(row_of(static_cast<T*>(problem.grad_post), static_cast<T*>(problem.grad_mix), j),
                sums[j], n * sizeof(T));
  }
}

template <class T>
void grad_pre_of_token(const MhcPreBackwardProblem& problem, int64_t token) {
  const MhcShape& shape = problem.gates.shape;
  T* sums = static_cast<T*>(problem.gates.grad_pre) + token * shape.n;
  std::memset(sums, 0, shape.n * sizeof(T));
  Chunks<T, kMaxStreams + 1> terms;
  for (int64_t c = 0; c < shape.width; c += kChunk<T>) {
    const auto count = smaller(shape.width - c, kChunk<T>);
    terms.read_streams(shape, problem.x, token, c, count);
    terms.read(shape.n, problem.grad_u, shape.dtype, token * shape.width + c, count);
    add_dots_with(terms.rows[shape.n], terms.rows, shape.n, count, sums);
  }
}

/// The backward pass takes fewer columns than a chunk has, so that those of the weight and of its
/// gradient stay in L1.
template <class T>
constexpr int64_t kBackwardColumns = 512 / sizeof(T);

/// Rounds `values`, adds the problem's addend if it has one, and stores them. Overwrites `values`.
template <class T>
void write_grad_x(const MhcPreBackwardProblem& problem, T* values, int64_t count, int64_t first) {
  const DType dtype = problem.gates.shape.dtype;
  if (problem.addend != nullptr) {
    T rounded[kBackwardColumns<T>];
    write_values(values, count, rounded, dtype, 0);
    Chunks<T, 2> terms;
    terms.read(0, rounded, dtype, 0, count);
    terms.read(1, problem.addend, dtype, first, count);
    const T ones[] = {1, 1};
    combine(terms.rows, ones, 2, count, values);
  }
  write_values(values, count, problem.grad_x, dtype, first);
}

template <class T>
void project_columns_backward(const MhcPreBackwardProblem& problem, int j, int64_t column) {
  using V = Vec<T>;
  constexpr int64_t kColumns = kBackwardColumns<T>;
  const MhcShape& shape = problem.gates.shape;
  const MhcSlopes at = slopes_for(shape.n);
  const int rows = problem.gates.gating.rows;
  const int64_t count = smaller(shape.width - column, kColumns);
  const auto in_row = [&](int64_t row) { return (row * shape.n + j) * shape.width + column; };

  // Copied, because rows of the weight are often a power of two apart and would evict each other.
  alignas(kVectorBytes) T weight[kMostMixRows][kColumns];
  alignas(kVectorBytes) T grad_weight[kMostMixRows][kColumns];
  for (int r = 0; r < rows; ++r) {
    std::memmove(
        weight[r],
        read_vectors(problem.weight.data, problem.weight.dtype, in_row(r), count, weight[r]),
        round_up(count, kLanes<T>) * sizeof(T));
    std::memset(grad_weight[r], 0, sizeof(grad_weight[r]));
  }

  static constexpr T kZeros[larger<int64_t>(kColumns, slopes_for(kMaxStreams).size)] = {};
  Chunks<T, 2> terms[kTokensAtOnce];
  alignas(kVectorBytes) T grad_x[kTokensAtOnce][kColumns] = {};
  for (int64_t first = 0; first < shape.tokens; first += kTokensAtOnce) {
    const int64_t tokens = smaller(shape.tokens - first, kTokensAtOnce);
    const T* slopes[kTokensAtOnce];
    for (int t = 0; t < kTokensAtOnce; ++t) {
      slopes[t] = terms[t].rows[0] = kZeros;
      if (t >= tokens) continue;
      const int64_t token = first + t;
      slopes[t] = static_cast<const T*>(problem.gates.out.data) + token * at.size;
      terms[t].read(0, problem.x, shape.dtype, in_row(token), count);
      terms[t].read(1, problem.grad_u, shape.dtype, token * shape.width + column, count);
      const T factors[] = {slopes[t][at.shrink], slopes[t][at.pre + j]};
      combine(terms[t].rows, factors, 2, count, grad_x[t]);
    }
    for (int64_t c = 0; c < count; c += kLanes<T>) {
      V x[kTokensAtOnce];
      V sums[kTokensAtOnce];
      for (int t = 0; t < kTokensAtOnce; ++t) {
        x[t] = load<V>(terms[t].rows[0] + c);
        sums[t] = load<V>(grad_x[t] + c);
      }
      for (int r = 0; r < rows; ++r) {
        V product{};
        for (int t = 0; t < kTokensAtOnce; ++t) {
          sums[t] = multiply_add(splat<V>(slopes[t][r]), load<V>(weight[r] + c), sums[t]);
          product = multiply_add(splat<V>(slopes[t][r]), x[t], product);
        }
        store(grad_weight[r] + c, load<V>(grad_weight[r] + c) + product);
      }
      for (int t = 0; t < kTokensAtOnce; ++t) store(grad_x[t] + c, sums[t]);
    }
    for (int t = 0; t < tokens; ++t) {
      write_grad_x(problem, grad_x[t], count, in_row(first + t));
    }
  }
  for (int r = 0; r < rows; ++r) {
    write_values(grad_weight[r], count, problem.grad_weight.data, problem.grad_weight.dtype,
                 in_row(r));
  }
}

template <class Visit>
void for_each_token(const MhcShape& shape, const Visit& visit) {
  parallel_for(shape.tokens, grain_for(shape), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) visit(token);
  });
}

template <class T>
void pre_backward(const MhcPreBackwardProblem& problem, const Queue& queue) {
  const MhcShape& shape = problem.gates.shape;
  for_each_token(shape, [&](int64_t token) { grad_pre_of_token<T>(problem, token); });
  mhc_gates_backward(problem.gates, queue);
  const int64_t parts = ceil_div(shape.width, kBackwardColumns<T>);
  const int64_t grain = ceil_div(64, larger(shape.tokens, 1));
  parallel_for(shape.n * parts, grain, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      project_columns_backward<T>(problem, static_cast<int>(part / parts),
                                  part % parts * kBackwardColumns<T>);
    }
  });
}

}  // namespace

void mhc_pre(const MhcPreProblem& problem, const Queue& queue) {
  const GatesProblem& gates = problem.gates;
  const DType dtype = gates.shape.sum_dtype();
  (dtype == DType::kFloat64 ? pre_forward<double> : pre_forward<float>)(problem);
  if (gates.gating.is_head()) return;
  sinkhorn(matrices_of(gates.gating, gates.mix, dtype, gates.shape.tokens), queue);
}

void mhc_pre_backward(const MhcPreBackwardProblem& problem, const Queue& queue) {
  const bool wide = problem.gates.shape.dtype == DType::kFloat64;
  (wide ? pre_backward<double> : pre_backward<float>)(problem, queue);
}

void mhc_post(const MhcShape& shape, const MhcUpdate& update, const Queue& /*queue*/) {
  auto* kernel = shape.dtype == DType::kFloat64 ? update_token<double> : update_token<float>;
  for_each_token(shape, [&](int64_t token) { kernel(shape, update, token); });
}

void mhc_post_backward(const MhcPostBackwardProblem& problem, const Queue& /*queue*/) {
  const bool wide = problem.shape.dtype == DType::kFloat64;
  auto* kernel = wide ? update_token_backward<double> : update_token_backward<float>;
  for_each_token(problem.shape, [&](int64_t token) { kernel(problem, token); });
}

}  // namespace rabbet::detail::RABBET_TARGET
