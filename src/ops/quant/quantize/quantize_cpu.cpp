#include "cpu/convert.h"
#include "ops/quant/quantize/kernels.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

constexpr int64_t kPiece = 4096;

void quantize_row(const QuantizeProblem& problem, int64_t row) {
  const Rows& x = problem.x;
  float buffer[kPiece];
  const float* values = nullptr;
  const auto read = [&](int64_t first) {
    const int64_t count = smaller(x.length - first, kPiece);
    values = as_floats(x.row(row) + first * size_of(x.dtype), x.dtype, count, buffer);
    return count;
  };

  RowExtent extent;
  for (int64_t first = 0; problem.scales != nullptr && first < x.length; first += kPiece) {
    const int64_t count = read(first);
    for (int64_t i = 0; i < count; ++i) extent.include(values[i]);
  }
  const RowQuantizer quantizer = problem.quantizer(row, extent, true);
  const bool still_in_buffer = values != nullptr && x.length <= kPiece;
  for (int64_t first = 0; first < x.length; first += kPiece) {
    const int64_t count = still_in_buffer ? x.length : read(first);
    const float* from = values;
    int8_t* __restrict q = problem.q.row<int8_t>(row) + first;
    if (problem.q.dtype == DType::kInt8) {
      for (int64_t i = 0; i < count; ++i) q[i] = quantizer.to_int8(from[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) q[i] = quantizer.to_float8(from[i]);
    }
  }
}

}  // namespace

void quantize(const QuantizeProblem& problem, const Queue& /*queue*/) {
  parallel_for(problem.x.count, ceil_div(1 << 15, problem.x.length + 16),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) quantize_row(problem, row);
               });
}

}  // namespace rabbet::detail::RABBET_TARGET
