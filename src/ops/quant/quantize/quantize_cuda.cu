// The quantisers on the GPU. Each thread reads its share of the values,
// works out the formula on them in registers, agrees on a scale with its neighbours, and writes.
// Only a row that is too long for a block, or on Hopper for a cluster, is read more than once.
//
// The formula and the dtypes are chosen by branches that all threads take alike, which saves dozens
// of template instances. Only the two most usual calls get instances of their own.
#include "cuda/overlap.cuh"
#include "ops/quant/quantize/activation.h"
#include "ops/quant/quantize/joiner.cuh"
#include "ops/quant/quantize/rounding.cuh"
#include "ops/quant/quantize/share.cuh"

namespace rabbet::detail::gpu {
namespace {

using quant::Block;

/// A row's extent is found and used in one launch, or is handed from one to the next.
enum class Pass : uint8_t { kOnly, kMeasure, kWrite };

__device__ __forceinline__ float inverse_rms_of(float squares, const QuantizeProblem& problem) {
  return rsqrtf(squares * reciprocal(static_cast<float>(problem.x.length)) + problem.eps);
}

template <int kWidth>
__device__ __forceinline__ void quantize_share(const QuantizeProblem& problem,
                                               const QuantizePlan& plan, Pass pass) {
  // The second pass starts where the first ended, which is still in L2.
  const Place place(problem, plan, problem.x.length / kWidth, pass == Pass::kWrite);
  Share<kWidth> share(place);
  __shared__ Joiner joiner;
  joiner.prepare(plan.cluster);
  follow_previous_kernel();

  share.read(problem);
  if (problem.formula == Formula::kRmsNorm) {
    float inverse_rms = 0;
    if (plan.holds_row) {
      float squares = 0;
      share.for_each([&](float value) { squares = fmaf(value, value, squares); });
      inverse_rms =
          inverse_rms_of(joiner.join(Joined::kSquares, squares, plan.team, plan.cluster), problem);
    } else if (place.room > 0) {
      inverse_rms = problem.inverse_rms[place.row];
    }
    share.for_each([&](float& value) { value *= inverse_rms; });
  } else if (problem.formula == Formula::kGated) {
    visit_activation<float>(problem.activation, [&](const auto& activation) {
      share.for_each([&](float& value) { value = activation(value); });
    });
  }
  if (problem.formula != Formula::kPlain) share.multiply(problem.factor);

  RowExtent extent;
  if (pass == Pass::kWrite) {
    extent = problem.extents[place.row];
  } else if (problem.scales != nullptr) {
    const int threads = problem.block == Block::k128x128 ? plan.block_threads : plan.group;
    if (problem.zero_points == nullptr) {
      float largest = 0;
      share.for_each([&](float value) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
      });
      extent.positive = __float_as_int(largest);
    } else {
      share.for_each([&](float value) { extent.include(value); });
      extent.negative = joiner.join(Joined::kNegative, extent.negative, threads, plan.cluster);
    }
    extent.positive =
        joiner.join<uint32_t>(Joined::kPositive, extent.positive, threads, plan.cluster);
  }
  if (pass == Pass::kMeasure) {
    if (threadIdx.x == 0) {
      atomicMax(&problem.extents[place.row].positive, extent.positive);
      atomicMax(&problem.extents[place.row].negative, extent.negative);
    }
    return;
  }
  if (place.room <= 0 && !place.records) return;

