// Sinkhorn and its gradient on the CPU. Up to 8 x 8, each SIMD lane owns a matrix and no sum
// crosses lanes. A larger matrix has its rows laid along the vectors.
#include "ops/mhc/sinkhorn/kernels.h"
#include "ops/mhc/sinkhorn/math.h"
#include "ops/mhc/values.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

template <class T>
constexpr T kPadding = -__builtin_inf();

// The work that is worth waking a thread for, in entries times rounds.
constexpr int64_t kGrainWork = 1 << 16;

template <class T>
const T* read_matrices(const SinkhornProblem& problem, const void* from, int64_t first,
                       int64_t count, T* buffer) {
  const int64_t entries = int64_t{problem.n} * problem.n;
  return read_values(from, problem.dtype, first * entries, count * entries, buffer);
}

template <class T>
void write_matrices(const SinkhornProblem& problem, int64_t first, int64_t count, const T* from) {
  const int64_t entries = int64_t{problem.n} * problem.n;
  write_values(from, count * entries, problem.out, problem.dtype, first * entries);
}

template <class T>
struct MatrixPerLane {
  using V = Vec<T>;
  static constexpr int kRowTerms = 1;
  static constexpr int kColumnTerms = 1;
  int n;
  T floor_value;

  static V row_max(V value) { return value; }
  static V row_sum(V value) { return value; }
  static void column_sums(V* /*sums*/) {}
  [[nodiscard]] V floor(int r, int c) const { return splat<V>(r < n && c < n ? floor_value : 0); }
};

template <class T, int kSize>
void matrix_per_lane(const SinkhornProblem& problem, int64_t begin, int64_t end) {
  using V = Vec<T>;
  constexpr int kEntries = kSize * kSize;
  const int n = problem.n;
  T buffer[kLanes<T> * kEntries];
  for (int64_t first = begin; first < end; first += kLanes<T>) {
    const int count = static_cast<int>(smaller(end - first, kLanes<T>));
    const bool whole_vectors = kEntries % kLanes<T> == 0 && n == kSize && count == kLanes<T>;
    const T* logits = read_matrices(problem, problem.logits, first, count, buffer);
    V p[kSize][kSize];
    const auto entry = [&](int index) -> V& { return p[index / kSize][index % kSize]; };
    const auto for_each_lane = [&](const auto& visit) {
      for (int lane = 0, index = 0; lane < count; ++lane) {
        for (int r = 0; r < n; ++r) {
          for (int c = 0; c < n; ++c) visit(p[r][c], lane, index++);
        }
      }
    };

    if (whole_vectors) {
      for (int base = 0; base + kLanes<T> <= kEntries; base += kLanes<T>) {
        V square[kLanes<T>];
        for (int i = 0; i < kLanes<T>; ++i) square[i] = load<V>(logits + i * kEntries + base);
        transpose(square);
        for (int i = 0; i < kLanes<T>; ++i) entry(base + i) = square[i];
      }
    } else {
      for (int i = 0; i < kEntries; ++i) entry(i) = splat<V>(kPadding<T>);
      for_each_lane([&](V& vector, int lane, int index) { vector[lane] = logits[index]; });
    }

    sinkhorn_tile(p, problem.iters, static_cast<T>(problem.eps),
                  MatrixPerLane<T>{n, static_cast<T>(problem.floor)});

    if (whole_vectors) {
      for (int base = 0; base + kLanes<T> <= kEntries; base += kLanes<T>) {
        V square[kLanes<T>];
        for (int i = 0; i < kLanes<T>; ++i) square[i] = entry(base + i);
        transpose(square);
        for (int i = 0; i < kLanes<T>; ++i) store(buffer + i * kEntries + base, square[i]);
      }
    } else {
      for_each_lane([&](V& vector, int lane, int index) { buffer[index] = vector[lane]; });
    }
    write_matrices(problem, first, count, buffer);
  }
}

template <class T>
struct RowsAlongVectors {
  using V = Vec<T>;
  static constexpr int kRowTerms = kLanes<T>;
  static constexpr int kColumnTerms = 1;
  int n;
  T floor_value;

  static V row_max(V value) {
    T top = value[0];
    for (int lane = 1; lane < kLanes<T>; ++lane) top = larger(top, T{value[lane]});
    return splat<V>(top);
  }
  static V row_sum(V value) { return splat<V>(sum_lanes(value)); }
  static void column_sums(V* /*sums*/) {}
  [[nodiscard]] V floor(int r, int c) const {
    V column;
    for (int lane = 0; lane < kLanes<T>; ++lane) column[lane] = static_cast<T>(lane);
    return column < static_cast<T>(r < n ? n - c * kLanes<T> : 0) ? splat<V>(floor_value) : V{};
  }
};

