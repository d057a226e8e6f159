// The quantisers on the CPU. A thread works out a span of a row as floats, finds their scale and
// applies it. Rows of several spans, and square blocks, are worked out twice.
#include <mutex>

#include "core/math.h"
#include "cpu/convert.h"
#include "ops/quant/quantize/activation.h"
#include "ops/quant/quantize/kernels.h"
#include "rabbet/detail/parallel.h"
#include "rabbet/runtime.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

using Floats = Vec<float>;

/// The values that pass through the steps of a formula together, in L1.
constexpr int64_t kPiece = 1024;

const float* read_floats(const Rows& rows, int64_t row, int64_t first, int64_t count,
                         float* buffer) {
  return as_floats(rows.row(row) + first * size_of(rows.dtype), rows.dtype, count, buffer);
}

/// Calls function(i, vector) for `count` values. Zeros fill up the last vector.
template <class Function>
void for_each_vector(const float* values, int64_t count, const Function& function) {
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) function(i, load<Floats>(values + i));
  if (i == count) return;
  Floats last{};
  std::memcpy(&last, values + i, (count - i) * sizeof(float));
  function(i, last);
}

/// Evaluates the formula on spans of rows.
class Evaluator {
 public:
  explicit Evaluator(const QuantizeProblem& problem) : problem_(problem) {}

  /// The best length for a span. Plain values are sooner converted again than fetched from L2.
  [[nodiscard]] int64_t span() const {
    return problem_.formula == Formula::kPlain ? 4 * kPiece : kLongestHeldRow;
  }

  /// For at most kLongestHeldRow values. They last until another span is asked for.
  const float* values(int64_t row, int64_t first, int64_t count) {
    if (row == row_ && first == first_) return values_;
    if (problem_.formula == Formula::kRmsNorm && row != row_) start_norm(row);
    row_ = row;
    first_ = first;
    if (problem_.formula == Formula::kPlain) {
      return values_ = read_floats(problem_.x, row, first, count, held_);
    }
    for (int64_t done = 0; done < count; done += kPiece) {
      evaluate(first + done, smaller(count - done, kPiece), held_ + done);
    }
    return values_ = held_;
  }

 private:
  [[nodiscard]] const Rows& source() const {
    return problem_.total.data != nullptr ? problem_.total : problem_.x;
  }

  void add_residual(int64_t row, int64_t first, int64_t count) {
    const Rows& total = problem_.total;
    if (total.dtype == DType::kFloat64) {
      for (int64_t i = first; i < first + count; ++i) {
        total.row<double>(row)[i] =
            problem_.x.row<double>(row)[i] + problem_.residual.row<double>(row)[i];
      }
      return;
    }
    const float* x = read_floats(problem_.x, row, first, count, held_);
    const float* residual = read_floats(problem_.residual, row, first, count, piece_);
    float* sum = held_ + kPiece;
    for (int64_t i = 0; i < count; ++i) sum[i] = x[i] + residual[i];
    store_floats(sum, count, total.row(row) + first * size_of(total.dtype), total.dtype);
  }

  void start_norm(int64_t row) {
    const int64_t length = problem_.x.length;
    double sum = 0;
    for (int64_t first = 0; first < length; first += kPiece) {
      const int64_t count = smaller(length - first, kPiece);
      if (problem_.total.data != nullptr) add_residual(row, first, count);
      Floats squares{};
      for_each_vector(read_floats(source(), row, first, count, piece_), count,
                      [&](int64_t, Floats x) { squares = multiply_add(x, x, squares); });
      sum += sum_lanes(squares);
    }
    const double mean = sum / static_cast<double>(length);
    inverse_rms_ = static_cast<float>(1 / square_root(mean + problem_.eps));
  }

  void evaluate(int64_t first, int64_t count, float* __restrict y) {
    const float* x = read_floats(source(), row_, first, count, piece_);
    if (problem_.formula == Formula::kRmsNorm) {
      for (int64_t i = 0; i < count; ++i) y[i] = x[i] * inverse_rms_;
    } else {
      visit_activation<Floats>(problem_.activation, [&](const auto& activation) {
        for_each_vector(x, count, [&](int64_t i, Floats gate) { store(y + i, activation(gate)); });
      });
    }
    const float* factor = read_floats(problem_.factor, row_, first, count, piece_);
    for (int64_t i = 0; i < count; ++i) y[i] *= factor[i];
  }

  const QuantizeProblem& problem_;
  int64_t row_ = -1;
  int64_t first_ = 0;
  const float* values_ = nullptr;
  float inverse_rms_ = 0;
  // These two start uninitialised: clearing them would cost more than a small call does.
  alignas(kVectorBytes) float piece_[kPiece];
  alignas(kVectorBytes) float held_[kLongestHeldRow];
};

RowExtent extended(RowExtent extent, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) extent.include(values[i]);
  return extent;
}