  int64_t index = place.row;
  if (problem.block == Block::k1x128) {
    index = index * ceil_div(problem.x.length, kBlockSide) + place.first / (kBlockSide / kWidth);
  } else if (problem.block == Block::k128x128) {
    index = blockIdx.x;
  }
  const RowQuantizer quantizer = problem.quantizer(index, extent, place.records);
  const bool divides_quickly = Divider::suits(quantizer.scale);
  const Divider divided(quantizer.scale);
  if (divides_quickly && problem.scales != nullptr) {
    share.for_each([&](float& value) { value = divided(value); });
  } else if (divides_quickly) {
    // A given scale does not bound the values. Those past this limit saturate all the same.
    const float limit = 0x1p30F * quantizer.scale;
    share.for_each([&](float& value) { value = divided(smaller(larger(value, -limit), limit)); });
  } else {
    share.for_each([&](float& value) { value /= quantizer.scale; });
  }
  if (problem.q.dtype != DType::kInt8) {
    share.write(problem.q, [](float low, float high) { return to_float8_pair(low, high); });
  } else if (divides_quickly && problem.scales != nullptr && problem.zero_points == nullptr) {
    share.write(problem.q, [](float low, float high) { return to_int8_pair(low, high); });
  } else {
    share.write(problem.q, [&](float low, float high) {
      return low_bytes(quantizer.int8_of(low), quantizer.int8_of(high));
    });
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kLargestTeam, 1)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem,
                    const __grid_constant__ QuantizePlan plan, Pass pass) {
  quantize_share<kWidth>(problem, plan, pass);
}

/// A model's usual call: a symmetric scale for each row, which one block holds in wide packs.
bool is_usual(const QuantizeProblem& problem, const QuantizePlan& plan) {
  return problem.block == Block::kRow && problem.scales != nullptr &&
         problem.zero_points == nullptr && plan.width == 8 && plan.holds_row && plan.cluster == 1;
}

/// The same for a call that is_usual(). Restating what that implies lets the compiler drop the
/// other branches, whose cost shows with the formulas that do little for each byte.
template <Formula kFormula>
__global__ void __launch_bounds__(kLargestTeam, 1)
    usual_kernel(QuantizeProblem problem, QuantizePlan plan, Pass /*pass*/) {
  problem.formula = kFormula;
  problem.block = Block::kRow;
  problem.zero_points = nullptr;
  if (kFormula != Formula::kRmsNorm) problem.total.data = nullptr;
  __builtin_assume(problem.scales != nullptr);
  plan.holds_row = true;
  plan.spans = plan.cluster = 1;
  quantize_share<8>(problem, plan, Pass::kOnly);
}

using Kernel = void (*)(QuantizeProblem, QuantizePlan, Pass);

Kernel choose_kernel(const QuantizeProblem& problem, const QuantizePlan& plan) {
  if (is_usual(problem, plan)) {
    if (problem.formula == Formula::kPlain) return usual_kernel<Formula::kPlain>;
    if (problem.formula == Formula::kRmsNorm) return usual_kernel<Formula::kRmsNorm>;
  }
  if (plan.width == 8) return quantize_kernel<8>;
  return plan.width == 4 ? quantize_kernel<4> : quantize_kernel<1>;
}

/// For rows that neither a block nor a cluster can hold, with a block for each.
__global__ void __launch_bounds__(kLargestTeam)
    inverse_rms_kernel(const __grid_constant__ QuantizeProblem problem) {
  follow_previous_kernel();
  double squares = 0;
  visit_on_device(TypeList<BFloat16, Float16, float, double>(), problem.x.dtype, [&]<class T>(T) {
    for (int64_t i = threadIdx.x; i < problem.x.length; i += kLargestTeam) {
      T total = problem.x.row<T>(blockIdx.x)[i];
      if (problem.total.data != nullptr) {
        const T residual = problem.residual.row<T>(blockIdx.x)[i];
        total = static_cast<T>(static_cast<Compute<T>>(total) + static_cast<Compute<T>>(residual));
      }
      const auto value = static_cast<float>(total);
      squares += value * value;
    }
  });
  __shared__ Joiner joiner;
  const float all = joiner.join(Joined::kSquares, static_cast<float>(squares), kLargestTeam, 1);
  if (threadIdx.x == 0) problem.inverse_rms[blockIdx.x] = inverse_rms_of(all, problem);
}

}  // namespace

void quantize(const QuantizeProblem& problem, const Queue& queue) {
  const QuantizePlan plan = plan_quantize(problem, queue.caps);
  const auto kernel = choose_kernel(problem, plan);
  const auto run = [&](Pass pass) {
    launch(kernel, starting_early({plan.blocks, plan.block_threads, 0, plan.cluster}, queue),
           queue.stream, problem, plan, pass);
  };
  if (!plan.holds_row && problem.inverse_rms != nullptr) {
    launch(inverse_rms_kernel, starting_early({problem.x.count, kLargestTeam}, queue), queue.stream,
           problem);
  }
  if (plan.holds_row || problem.extents == nullptr) return run(Pass::kOnly);
  clear(problem.extents, problem.x.count * sizeof(RowExtent), queue.stream);
  run(Pass::kMeasure);
  run(Pass::kWrite);
}

}  // namespace rabbet::detail::gpu
