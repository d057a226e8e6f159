// One token's product is a stream of weights past a vector that stays in shared memory. Each warp
// reads whole rows through a ring of its own, so after the token is ready no warp waits for
// another.
#include "cuda/overlap.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/quant/quantize/activation.h"
#include "ops/quant/token/shared_token.cuh"
#include "ops/quant/token/weight_ring.cuh"

namespace rabbet::detail::gpu {
namespace {

enum class Scheme : uint8_t { kInt8, kFloat8, kFloat8Block };

/// The kernel before may still be writing the weights, but asking L2 for them is safe. More than
/// this would hold up the token, which comes next.
__device__ __forceinline__ void prefetch_weights(const OwnRow& own, int length) {
#if __CUDA_ARCH__ >= 900
  constexpr int kBytesForEachWarp = 2048;
  const int bytes = smaller(kBytesForEachWarp - lane() * length, length);
  if (own.exists && bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(own.weights), "r"(bytes));
  }
#endif
}

__device__ __forceinline__ int int8_dot(uint4 weights, uint4 token) {
  const auto add = [](int sum, int a, int b) { return __dp4a(a, b, sum); };
  return add(add(add(add(0, weights.x, token.x), weights.y, token.y), weights.z, token.z),
             weights.w, token.w);
}

/// Of every four neighbouring lanes, one gets the sum of their products, and the others 0. The four
/// are a row of the tensor cores' first operand and a column of the second, so that sum lies on the
/// result's diagonal. Widening to float32 instead takes several times the instructions.
__device__ __forceinline__ float float8_dot(uint4 weights, uint4 first_half, uint4 second_half) {
  uint32_t sums[4] = {};
  half_mma(sums, widen_float8(weights.x), {}, {first_half.x, first_half.y});
  half_mma(sums, widen_float8(weights.y), {}, {first_half.z, first_half.w});
  half_mma(sums, widen_float8(weights.z), {}, {second_half.x, second_half.y});
  half_mma(sums, widen_float8(weights.w), {}, {second_half.z, second_half.w});
  const int row = lane() / 4;
  return lane() % 4 == row / 2 ? __uint_as_float(row % 2 == 0 ? sums[0] : sums[1]) : 0;
}

__device__ __forceinline__ void finish(const TokenProblem& problem, const OwnRow& own, float sum,
                                       float factor, uint16_t bias, uint16_t residual) {
  const auto finish_as = [&]<class T>(T) {
    float value = fmaf(factor, sum, static_cast<float>(bit_cast<T>(bias)));
    if (problem.is_gated) {
      const float up = __shfl_down_sync(kAllLanes, value, 1);
      visit_activation<float>(problem.activation, [&](const auto& f) { value = f(value) * up; });
      if (lane() % 2 == 1) return;
    }
    if (problem.residual != nullptr) value += static_cast<float>(bit_cast<T>(residual));
    if (own.exists) problem.out[own.output] = bit_cast<uint16_t>(static_cast<T>(value));
  };
  problem.dtype == DType::kBFloat16 ? finish_as(BFloat16{}) : finish_as(Float16{});
}

template <Scheme kScheme>
__global__ void __launch_bounds__(TokenPlan::kMostWarps* kWarpSize, 1)
    token_kernel(const __grid_constant__ TokenPlan plan,
                 const __grid_constant__ TokenProblem problem) {
  constexpr bool kIsInt8 = kScheme == Scheme::kInt8;
  constexpr bool kHasBlocks = kScheme == Scheme::kFloat8Block;
  extern __shared__ __align__(128) uint4 shared[];
  __shared__ float token_scales[kHasBlocks ? kLongestToken / kBlockSide : 1];
  const OwnRow own(problem);
  prefetch_weights(own, problem.length);
  const SharedToken token(shared, problem, plan);
  char* stages = reinterpret_cast<char*>(shared) + plan.token_bytes;
  WeightRing<kHasBlocks> ring(stages, own, problem.length);

  await_previous_kernel();
  // The small loads go first, or they would wait behind the weights. These three are not converted
  // until the end, since that would wait for them.
  token.start_copies();
  __pipeline_commit();
  const float row_scale = own.exists && !kHasBlocks ? *own.scales : 1;
  const uint16_t bias = own.exists && own.bias != nullptr ? *own.bias : 0;
  const uint16_t residual =
      own.exists && problem.residual != nullptr ? problem.residual[own.output] : 0;
#pragma unroll 1
  for (int step = 0; step < ring.kStages; ++step) ring.fetch();
  __pipeline_wait_prior(ring.kStages);
  const float factor = token.quantize<!kIsInt8>(kHasBlocks ? token_scales : nullptr);

  std::conditional_t<kIsInt8, int, float> sum = 0;
  float own_sum = 0;
#pragma unroll 1
  for (Cursor at; at.row < ring.rows();) {
    // If the next kernel started sooner, its prefetch would compete with these loads.
    if (ring.has_fetched_all()) admit_next_kernel();
    ring.await();
#pragma unroll
    for (int i = 0; i < ring.kStepPieces; i += kWarpSize) {
      const uint4 weights = ring.piece(at, i + lane());
      const int piece = at.byte / 16 + i + lane();
      if constexpr (kIsInt8) {
        sum += int8_dot(weights, token.plane(0)[piece]);
      } else {
        constexpr int kInBlock = SharedToken::kPiecesInBlock;
        const float scale = kHasBlocks ? token_scales[piece / kInBlock] *
                                             ring.scales_of(at)[(i + lane()) / kInBlock]
                                       : 1;
        sum = fmaf(scale, float8_dot(weights, token.plane(0)[piece], token.plane(1)[piece]), sum);
      }
    }
    ring.fetch();
    if (at.advance(problem.length)) {
      sum = sum_over_team(sum, kWarpSize);
      if (lane() == at.row - 1) own_sum = static_cast<float>(sum);
      sum = 0;
    }
  }
  finish(problem, own, row_scale * own_sum, factor, bias, residual);
}

template <Scheme kScheme>
void run(const TokenProblem& problem, const Queue& queue) {
  const TokenPlan plan = plan_token(problem, queue.caps);
  allow_all_shared_memory<token_kernel<kScheme>>(queue.caps);
  launch(token_kernel<kScheme>,
         starting_early({plan.blocks, plan.warps * kWarpSize, plan.shared_bytes}, queue),
         queue.stream, plan, problem);
}

}  // namespace

void project_token(const TokenProblem& problem, const Queue& queue) {
  if (problem.has_block_scales) return run<Scheme::kFloat8Block>(problem, queue);
  problem.is_float8 ? run<Scheme::kFloat8>(problem, queue) : run<Scheme::kInt8>(problem, queue);
}

}  // namespace rabbet::detail::gpu
