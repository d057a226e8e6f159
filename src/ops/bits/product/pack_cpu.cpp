// pack and unpack on the CPU. Rows are cut into segments, so that one long row is threaded too.
#include "cpu/simd.h"
#include "ops/bits/product/kernels.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

constexpr int64_t kSegment = 2048;
constexpr int64_t kGrainElements = 1 << 16;

/// Calls function(row, first, count) for segments of up to kSegment elements.
template <class Function>
void for_each_segment(int64_t rows, int64_t length, int64_t cost, const Function& function) {
  const int64_t segments = ceil_div(length, kSegment);
  const int64_t grain = ceil_div(kGrainElements, smaller(length, kSegment) * cost);
  parallel_for(rows * segments, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index % segments * kSegment;
      function(index / segments, first, smaller(length - first, kSegment));
    }
  });
}

template <class Bits>
void pack_rows(const PackProblem& problem) {
  for_each_segment(
      problem.x.count, problem.x.length, 1, [&](int64_t row, int64_t first, int64_t count) {
        const SignRule rule = problem.rule;
        const Bits* x = problem.x.row<Bits>(row) + first;
        uint8_t flags[kSegment + 8];
        for (int64_t i = 0; i < count; ++i) flags[i] = rule.positive(x[i]);
        std::memset(flags + count, 0, 8);
        // The multiplication moves the low bit of each of eight bytes into the top byte.
        const uint64_t gather = problem.big_endian ? 0x8040201008040201 : 0x0102040810204080;
        uint8_t* out = problem.out.row<uint8_t>(row) + first / 8;
        for (int64_t i = 0; i < count; i += 8) *out++ = load<uint64_t>(flags + i) * gather >> 56;
      });
}

/// Reads 64 rows at a time, so that each column's bits are written eight bytes together.
template <class Bits>
void pack_columns(const PackProblem& problem) {
  const Rows& x = problem.x;
  for_each_segment(ceil_div(x.count, 64), x.length, 64,
                   [&](int64_t group, int64_t first, int64_t count) {
                     const SignRule rule = problem.rule;
                     const int rows = static_cast<int>(smaller(x.count - 64 * group, 64));
                     uint8_t bytes[8][kSegment];
                     for (int r = 0; r < rows; ++r) {
                       const Bits* values = x.row<Bits>(64 * group + r) + first;
                       uint8_t* __restrict line = bytes[r / 8];
                       if (r % 8 == 0) std::memset(line, 0, count);
                       const uint8_t bit = 1 << bit_of(r % 8, problem.big_endian);
                       for (int64_t i = 0; i < count; ++i)
                         line[i] |= rule.positive(values[i]) ? bit : 0;
                     }
                     for (int64_t i = 0; i < count; ++i) {
                       uint8_t* out = problem.out.row<uint8_t>(first + i) + 8 * group;
                       for (int byte = 0; 8 * byte < rows; ++byte) out[byte] = bytes[byte][i];
                     }
                   });
}

template <class Bits>
void unpack_rows(const UnpackProblem& problem) {
  const Rows& rows = problem.out;
  for_each_segment(rows.count, rows.length, 1, [&](int64_t row, int64_t first, int64_t count) {
    // Each byte is repeated eight times, and each copy keeps one bit.
    const uint64_t select = problem.big_endian ? 0x0102040810204080 : 0x8040201008040201;
    const uint8_t* packed = problem.packed.row<uint8_t>(row) + first / 8;
    uint8_t flags[kSegment];
    for (int64_t i = 0; i < count; i += 8) {
      store(flags + i, *packed++ * uint64_t{0x0101010101010101} & select);
    }
    const auto plus = static_cast<Bits>(problem.plus_one);
    const auto minus = static_cast<Bits>(problem.minus_one);
    Bits* out = rows.row<Bits>(row) + first;
    for (int64_t i = 0; i < count; ++i) out[i] = flags[i] != 0 ? plus : minus;
  });
}

}  // namespace

void pack(const PackProblem& problem, const Queue& /*queue*/) {
  visit_size(size_of(problem.x.dtype), [&]<class Bits>(Bits) {
    problem.transposed ? pack_columns<Bits>(problem) : pack_rows<Bits>(problem);
  });
}

void unpack(const UnpackProblem& problem, const Queue& /*queue*/) {
  visit_size(size_of(problem.out.dtype), [&]<class Bits>(Bits) { unpack_rows<Bits>(problem); });
}

}  // namespace rabbet::detail::RABBET_TARGET
