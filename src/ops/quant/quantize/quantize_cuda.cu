// The quantisers on the GPU, as one kernel. Each thread reads its share of the values (plan.h),
// works out the formula on them in registers, agrees on a scale with its neighbours, and writes.
// Only a row that is too long for a block, or on Hopper for a cluster, is read more than once.
//
// The formula and the dtypes are chosen by branches that all threads take alike. They cost little
// beside the memory's time, and save dozens of template instances.
#include "cuda/overlap.cuh"
#include "ops/quant/quantize/activation.h"
#include "ops/quant/quantize/joiner.cuh"

namespace rabbet::detail::gpu {
namespace {

using quant::Block;

/// A row's extent is found and used in one launch, or is handed from one to the next.
enum class Pass : uint8_t { kOnly, kMeasure, kWrite };

/// visit_on_device for a dtype that is known to be listed. With no way past all the branches, the
/// registers that they set are free before them.
template <class First, class... Rest, class Function>
__device__ __forceinline__ void visit_one_of(TypeList<First, Rest...>, DType dtype,
                                             const Function& function) {
  if constexpr (sizeof...(Rest) > 0) {
    if (dtype != kDTypeOf<First>) return visit_one_of(TypeList<Rest...>(), dtype, function);
  }
  function(First{});
}

/// Division by a computed scale, which keeps the quotients finite and in range. The steps are those
/// of the GPU's correctly rounded division, with the divisor's share and the range check done once.
struct Divider {
  float scale;
  float inverse;

  __device__ static bool suits(float scale) { return scale > 0x1p-60F && scale < 0x1p60F; }

  __device__ explicit Divider(float scale) : scale(scale), inverse(reciprocal(scale)) {
    inverse = fmaf(inverse, fmaf(-scale, inverse, 1), inverse);
  }

  /// The correction is subtracted, since adding it would lose the sign of -0.0.
  __device__ float operator()(float x) const {
    const float estimate = x * inverse;
    return fmaf(-inverse, fmaf(scale, estimate, -x), estimate);
  }
};

/// The low bytes of two words, as the low half of one.
__device__ __forceinline__ uint32_t low_bytes(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, 0x40);
}

__device__ __forceinline__ uint32_t to_float8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return low_bytes(Float8E4M3FN(low).bits, Float8E4M3FN(high).bits);
#endif
}

/// Which packs a thread holds.
struct Place {
  int64_t row;
  int64_t first;  ///< Its first pack in the row.
  int stride;     ///< From one of its packs to the next.
  int room;       ///< Its packs are less than this far from the first.
  bool records;   ///< Of the threads that share a scale, this one writes it out.

  __device__ Place(const QuantizeProblem& problem, const QuantizePlan& plan, int64_t packs,
                   Pass pass) {
    // The second pass starts where the first ended, which is still in L2.
    int64_t team = pass == Pass::kWrite ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    int member = threadIdx.x;
    const bool square = problem.block == Block::k128x128;
    const int log_team = __ffs(plan.team) - 1;
    if (plan.team <= kWarpSize) {
      if (!square) team = global_thread() >> log_team;
      member &= plan.team - 1;
    }
    int64_t span = 0;
    int64_t band = team;
    if (plan.cluster > 1) {
      band = team >> (__ffs(plan.cluster) - 1);
      span = team & (plan.cluster - 1);
    } else if (plan.spans > 1) {
      const auto [whole, rest] = divide(team, plan.spans);
      band = whole;
      span = rest;
    }
    row = band;
    int64_t end = problem.x.count;
    if (square) {
      const QuantizeProblem::Band rows = problem.band(band);
      row = rows.first + (threadIdx.x >> log_team);
      end = rows.end;
    }
    const bool by_row = problem.block == Block::kRow;
    const int turn = by_row ? member : member & (plan.group - 1);
    first = (span * plan.team + member - turn) * plan.rounds + turn;
    stride = plan.group;
    room = row < end ? static_cast<int>(smaller(packs - first, plan.rounds * stride)) : 0;
    records = by_row ? first == 0 && row < end : (square ? threadIdx.x : turn) == 0 && room > 0;
  }
};

/// A thread's packs in one array.
struct Cursor {
  char* first;
  int stride_bytes;
  int room_bytes;

  [[nodiscard]] __device__ bool holds(int i) const { return i * stride_bytes < room_bytes; }

  template <class Packed>
  [[nodiscard]] __device__ Packed* at(int i) const {
    return reinterpret_cast<Packed*>(first + static_cast<uint32_t>(i * stride_bytes));
  }
};

/// A thread's values, in registers.
template <int kWidth>
class Share {
 public:
  __device__ explicit Share(const Place& place) : place_(place) {}

