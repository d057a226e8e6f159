// Summing the triplets of each block on the CPU.
#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

/// sums[e] = the sum over sources[begin], sources[begin + step], ... of element e of that block.
template <class T>
RABBET_HOST_DEVICE void sum_run(const T* values, int64_t size, const int32_t* sources,
                                int64_t begin, int64_t end, int step, int64_t count, Sum<T>* sums) {
  const T* block = values + sources[begin] * size;
  for (int64_t e = 0; e < count; ++e) sums[e] = static_cast<Sum<T>>(block[e]);
  for (int64_t at = begin + step; at < end; at += step) {
    block = values + sources[at] * size;
    for (int64_t e = 0; e < count; ++e) sums[e] += static_cast<Sum<T>>(block[e]);
  }
}

/// Sums a block of more than kMostInOrder sources, in the order that a GPU does.
template <class T>
[[gnu::noinline]] void sum_many(const T* values, int64_t size, const int32_t* sources,
                                int64_t begin, int64_t end, int64_t count, T* out) {
  Sum<T> sums[kSpan];
  Sum<T> partial[kSpan];
  sum_run(values, size, sources, begin, end, kPartialSums, count, sums);
  for (int i = 1; i < kPartialSums; ++i) {
    sum_run(values, size, sources, begin + i, end, kPartialSums, count, partial);
    for (int64_t e = 0; e < count; ++e) sums[e] += partial[e];
  }
  for (int64_t e = 0; e < count; ++e) out[e] = static_cast<T>(sums[e]);
}

template <class T, class Side>
void sum_range(const GatherProblem& problem, Side rows, Side cols, int64_t begin, int64_t end) {
  const int64_t size = rows * cols;
  for (int64_t block = begin; block < end; ++block) {
    const int32_t first = problem.blocks.offsets[block];
    const int32_t last = problem.blocks.offsets[block + 1];
    for (int64_t base = 0; base < size; base += kSpan) {
      const T* values = static_cast<const T*>(problem.values) + base;
      T* out = static_cast<T*>(problem.out) + block * size + base;
      const int64_t count = smaller(size - base, kSpan);
      if (last - first > kMostInOrder) {
        sum_many(values, size, problem.sources, first, last, count, out);
        continue;
      }
      Sum<T> sums[kSpan];
      sum_run(values, size, problem.sources, first, last, 1, count, sums);
      for (int64_t e = 0; e < count; ++e) out[e] = static_cast<T>(sums[e]);
    }
  }
}

}  // namespace

void sum_blocks(const GatherProblem& problem, const Queue& /*queue*/) {
  for_blocks(problem, [&](int64_t begin, int64_t end) {
    visit(ValueTypes{}, problem.dtype, [&]<class T>(T) {
      with_block_shape<T>(problem.block_rows, problem.block_cols, [&](auto rows, auto cols) {
        sum_range<T>(problem, rows, cols, begin, end);
      });
    });
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
