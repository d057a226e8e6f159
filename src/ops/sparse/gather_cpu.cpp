// Labelling items and copying blocks on the CPU.
#include "ops/sparse/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

template <class Function>
void for_each_item(const Segments& segments, const Function& function) {
  parallel_for(segments.size(), kGrain / 4, [&](int64_t begin, int64_t end) {
    for (auto segment = static_cast<int32_t>(begin); segment < end; ++segment) {
      const int32_t last = segments.start(segment + 1);
      for (int32_t item = segments.start(segment); item < last; ++item) function(segment, item);
    }
  });
}

template <class Bits, class Side>
void copy_range(const GatherProblem& problem, bool transposes, Side rows, Side cols, int64_t begin,
                int64_t end) {
  const int64_t size = rows * cols;
  for (int64_t block = begin; block < end; ++block) {
    Bits* out = static_cast<Bits*>(problem.out) + block * size;
    if (problem.sources[block] < 0) {
      std::memset(out, 0, size * sizeof(Bits));
      continue;
    }
    const Bits* from = static_cast<const Bits*>(problem.values) + problem.sources[block] * size;
    if (!transposes) {
      std::memcpy(out, from, size * sizeof(Bits));
      continue;
    }
    for (int64_t c = 0; c < cols; ++c) {
      for (int64_t r = 0; r < rows; ++r) *out++ = from[r * cols + c];
    }
  }
}

}  // namespace

void label_items(const Segments& segments, int32_t* labels, const Queue& /*queue*/) {
  for_each_item(segments, [=](int32_t segment, int32_t item) { labels[item] = segment; });
}

void label_places(const Segments& segments, const int32_t* places, int32_t* labels, int64_t size,
                  const Queue& /*queue*/) {
  parallel_for(size, 16 * kGrain, [&](int64_t begin, int64_t end) {
    std::memset(labels + begin, -1, (end - begin) * sizeof(int32_t));
  });
  for_each_item(segments, [=](int32_t segment, int32_t item) { labels[places[item]] = segment; });
}

void copy_blocks(const GatherProblem& problem, bool transposes, const Queue& /*queue*/) {
  for_blocks(problem, [&](int64_t begin, int64_t end) {
    visit_size(size_of(problem.dtype), [&]<class Bits>(Bits) {
      with_block_shape<Bits>(problem.block_rows, problem.block_cols, [&](auto rows, auto cols) {
        copy_range<Bits>(problem, transposes, rows, cols, begin, end);
      });
    });
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
