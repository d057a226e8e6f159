// The quantiser on the GPU. A team of 32 to 1024 threads owns a row, and keeps the first four packs
// of each thread in registers between finding the scale and applying it; the rest of a longer row
// is read twice.
#include <bit>

#include "cuda/overlap.cuh"
#include "cuda/scalar.cuh"
#include "ops/quant/quantize/kernels.h"

namespace rabbet::detail::gpu {
namespace {

constexpr int kKeptPacks = 4;
constexpr int kMaxTeam = 1024;
constexpr int kLeastBlock = 128;

__device__ RowExtent join_warp(RowExtent extent) {
  return {__reduce_max_sync(kAllLanes, extent.positive),
          __reduce_max_sync(kAllLanes, extent.negative)};
}

/// RowQuantizer::to_int8 for a row that its own scale keeps finite and in range, which is the usual
/// case and would otherwise be bound by arithmetic. The steps are those of the GPU's correctly
/// rounded division, with the divisor's share done once and the range check done for the row.
struct SymmetricInt8 {
  float scale;
  float inverse;

  __device__ static bool suits(float scale) { return scale > 0x1p-60F && scale < 0x1p60F; }

  __device__ explicit SymmetricInt8(float scale) : scale(scale), inverse(reciprocal(scale)) {
    inverse = fmaf(inverse, fmaf(-scale, inverse, 1), inverse);
  }

  __device__ int8_t operator()(float x) const {
    const float estimate = x * inverse;
    const float quotient = fmaf(inverse, fmaf(-scale, estimate, x), estimate);
    return static_cast<int8_t>(__float_as_int(quotient + kRounder));
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxTeam, 1)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem, int log_team) {
  using Values = Pack<T, kWidth>;
  const int team = 1 << log_team;
  const int member = threadIdx.x & (team - 1);
  const int64_t row = global_thread() >> log_team;
  const int64_t packs = row < problem.x.count ? problem.x.length / kWidth : 0;
  const Values* x = problem.x.row<Values>(row);

  follow_previous_kernel();
  Values kept[kKeptPacks] = {};
#pragma unroll
  for (int i = 0; i < kKeptPacks; ++i) {
    if (member + i * team < packs) kept[i] = x[member + i * team];
  }

  RowExtent extent;
  if (problem.scales != nullptr) {
    const auto include = [&](Values pack) {
#pragma unroll
      for (const T value : pack.values) extent.include(static_cast<float>(value));
    };
#pragma unroll
    for (const Values& pack : kept) include(pack);
    for (int64_t i = member + kKeptPacks * team; i < packs; i += team) include(x[i]);
    extent = join_warp(extent);
    if (team > kWarpSize) {
      __shared__ int2 of_warp[kMaxTeam / kWarpSize];
      if (threadIdx.x % kWarpSize == 0) {
        of_warp[threadIdx.x / kWarpSize] = make_int2(extent.positive, extent.negative);
      }
      __syncthreads();
      const int warps = team / kWarpSize;
      const int2 other = of_warp[(threadIdx.x - member) / kWarpSize + (member & (warps - 1))];
      extent = join_warp({other.x, static_cast<uint32_t>(other.y)});
    }
  }
  if (row >= problem.x.count) return;

  const RowQuantizer quantizer = problem.quantizer(row, extent, member == 0);
  const auto write_row = [&](const auto& convert) {
    const auto write = [&](int64_t index, Values pack) {
      Pack<int8_t, kWidth> q;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) q.values[i] = convert(static_cast<float>(pack.values[i]));
      problem.q.row<Pack<int8_t, kWidth>>(row)[index] = q;
    };
#pragma unroll
    for (int i = 0; i < kKeptPacks; ++i) {
      if (member + i * team < packs) write(member + i * team, kept[i]);
    }
#pragma unroll 1
    for (int64_t i = member + kKeptPacks * team; i < packs; i += team) write(i, x[i]);
  };
  if (problem.q.dtype != DType::kInt8) {
    write_row([&](float value) { return quantizer.to_float8(value); });
  } else if (problem.scales != nullptr && problem.zero_points == nullptr &&
             SymmetricInt8::suits(quantizer.scale)) {
    write_row(SymmetricInt8(quantizer.scale));
  } else {
    write_row([&](float value) { return quantizer.to_int8(value); });
  }
}

template <class T, int kWidth>
void launch_quantize(const QuantizeProblem& problem, const Queue& queue) {
  if constexpr (kWidth > 1) {
    if (problem.x.length % kWidth != 0 || !problem.x.rows_aligned(kWidth * sizeof(T)) ||
        !problem.q.rows_aligned(kWidth)) {
      return launch_quantize<T, (kWidth > 4 ? 4 : 1)>(problem, queue);
    }
  }
  // With few rows, latency counts and not throughput: spread a row over more threads.
  const int packs_each = problem.x.count < queue.caps.sm_count ? 1 : kKeptPacks;
  const int64_t wanted = ceil_div(problem.x.length / kWidth, packs_each);
  const int team = std::bit_ceil<unsigned>(larger<int64_t>(smaller(wanted, kMaxTeam), kWarpSize));
  const int threads = larger(team, kLeastBlock);
  launch(quantize_kernel<T, kWidth>,
         starting_early({ceil_div(problem.x.count, threads / team), threads}, queue), queue.stream,
         problem, std::countr_zero<unsigned>(team));
}

}  // namespace

void quantize(const QuantizeProblem& problem, const Queue& queue) {
  visit_float(problem.x.dtype,
              [&]<class T>(T) { launch_quantize<T, 16 / sizeof(T)>(problem, queue); });
}

}  // namespace rabbet::detail::gpu
