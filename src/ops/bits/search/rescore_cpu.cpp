// rescore on the CPU: every candidate's dot product, and then each query's ranking.
#include "cpu/convert.h"
#include "ops/bits/search/kernels.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

using Floats = Vec<float>;

constexpr int kBlock = 512;
constexpr int kChains = 4;
constexpr int kStep = kChains * kLanes<float>;

/// Part of a row of vectors as floats, in `buffer` unless it can be used where it lies.
const float* read_vector(const RescoreProblem& problem, const char* from, int count,
                         float* buffer) {
  const DType dtype = problem.vector_dtype;
  const int64_t size = size_of(dtype);
  double gathered[kBlock];
  if (problem.element_stride_bytes != size || !is_aligned(from, size)) {
    visit_size(size, [&]<class T>(T) {
      for (int64_t i = 0; i < count; ++i) {
        store(reinterpret_cast<T*>(gathered) + i, load<T>(from + i * problem.element_stride_bytes));
      }
    });
    from = reinterpret_cast<const char*>(gathered);
    if (dtype == DType::kFloat32)
      return static_cast<float*>(std::memcpy(buffer, from, count * size));
  }
  if (dtype != DType::kInt8) return as_floats(from, dtype, count, buffer);
  const auto* __restrict values = reinterpret_cast<const int8_t*>(from);
  for (int i = 0; i < count; ++i) buffer[i] = values[i];
  return buffer;
}

template <bool kByDistance>
float dot(const RescoreProblem& problem, int64_t query, int64_t id) {
  const Rows& queries = problem.queries;
  Floats sums[kChains] = {};
  float rest = 0;
  for (int64_t first = 0; first < queries.length; first += kBlock) {
    const auto count = static_cast<int>(smaller<int64_t>(queries.length - first, kBlock));
    float buffers[2][kBlock];
    const float* a = as_floats(queries.row(query) + first * size_of(queries.dtype), queries.dtype,
                               count, buffers[0]);
    const float* b = read_vector(
        problem,
        problem.vectors + id * problem.row_stride_bytes + first * problem.element_stride_bytes,
        count, buffers[1]);
    const auto add = [&](Floats& sum, int at) {
      const auto x = load<Floats>(a + at);
      const auto y = load<Floats>(b + at);
      sum = kByDistance ? multiply_add(x - y, y - x, sum) : multiply_add(x, y, sum);
    };
    int i = 0;
    for (; i + kStep <= count; i += kStep) {
      for (int chain = 0; chain < kChains; ++chain) add(sums[chain], i + chain * kLanes<float>);
    }
    for (; i + kLanes<float> <= count; i += kLanes<float>) add(sums[0], i);
    for (; i < count; ++i) rest += kByDistance ? (a[i] - b[i]) * (b[i] - a[i]) : a[i] * b[i];
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

/// Rows are scattered, so each would otherwise begin with a wait for memory.
void prefetch_row(const RescoreProblem& problem, int64_t id) {
  if (!problem.has_row(id) || problem.element_stride_bytes != size_of(problem.vector_dtype)) return;
  const auto bytes = smaller<int64_t>(problem.queries.length * problem.element_stride_bytes, 1024);
  for (int64_t byte = 0; byte < bytes; byte += 64) {
    __builtin_prefetch(problem.vectors + id * problem.row_stride_bytes + byte);
  }
}

}  // namespace

void rescore(const RescoreProblem& problem, const Queue& /*queue*/) {
  const int64_t count = problem.candidate_count;
  const int64_t grain = ceil_div(1 << 15, problem.queries.length + 32);
  const auto score = problem.by_distance ? dot<true> : dot<false>;
  Interruption interruption;
  parallel_for(problem.queries.count * count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      // This asks often, since each row of a memory map may wait for a disk.
      if (i % 64 == 0 && interruption.requested()) return;
      if (i + 2 < end) prefetch_row(problem, problem.candidates[i + 2]);
      const int64_t id = problem.candidates[i];
      problem.scored[i] =
          problem.has_row(id) ? Scored::of(score(problem, i / count, id), id) : Scored::skipped();
    }
  });
  interruption.throw_if_requested();
  parallel_for(problem.queries.count, ceil_div(1 << 12, count + problem.k),
               [&](int64_t begin, int64_t end) {
                 for (int64_t query = begin; query < end; ++query) cpu::rank(problem, query);
               });
}

}  // namespace rabbet::detail::RABBET_TARGET
