// The product of two matrices on the CPU, a row at a time.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "core/interrupt.h"
#include "ops/sparse/arithmetic/product.h"

namespace rabbet::detail::host {
namespace {

template <int64_t kSize>
using Constant = std::integral_constant<int64_t, kSize>;

/// Calls body(begin, end, stops) on ranges of rows, where stops(row) says whether to give up.
template <class Body>
void for_rows(const Bsr& a, const Body& body) {
  constexpr int64_t kGrainBlocks = 2048;
  constexpr int64_t kRowsToAsk = 64;
  Interruption interruption;
  const auto stops = [&](int64_t row) { return row % kRowsToAsk == 0 && interruption.requested(); };
  const int64_t blocks = a.offsets[a.grid_rows] * a.block_rows;
  parallel_for(a.grid_rows, kGrainBlocks * a.grid_rows / (blocks + 1) + 1,
               [&](int64_t begin, int64_t end) { body(begin, end, stops); });
  interruption.throw_if_requested();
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
    const T* __restrict from_a = static_cast<const T*>(problem.a.values) + left * rows * terms;
    const T* __restrict from_b = static_cast<const T*>(problem.b.values) + right * terms * cols;
    T* __restrict to = values + place * rows * cols;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t term = 0; term < terms; ++term) {
        const auto factor = static_cast<Sum<T>>(from_a[r * terms + term]);
        for (int64_t c = 0; c < cols; ++c) {
          to[r * cols + c] = static_cast<T>(static_cast<Sum<T>>(to[r * cols + c]) +
                                            factor * static_cast<Sum<T>>(from_b[term * cols + c]));
        }
      }
    }
  });
}

/// Calls function(rows, terms, cols), with constants for scalars and for what multigrid makes of
/// elasticity, so that their loops unroll.
template <class T, class Function>
void with_shapes(const ProductProblem& problem, const Function& function) {
  const auto tried = [&](auto rows, auto terms, auto cols) {
    return problem.a.block_rows == rows && problem.a.block_cols == terms &&
           problem.b.block_cols == cols && (function(rows, terms, cols), true);
  };
  if (tried(Constant<1>(), Constant<1>(), Constant<1>())) return;
  if constexpr (std::is_same_v<T, double>) {
    if (tried(Constant<3>(), Constant<3>(), Constant<3>())) return;
    if (tried(Constant<3>(), Constant<3>(), Constant<6>())) return;
    if (tried(Constant<6>(), Constant<3>(), Constant<6>())) return;
    if (tried(Constant<6>(), Constant<6>(), Constant<6>())) return;
  }
  function(problem.a.block_rows, problem.a.block_cols, problem.b.block_cols);
}

}  // namespace

void find_columns(const ProductProblem& problem) {
  std::atomic<bool> out_of_memory = false;
  for_rows(problem.a, [&](int64_t begin, int64_t end, const auto& stops) {
    // For each column, 1 plus the last row that had it. With calloc, only the pages of the columns
    // that occur take any memory or time.
    const std::unique_ptr<int32_t, decltype(&std::free)> memory(
        static_cast<int32_t*>(std::calloc(problem.b.grid_cols + 1, sizeof(int32_t))), &std::free);
    int32_t* seen = memory.get();
    if (seen == nullptr) return out_of_memory.store(true);
    for (int64_t row = begin; row < end && !stops(row); ++row) {
      const auto mark = static_cast<int32_t>(row + 1);
      if (problem.columns == nullptr) {
        int32_t count = 0;
        for_terms(problem, row, [&](int64_t, int64_t, int32_t column) {
          count += std::exchange(seen[column], mark) != mark ? 1 : 0;
        });
        problem.offsets[row] = count;
      } else {
        int32_t* next = problem.columns + problem.offsets[row];
        const int32_t* last = problem.columns + problem.offsets[row + 1];
        // Whether a column is new cannot be predicted, so each is written, and a repeat
        // overwritten.
        for_terms(problem, row, [&](int64_t, int64_t, int32_t column) {
          if (next == last) return;
          *next = column;
          next += std::exchange(seen[column], mark) != mark ? 1 : 0;
        });
        std::sort(problem.columns + problem.offsets[row], next);
      }
    }
  });
  if (out_of_memory) throw std::bad_alloc();
  if (problem.columns == nullptr) problem.offsets[problem.a.grid_rows] = 0;
}

void add_rows(const ProductProblem& problem) {
  for_rows(problem.a, [&](int64_t begin, int64_t end, const auto& stops) {
    int32_t places[4096];
    visit(WideTypes{}, problem.a.dtype, [&]<class T>(T) {
      with_shapes<T>(problem, [&](auto rows, auto terms, auto cols) {
        for (int64_t row = begin; row < end && !stops(row); ++row) {
          add_row<T>(problem, row, rows, terms, cols, places);
        }
      });
    });
  });
}

}  // namespace rabbet::detail::host
