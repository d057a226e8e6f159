// The product of two matrices on the CPU, a row at a time.
#include "ops/sparse/arithmetic/product.h"
#include "ops/sparse/arithmetic/row_sum.h"

namespace rabbet::detail::host {
namespace {

template <int64_t kSize>
using Constant = std::integral_constant<int64_t, kSize>;

/// Counts each row's columns, or lists them, or also sums their values, as T says for a RowSum.
template <class T>
void sum_rows(const ProductProblem& problem) {
  const Bsr& a = problem.a;
  for_rows(a, [&](int64_t begin, int64_t end, const auto& stops) {
    RowSum<T> sum(problem.b);
    for (int64_t row = begin; row < end && !stops(row); ++row) {
      if constexpr (std::is_same_v<T, OnlyCount>) {
        problem.offsets[row] = static_cast<int32_t>(sum.add(columns_of(a, row), nullptr, {}));
      } else {
        const int32_t first = problem.offsets[row];
        std::span list(problem.columns + first, problem.offsets[row + 1] - first);
        const T* factors =
            RowSum<T>::kSums ? static_cast<const T*>(a.values) + a.offsets[row] : nullptr;
        list = list.first(sum.add(columns_of(a, row), factors, list));
        sort_columns(list);
        if constexpr (RowSum<T>::kSums) {
          T* values = static_cast<T*>(problem.values) + first;
          for (const int32_t column : list) *values++ = sum.take(column);
        }
      }
    }
  });
}

/// A column's place is the number of smaller ones. Counting those takes vector comparisons, and no
/// branch that could be mispredicted.
constexpr size_t kMostCounted = 32;
void sort_by_counting(std::span<int32_t> columns) {
  using Four [[gnu::vector_size(16)]] = int32_t;
  const size_t count = columns.size();
  int32_t unsorted[kMostCounted] = {};
  int32_t places[kMostCounted];
  std::ranges::copy(columns, unsorted);
  for (size_t first = 0; first < count; first += 4) {
    Four mine;
    Four ranks{};
    std::memcpy(&mine, unsorted + first, sizeof(mine));
    // A true comparison is -1.
    for (size_t other = 0; other < count; ++other) ranks -= mine > unsorted[other];
    std::memcpy(places + first, &ranks, sizeof(ranks));
  }
  for (size_t i = 0; i < count; ++i) columns[places[i]] = unsorted[i];
}

/// Returns false, and does nothing, unless the columns lie close together, as they do in a mesh.
bool sort_by_bitmap(std::span<int32_t> columns) {
  constexpr size_t kMostWords = 4096;
  const auto [least, most] = std::ranges::minmax(columns);
  const size_t words = (most - least) / 64 + 1;
  if (words > smaller(kMostWords, 16 * columns.size())) return false;
  uint64_t bitmap[kMostWords];
  std::fill_n(bitmap, words, 0);
  for (const int32_t column : columns) {
    const auto bit = static_cast<uint32_t>(column - least);
    bitmap[bit / 64] |= uint64_t{1} << bit % 64;
  }
  int32_t* next = columns.data();
  for (size_t word = 0; word < words; ++word) {
    for (uint64_t bits = bitmap[word]; bits != 0; bits &= bits - 1) {
      *next++ = least + static_cast<int32_t>(64 * word) + std::countr_zero(bits);
    }
  }
  return true;
}

template <class Function>
void for_terms(const ProductProblem& problem, int64_t row, const Function& function) {
  const Bsr& a = problem.a;
  const Bsr& b = problem.b;
  const int32_t* columns = b.columns;
  for (int64_t left = a.offsets[row], last = a.offsets[row + 1]; left < last; ++left) {
    const int64_t end = b.offsets[a.columns[left] + 1];
    for (int64_t right = b.offsets[a.columns[left]]; right < end; ++right) {
      function(left, right, columns[right]);
    }
  }
}

template <class T, class Rows, class Terms, class Cols>
RABBET_HOST_DEVICE void add_block_product(Rows rows, Terms terms, Cols cols, const T* __restrict a,
                                          const T* __restrict b, T* __restrict to) {
  for (int64_t r = 0; r < rows; ++r, a += terms, to += cols) {
    if constexpr (std::is_same_v<Cols, Constant<6>>) {
      // The compiler does not find these vectors by itself.
      using Pair [[gnu::vector_size(16), gnu::aligned(8), gnu::may_alias]] = double;
      for (int64_t c = 0; c < cols; c += 2) {
        Pair sum = *reinterpret_cast<const Pair*>(to + c);
        for (int64_t term = 0; term < terms; ++term) {
          sum += a[term] * *reinterpret_cast<const Pair*>(b + term * cols + c);
        }
        *reinterpret_cast<Pair*>(to + c) = sum;
      }
    } else {
      for (int64_t term = 0; term < terms; ++term) {
        const auto factor = static_cast<Sum<T>>(a[term]);
        for (int64_t c = 0; c < cols; ++c) {
          to[c] = static_cast<T>(static_cast<Sum<T>>(to[c]) +
                                 factor * static_cast<Sum<T>>(b[term * cols + c]));
        }
      }
    }
  }
}

template <class T, class Rows, class Terms, class Cols>
void add_row(const ProductProblem& problem, int64_t row, Rows rows, Terms terms, Cols cols,
             std::span<int32_t, 4096> places) {
  const int32_t begin = problem.offsets[row];
  const int32_t end = problem.offsets[row + 1];
  T* values = static_cast<T*>(problem.values);
  std::fill(values + begin * rows * cols, values + end * rows * cols, T{});
  // Most columns have a slot of their own here, which spares the search.
  for (int32_t place = begin; place < end; ++place) {
    places[problem.columns[place] % places.size()] = place;
  }
  for_terms(problem, row, [&](int64_t left, int64_t right, int32_t column) {
    int32_t place = places[column % places.size()];
    if (problem.columns[place] != column) place = lower_bound(problem.columns, begin, end, column);
    const T* from_a = static_cast<const T*>(problem.a.values) + left * rows * terms;
    const T* from_b = static_cast<const T*>(problem.b.values) + right * terms * cols;
    T* to = values + place * rows * cols;
    add_block_product(rows, terms, cols, from_a, from_b, to);
  });
}

/// Calls function(rows, terms, cols), with constants for what multigrid makes of
/// elasticity, so that their loops unroll.
template <class T, class Function>
void with_shapes(const ProductProblem& problem, const Function& function) {
  const auto tried = [&](auto rows, auto terms, auto cols) {
    return problem.a.block_rows == rows && problem.a.block_cols == terms &&
           problem.b.block_cols == cols && (function(rows, terms, cols), true);
  };
  if constexpr (std::is_same_v<T, double>) {
    if (tried(Constant<3>(), Constant<3>(), Constant<3>())) return;
    if (tried(Constant<3>(), Constant<3>(), Constant<6>())) return;
    if (tried(Constant<6>(), Constant<3>(), Constant<6>())) return;
    if (tried(Constant<6>(), Constant<6>(), Constant<6>())) return;
  }
  function(problem.a.block_rows, problem.a.block_cols, problem.b.block_cols);
}

}  // namespace

void sort_columns(std::span<int32_t> columns) {
  if (columns.size() <= kMostCounted) return sort_by_counting(columns);
  if (!sort_by_bitmap(columns)) std::ranges::sort(columns);
}

void find_columns(const ProductProblem& problem) {
  if (problem.columns != nullptr) return sum_rows<OnlyColumns>(problem);
  sum_rows<OnlyCount>(problem);
  problem.offsets[problem.a.grid_rows] = 0;
}

void make_rows(const ProductProblem& problem) {
  const Bsr& a = problem.a;
  const Bsr& b = problem.b;
  const bool has_scalars = a.block_rows * a.block_cols * b.block_cols == 1;
  // A sum for each column must not take far more memory than the operands do.
  if (has_scalars && b.grid_cols <= a.room + b.room) {
    return visit(WideTypes{}, a.dtype, [&]<class T>(T) { sum_rows<Sum<T>>(problem); });
  }
  host::find_columns(problem);
  for_rows(a, [&](int64_t begin, int64_t end, const auto& stops) {
    int32_t places[4096];
    visit(WideTypes{}, a.dtype, [&]<class T>(T) {
      with_shapes<T>(problem, [&](auto rows, auto terms, auto cols) {
        for (int64_t row = begin; row < end && !stops(row); ++row) {
          add_row<T>(problem, row, rows, terms, cols, places);
        }
      });
    });
  });
}

}  // namespace rabbet::detail::host