void write(RowQuantizer quantizer, const float* values, int64_t count, DType dtype,
           int8_t* __restrict q) {
  if (dtype == DType::kInt8) {
    for (int64_t i = 0; i < count; ++i) q[i] = quantizer.to_int8(values[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) q[i] = quantizer.to_float8(values[i]);
  }
}

/// Calls function(first, count) for the indices from `begin` to `end`, in spans of `span`.
template <class Function>
void for_each_span(int64_t begin, int64_t end, int64_t span, const Function& function) {
  for (int64_t first = begin; first < end; first += span) {
    function(first, smaller(end - first, span));
  }
}

/// Some columns of a row.
struct Stretch {
  int64_t row;
  int64_t begin;
  int64_t end;
};

RowExtent measure(const QuantizeProblem& problem, Stretch stretch, Evaluator& evaluator) {
  RowExtent extent;
  if (problem.scales == nullptr) return extent;
  for_each_span(stretch.begin, stretch.end, evaluator.span(), [&](int64_t first, int64_t count) {
    extent = extended(extent, evaluator.values(stretch.row, first, count), count);
  });
  return extent;
}

void write(const QuantizeProblem& problem, Stretch stretch, RowQuantizer quantizer,
           Evaluator& evaluator) {
  for_each_span(stretch.begin, stretch.end, evaluator.span(), [&](int64_t first, int64_t count) {
    write(quantizer, evaluator.values(stretch.row, first, count), count, problem.q.dtype,
          problem.q.row<int8_t>(stretch.row) + first);
  });
}

void quantize_row(const QuantizeProblem& problem, int64_t row, Evaluator& evaluator) {
  const Stretch whole{row, 0, problem.x.length};
  const RowExtent extent = measure(problem, whole, evaluator);
  write(problem, whole, problem.quantizer(row, extent, true), evaluator);
}

void quantize_row_on_all_threads(const QuantizeProblem& problem, int64_t row) {
  RowExtent extent;
  std::mutex guard;
  parallel_for(problem.x.length, kLongestHeldRow, [&](int64_t begin, int64_t end) {
    Evaluator evaluator(problem);
    const RowExtent part = measure(problem, {row, begin, end}, evaluator);
    const std::scoped_lock lock(guard);
    extent = {larger(extent.positive, part.positive), larger(extent.negative, part.negative)};
  });
  const RowQuantizer quantizer = problem.quantizer(row, extent, true);
  parallel_for(problem.x.length, kLongestHeldRow, [&](int64_t begin, int64_t end) {
    Evaluator evaluator(problem);
    write(problem, {row, begin, end}, quantizer, evaluator);
  });
}

void quantize_blocks(const QuantizeProblem& problem, int64_t band, Evaluator& evaluator) {
  const QuantizeProblem::Band rows = problem.band(band);
  const int64_t first_scale = band * ceil_div(problem.x.length, kBlockSide);
  for_each_span(0, problem.x.length, kLongestHeldRow, [&](int64_t first, int64_t count) {
    RowExtent extents[kLongestHeldRow / kBlockSide];
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const float* values = evaluator.values(row, first, count);
      for_each_span(0, count, kBlockSide, [&](int64_t at, int64_t width) {
        extents[at / kBlockSide] = extended(extents[at / kBlockSide], values + at, width);
      });
    }
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const float* values = evaluator.values(row, first, count);
      for_each_span(0, count, kBlockSide, [&](int64_t at, int64_t width) {
        const RowQuantizer quantizer = problem.quantizer(
            first_scale + (first + at) / kBlockSide, extents[at / kBlockSide], row == rows.first);
        write(quantizer, values + at, width, problem.q.dtype,
              problem.q.row<int8_t>(row) + first + at);
      });
    }
  });
}

}  // namespace

void quantize(const QuantizeProblem& problem, const Queue& /*queue*/) {
  // A norm's row stays on one thread, so that the order of its sum is fixed.
  if (problem.block == quant::Block::kRow && problem.formula != Formula::kRmsNorm &&
      problem.x.count < smaller<int64_t>(num_threads(), problem.x.length / kLongestHeldRow)) {
    for (int64_t row = 0; row < problem.x.count; ++row) quantize_row_on_all_threads(problem, row);
    return;
  }
  const int64_t band_rows = problem.block == quant::Block::k128x128 ? kBlockSide : 1;
  const auto quantize_band = problem.block == quant::Block::kRow ? quantize_row : quantize_blocks;
  parallel_for(problem.bands(), ceil_div((1 << 15) / band_rows, problem.x.length + 16),
               [&](int64_t begin, int64_t end) {
                 Evaluator evaluator(problem);
                 for (int64_t band = begin; band < end; ++band) {
                   quantize_band(problem, band, evaluator);
                 }
               });
}

}  // namespace rabbet::detail::RABBET_TARGET
