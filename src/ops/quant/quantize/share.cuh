// The values that one GPU thread holds for a quantiser: where they lie, and how they are moved.
//
// A block of 1024 threads has 64 registers for each, of which the values take half. Much of what
// follows is shaped so that the rest suffice.
#pragma once

#include "cuda/scalar.cuh"
#include "ops/quant/quantize/plan.h"

namespace rabbet::detail::gpu {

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

/// Which packs a thread holds.
struct Place {
  int64_t row;
  int64_t first;  ///< Its first pack in the row.
  int stride;     ///< From one of its packs to the next.
  int room;       ///< Its packs are less than this far from the first.
  bool records;   ///< Of the threads that share a scale, this one writes it out.

  __device__ Place(const QuantizeProblem& problem, const QuantizePlan& plan, int64_t packs,
                   bool backwards) {
    int64_t team = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    int member = threadIdx.x;
    const bool square = problem.block == quant::Block::k128x128;
    const int log_team = __ffs(plan.team) - 1;
    if (plan.team <= kWarpSize) {
      // The teams of a square block are its rows; otherwise they have nothing in common.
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
    const bool by_row = problem.block == quant::Block::kRow;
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
      load<T, kWidth == 1 ? 16 : 32>(
          {&problem.x, &problem.residual}, [&](int i, const Words<T>* words) {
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
      // Floats need neighbouring registers, of which fewer are free.
      load<T, sizeof(T) == 4 ? 8 : 16>({&rows}, [&](int i, const Words<T>* words) {
        for_each_in(
            i, [&](float& value, int j) { value *= static_cast<float>(unpack<T>(words[0], j)); });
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

  /// Eight floats of a weight. Wider loads would need four free registers in a row, and spill.
  struct Pairs {
    float2 values[4];
  };

  /// A pack as it arrives. The compiler would take one of 16-bit values apart at once, and so wait
  /// for each load before it starts the next.
  template <class T>
  using Words =
      std::conditional_t<kWidth == 1, Pack<T, 1>,
                         std::conditional_t<kWidth * sizeof(T) == 32, Pairs,
                                            Pack<uint32_t, (kWidth * sizeof(T) + 3) / 4>>>;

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
    if constexpr (kWidth == 1)
      asm volatile("" : "+r"(cursor.stride_bytes), "+r"(cursor.room_bytes));
    // This stops it from working the row's address out again for each pack.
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

  /// Calls use(i, words) with pack i of each array, loading them in batches of kRegisters.
  template <class T, int kRegisters, int kArrays, class Use>
  __device__ void load(const Rows* const (&arrays)[kArrays], const Use& use) {
    constexpr int kBatch = batch_of<T>(kRegisters / kArrays);
    Cursor cursors[kArrays];
#pragma unroll
    for (int j = 0; j < kArrays; ++j) cursors[j] = cursor(*arrays[j], sizeof(Words<T>));
#pragma unroll
    for (int start = 0; start < kPacks; start += kBatch) {
      Words<T> words[kBatch][kArrays] = {};
      // The branch keeps one batch's loads from being moved up into the one before.
      if (kBatch == kPacks || holds(start)) {
#pragma unroll
        for (int i = 0; i < kBatch * kArrays; ++i) {
          const Cursor& from = cursors[i % kArrays];
          const int pack = start + i / kArrays;
          if (from.holds(pack)) words[i / kArrays][i % kArrays] = *from.at<Words<T>>(pack);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) use(start + i, words[i]);
    }
  }

  const Place& place_;
  float values_[kPacks][kWidth];
};

}  // namespace rabbet::detail::gpu