  /// Asks for the values that multiply() will need, without giving them registers yet.
  __device__ void prefetch(const Rows& rows, int mode) const {
    const int pack_bytes = kWidth * (rows.dtype == DType::kFloat64   ? 8
                                     : rows.dtype == DType::kFloat32 ? 4
                                                                     : 2);
    const Cursor cursor = this->cursor(rows, pack_bytes);
    if (mode == 1) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (cursor.holds(i)) asm volatile("prefetch.global.L1 [%0];" ::"l"(cursor.at<char>(i)));
    }
    } else if (mode == 2) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (cursor.holds(i)) asm volatile("prefetch.global.L2 [%0];" ::"l"(cursor.at<char>(i)));
    }
    }
  }

  /// Takes the values of x, or of x plus the residual, which it also writes out.
  __device__ void read(const QuantizeProblem& problem) {
    visit_one_of(Types(), problem.x.dtype, [&]<class T>(T) {
      const auto keep = [&](int i, Words<T> words) {
        for_each_in(i, [&](float& value, int j) {
          value = static_cast<float>(unpack<T>(words, j));
          // Left alone, the compiler would convert only where the branches meet, and until then
          // keep the values in a wider or a slower form.
          asm volatile("" : "+f"(value));
        });
      };
      if (problem.total.data == nullptr) {
        load<T, 32>({&problem.x}, [&](int i, const Words<T>* words) { keep(i, words[0]); });
        return;
      }
      const Cursor totals = cursor(problem.total, sizeof(Words<T>));
      load<T, 32>({&problem.x, &problem.residual}, [&](int i, const Words<T>* words) {
        Pack<T, kWidth> sums;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          sums.values[j] = static_cast<T>(unpack<T>(words[0], j) + unpack<T>(words[1], j));
        }
        const auto total = bit_cast<Words<T>>(sums);
        if (totals.holds(i)) *totals.at<Words<T>>(i) = total;
        keep(i, total);
      });
    });
  }

  __device__ void multiply(const Rows& rows) {
    visit_one_of(Factors(), rows.dtype, [&]<class T>(T) {
      load<T, sizeof(T) == 4 ? 8 : 16>({&rows}, [&](int i, const Words<T>* words) {
        for_each_in(i, [&](float& value, int j) {
          value *= static_cast<float>(unpack<T>(words[0], j));
        });
      });
    });
  }

  template <class Function>
  __device__ void for_each(const Function& function) {
    for_each_pack([&](int i) { for_each_in(i, [&](float& value, int) { function(value); }); });
  }

  /// `convert` turns two values into two bytes, the first one low.
  template <class Convert>
  __device__ void write(const Rows& q, const Convert& convert) {
    const Cursor bytes = cursor(q, kWidth);
    for_each_pack([&](int i) {
      const float* values = values_[i];
      if constexpr (kWidth == 1) {
        const auto byte = static_cast<uint8_t>(convert(values[0], 0));
        if (bytes.holds(i)) *bytes.at<uint8_t>(i) = byte;
      } else {
        Pack<uint32_t, kWidth / 4> words;
#pragma unroll
        for (int j = 0; j < kWidth; j += 4) {
          words.values[j / 4] = __byte_perm(convert(values[j], values[j + 1]),
                                            convert(values[j + 2], values[j + 3]), 0x5410);
        }
        if (bytes.holds(i)) *bytes.at<decltype(words)>(i) = words;
      }
    });
  }

 private:
  static constexpr int kPacks = kHeldValues / kWidth;

  // The dtypes for which the plan chooses this width.
  using Factors = std::conditional_t<kWidth == 1, TypeList<BFloat16, Float16, float, double>,
                                     TypeList<BFloat16, Float16, float>>;
  using Types = std::conditional_t<kWidth == 8, TypeList<BFloat16, Float16>, Factors>;

  /// A pack as it arrives. The compiler would take one of 16-bit values apart at once, and so wait
  /// for each load before it starts the next.
  template <class T>
  using Words = std::conditional_t<kWidth == 1, Pack<T, 1>,
                                   Pack<uint32_t, (kWidth * sizeof(T) + 3) / 4>>;

  template <class T>
  __device__ static Compute<T> unpack(Words<T> words, int j) {
    if constexpr (std::is_same_v<T, BFloat16> && kWidth > 1) {
      const uint32_t pair = words.values[j / 2];
      return __uint_as_float(j % 2 == 0 ? pair << 16 : pair & 0xffff0000);
    } else {
      return static_cast<Compute<T>>(bit_cast<Pack<T, kWidth>>(words).values[j]);
    }
  }

  /// The packs whose loads may be under way together, given this many registers. Single values
  /// leave half of those to their addresses.
  template <class T>
  __device__ static constexpr int batch_of(int registers) {
    return smaller<int>(registers / (kWidth == 1 ? 2 : 1) / ceil_div(sizeof(Words<T>), 4), kPacks);
  }

  [[nodiscard]] __device__ bool holds(int i) const { return i * place_.stride < place_.room; }

  [[nodiscard]] __device__ Cursor cursor(const Rows& rows, int pack_bytes) const {
    Cursor cursor{rows.row(place_.row) + place_.first * pack_bytes, place_.stride * pack_bytes,
                  place_.room * pack_bytes};
    // Otherwise the compiler keeps 32 offsets and conditions in registers from one array to the
    // next, and spills.
    if constexpr (kWidth == 1) asm volatile("" : "+r"(cursor.stride_bytes), "+r"(cursor.room_bytes));
    asm volatile("" : "+l"(cursor.first));
    __builtin_assume(__isGlobal(cursor.first));
    return cursor;
  }

  /// Packs are skipped only eight values at a time. Those that the thread does not hold are zeros.
  template <class Function>
  __device__ void for_each_pack(const Function& function) const {
#pragma unroll
    for (int start = 0; start < kPacks; start += 8 / kWidth) {
      if (!holds(start)) continue;
#pragma unroll
      for (int i = start; i < start + 8 / kWidth; ++i) function(i);
    }
  }

  template <class Function>
  __device__ void for_each_in(int i, const Function& function) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) function(values_[i][j], j);
  }

  /// Calls use(i, packs) with pack i of each array.
  template <class T, int kRegisters, int kArrays, class Use>
  __device__ void load(const Rows* const (&arrays)[kArrays], const Use& use) {
    constexpr int kBatch = batch_of<T>(kRegisters / kArrays);
    Cursor cursors[kArrays];
#pragma unroll
    for (int j = 0; j < kArrays; ++j) cursors[j] = cursor(*arrays[j], sizeof(Words<T>));
#pragma unroll
    for (int start = 0; start < kPacks; start += kBatch) {
      Words<T> words[kBatch][kArrays] = {};
      if (kBatch == kPacks || holds(start)) {
#pragma unroll
      for (int i = 0; i < kBatch * kArrays; ++i) {
        const int pack = start + i / kArrays;
        if (cursors[i % kArrays].holds(pack)) words[i / kArrays][i % kArrays] = *cursors[i % kArrays].template at<Words<T>>(pack);
      }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) use(start + i, words[i]);
    }
  }

  const Place& place_;
  float values_[kPacks][kWidth];
};

