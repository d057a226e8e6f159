// Selecting and sorting on the CPU.
#include <algorithm>
#include <cstring>

#include "ops/bits/search/kernels.h"

namespace rabbet::detail::cpu {
namespace {

template <class T>
void sort_smallest(T* items, int64_t count, int64_t k) {
  if (k < count) std::nth_element(items, items + k, items + count);
  std::sort(items, items + smaller(count, k));
}

}  // namespace

Key keep_smallest(Key* keys, int count, int k) {
  std::nth_element(keys, keys + k - 1, keys + count);
  return keys[k - 1] + 1;
}

void merge(const SearchProblem& problem, int64_t query) {
  Key* keys = problem.list(query, 0);
  int count = 0;
  for (int worker = 0; worker < problem.workers; ++worker) {
    const int size = problem.size(query, worker);
    std::memmove(keys + count, problem.list(query, worker), size * sizeof(Key));
    count += size;
  }
  sort_smallest(keys, count, problem.k);
  for (int i = 0; i < problem.k; ++i) problem.out.write(query * problem.k, i, keys, count);
}

void write_matches(const SearchProblem& problem) {
  const Matches& matches = problem.options.matches;
  std::sort(matches.found, matches.found + matches.kept());
  for (int64_t i = 0; i < matches.kept(); ++i) problem.out.write(i, matches.found[i].key);
  for (int64_t query = 0; query <= matches.queries; ++query) {
    matches.write_offset(query, matches.found);
  }
}

void rank(const RescoreProblem& problem, int64_t query) {
  Scored* items = problem.scored + query * problem.candidate_count;
  sort_smallest(items, problem.candidate_count, problem.k);
  for (int64_t i = 0; i < problem.k; ++i) problem.write(query, i, items);
}

}  // namespace rabbet::detail::cpu