template <class T, int kSize>
void rows_along_vectors(const SinkhornProblem& problem, int64_t begin, int64_t end) {
  using V = Vec<T>;
  const int64_t n = problem.n;
  T buffer[kSize * kSize];
  for (int64_t matrix = begin; matrix < end; ++matrix) {
    const T* logits = read_matrices(problem, problem.logits, matrix, 1, buffer);
    V p[kSize][kSize / kLanes<T>];
    for (int r = 0; r < kSize; ++r) {
      for (V& vector : p[r]) vector = splat<V>(kPadding<T>);
      if (r < n) std::memcpy(p[r], logits + r * n, n * sizeof(T));
    }
    sinkhorn_tile(p, problem.iters, static_cast<T>(problem.eps),
                  RowsAlongVectors<T>{problem.n, static_cast<T>(problem.floor)});
    for (int r = 0; r < n; ++r) std::memcpy(buffer + r * n, p[r], n * sizeof(T));
    write_matrices(problem, matrix, 1, buffer);
  }
}

template <class T>
auto* kernel_for(int n) {
  if (n <= 2) return matrix_per_lane<T, 2>;
  if (n <= 4) return matrix_per_lane<T, 4>;
  if (n <= 8) return matrix_per_lane<T, 8>;
  if (n <= 16) return rows_along_vectors<T, 16>;
  return n <= 32 ? rows_along_vectors<T, 32> : rows_along_vectors<T, kMaxSinkhornSize>;
}

template <class T, int kRows, int kCols>
struct Divisors {
  using V = Vec<T>;
  V rows[kRoundsKept<T>][kRows];
  V columns[kRoundsKept<T>][kCols];

  void keep_row(int slot, int r, V value) { rows[slot][r] = value; }
  void keep_column(int slot, int c, V value) { columns[slot][c] = value; }
  [[nodiscard]] V row(int slot, int r) const { return rows[slot][r]; }
  [[nodiscard]] V column(int slot, int c) const { return columns[slot][c]; }
  static void sync() {}
};

template <class T, int kSize>
void backward(const SinkhornProblem& problem, const void* grad_out, int64_t begin, int64_t end) {
  using V = Vec<T>;
  constexpr bool kPerLane = kSize <= 8;
  constexpr int kAtOnce = kPerLane ? kLanes<T> : 1;
  constexpr int kCols = kPerLane ? kSize : kSize / kLanes<T>;
  const int n = problem.n;
  const std::conditional_t<kPerLane, MatrixPerLane<T>, RowsAlongVectors<T>> team{
      n, static_cast<T>(problem.floor)};
  T buffer[kAtOnce * kSize * kSize];
  V logits[kSize][kCols];
  V grad[kSize][kCols];
  Divisors<T, kSize, kCols> divisors;
  for (int64_t first = begin; first < end; first += kAtOnce) {
    const int64_t count = smaller(end - first, kAtOnce);
    // Gives each entry's index in the arrays, and its row, vector and lane in a tile.
    const auto for_each_entry = [&](const auto& visit) {
      for (int matrix = 0, index = 0; matrix < count; ++matrix) {
        for (int r = 0; r < n; ++r) {
          for (int c = 0; c < n; ++c) {
            visit(index++, r, kPerLane ? c : c / kLanes<T>, kPerLane ? matrix : c % kLanes<T>);
          }
        }
      }
    };
    const auto fill = [&](V(&tile)[kSize][kCols], const void* from, T padding) {
      const T* values = read_matrices(problem, from, first, count, buffer);
      for (auto& row : tile) {
        for (V& vector : row) vector = splat<V>(padding);
      }
      for_each_entry([&](int index, int r, int c, int lane) { tile[r][c][lane] = values[index]; });
    };
    fill(logits, problem.logits, kPadding<T>);
    fill(grad, grad_out, 0);
    sinkhorn_backward_tile(logits, grad, problem.iters, static_cast<T>(problem.eps), team,
                           divisors);
    for_each_entry([&](int index, int r, int c, int lane) { buffer[index] = grad[r][c][lane]; });
    write_matrices(problem, first, count, buffer);
  }
}

template <class T>
auto* backward_for(int n) {
  if (n <= 4) return backward<T, 4>;
  if (n <= 8) return backward<T, 8>;
  return n <= 16 ? backward<T, 16> : backward<T, kMaxSinkhornSize>;
}

int64_t grain_for(const SinkhornProblem& problem) {
  const int64_t work = int64_t{problem.n} * problem.n * problem.iters;
  return round_up(ceil_div(kGrainWork, work), problem.n <= 8 ? kLanes<float> : 1);
}

}  // namespace

void sinkhorn_backward(const SinkhornProblem& problem, const void* grad_out,
                       const Queue& /*queue*/) {
  auto* kernel = problem.dtype == DType::kFloat64 ? backward_for<double>(problem.n)
                                                  : backward_for<float>(problem.n);
  parallel_for(problem.count, grain_for(problem),
               [&](int64_t begin, int64_t end) { kernel(problem, grad_out, begin, end); });
}

void sinkhorn(const SinkhornProblem& problem, const Queue& /*queue*/) {
  auto* kernel = problem.dtype == DType::kFloat64 ? kernel_for<double>(problem.n)
                                                  : kernel_for<float>(problem.n);
  parallel_for(problem.count, grain_for(problem),
               [&](int64_t begin, int64_t end) { kernel(problem, begin, end); });
}

}  // namespace rabbet::detail::RABBET_TARGET