__device__ __forceinline__ float inverse_rms_of(float squares, const QuantizeProblem& problem) {
  return rsqrtf(squares * reciprocal(static_cast<float>(problem.x.length)) + problem.eps);
}

template <int kWidth>
__global__ void __launch_bounds__(kLargestTeam, 1)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem,
                    const __grid_constant__ QuantizePlan plan, Pass pass) {
  const Place place(problem, plan, problem.x.length / kWidth, pass);
  Share<kWidth> share(place);
  __shared__ Joiner joiner;
  joiner.prepare(plan.cluster);
  follow_previous_kernel();

  if (problem.formula != Formula::kPlain) share.prefetch(problem.factor, plan.prefetch);
  share.read(problem);
  if (problem.formula == Formula::kRmsNorm) {
    float inverse_rms = 0;
    if (plan.holds_row) {
      float squares = 0;
      share.for_each([&](float value) { squares = fmaf(value, value, squares); });
      inverse_rms = inverse_rms_of(joiner.join(Joined::kSquares, squares, plan.team, plan.cluster), problem);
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
    extent.positive = joiner.join<uint32_t>(Joined::kPositive, extent.positive, threads, plan.cluster);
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
  const bool is_in_range = problem.scales != nullptr && problem.zero_points == nullptr &&
                           Divider::suits(quantizer.scale);
  if (is_in_range) {
    const Divider divided(quantizer.scale);
    share.for_each([&](float& value) { value = divided(value); });
  } else {
    share.for_each([&](float& value) { value /= quantizer.scale; });
  }
  if (problem.q.dtype != DType::kInt8) {
    share.write(problem.q, [](float low, float high) { return to_float8_pair(low, high); });
  } else if (is_in_range) {
    share.write(problem.q, [](float low, float high) {
      return low_bytes(__float_as_uint(low + kRounder), __float_as_uint(high + kRounder));
    });
  } else {
    share.write(problem.q, [&](float low, float high) {
      return low_bytes(quantizer.int8_of(low), quantizer.int8_of(high));
    });
  }
}

/// For rows that the kernel above cannot hold, with a block for each.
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
  const auto kernel = plan.width == 8   ? quantize_kernel<8>
                      : plan.width == 4 ? quantize_kernel<4>
                                        : quantize_kernel<1>;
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
