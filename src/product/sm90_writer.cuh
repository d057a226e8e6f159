// From a warp's 16 rows of sums to out, for the Hopper kernel.
//
// Results leave in chunks of 128 bytes a row, through the warp's own staging and TMA. An SM stores
// far more slowly than it converts, and all of them finish their tiles together. So a wide tile's
// last chunks wait in registers, and leave one by one while the next tile is being multiplied.
#pragma once

#include "product/bits_out.cuh"
#include "product/sm90_shared.cuh"

namespace rabbet::detail::sm90 {

/// nvcc 12.8 crashes if the alias below spells out the array's type itself.
template <int kColumns>
struct SumsType {
  using Array = uint32_t[kColumns / 2];
};

/// A thread holds columns 8 j + 2 (lane % 4) + {0, 1} of rows lane / 4 + {0, 8} of its warp's 16,
/// in sums[4 j + 2 * (which row) + (which column)].
template <int kColumns>
using Sums = typename SumsType<kColumns>::Array;

template <class Out>
__device__ __forceinline__ Pack<Out, 2> round_pair(Compute<Out> first, Compute<Out> second) {
  uint32_t both;
  if constexpr (std::is_same_v<Out, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
  }
  return bit_cast<Pack<Out, 2>>(both);
}

/// kMostHeld is the number of chunks that there are registers to spare for. With kGrouped, the
/// rows after a tile's last belong to another tile, so TMA cannot store a warp's rows unless all 16
/// are the tile's.
template <class Epilogue, int kColumns, int kMostHeld, bool kGrouped>
class TileWriter {
  using RowTerm = typename Epilogue::RowTerm;
  using ColumnTerm = typename Epilogue::ColumnTerm;
  using Origin = HopperPlan::Origin;

 public:
  __device__ TileWriter(SharedMemory<Epilogue, kColumns> shared, const Operands& operands,
                        const Product& product, const Epilogue& epilogue, int warp)
      : shared_(shared),
        operands_(operands),
        product_(product),
        plan_(product.plan.hopper),
        epilogue_(epilogue),
        warp_(warp) {}

  /// Call this once the tile's terms have come, while its last step is being multiplied. An
  /// epilogue that writes bits has registers for the columns' terms too. Adding the first row's
  /// term to them now leaves half as many additions for later.
  __device__ __forceinline__ void read_terms() {
    const RowTerm* terms = shared_.row_terms() + 16 * warp_ + lane() / 4;
    rows_[0] = terms[0];
    rows_[1] = terms[8];
    if constexpr (WritesBits<Epilogue>) {
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const auto pair =
            reinterpret_cast<const uint2*>(shared_.column_terms())[4 * j + lane() % 4];
        columns_[j] = {pair.x + rows_[0], pair.y + rows_[0]};
        asm volatile("" : "+r"(columns_[j].values[0]), "+r"(columns_[j].values[1]));
      }
      rows_[1] -= rows_[0];
      rows_[0] = 0;
    }
  }

  /// If another tile follows, this may hold chunks back, and that tile's steps must call step().
  __device__ __forceinline__ void write(Sums<kColumns>& sums, Origin tile, bool is_last) {
    if constexpr (HasCorrection<Epilogue>) {
      if (epilogue_.correction.is_active()) correct(sums);
    }
    const Origin corner{tile.row + 16 * warp_, tile.column, tile.row_class, tile.group,
                        tile.end_row};
    if constexpr (WritesBits<Epilogue>) {
      write_bits(sums, corner);
    } else {
      visit_on_device(typename Epilogue::Outputs{}, product_.out.dtype,
                      [&]<class Out>(Out) { write_numbers<Out>(sums, corner, is_last); });
    }
  }

  /// Stores the held chunks, spread evenly over the steps of K.
  __device__ __forceinline__ void step() {
    if constexpr (kMostHeld > 0) {
      progress_ += (kMostHeld + 1) * kBlockBytes;
#pragma unroll 1
      for (; next_held_ > 0 && progress_ >= plan_.k_bytes; next_held_ >>= 1) {
        progress_ -= plan_.k_bytes;
        char* staging = free_staging();
        // next_held_ is a mask, since the compiler would turn a count into an index, and so move
        // the chunks to local memory.
#pragma unroll
        for (int i = 0; i < kMostHeld; ++i) {
          if ((next_held_ >> (kMostHeld - 1 - i) & 1) == 0) continue;
          if (held_are_narrow_) {
            stage<2>(held_[i], staging);
          } else {
            stage<4>(held_[i], staging);
          }
        }
        send(staging, held_byte_, held_row_);
        held_byte_ += 128;
      }
    }
  }

  /// Tells the compiler that the registers of the held chunks are free, where it cannot see that
  /// they have all been stored, such as after a tile's last step.
  __device__ __forceinline__ void hold_nothing() {
#pragma unroll
    for (int i = 0; i < 16 * kMostHeld; ++i) asm volatile("" : "=r"(held_[i / 16].words[i % 16]));
  }

  /// A block must not end while TMA still reads its staging.
  __device__ void finish() const { ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>()); }

 private:
  /// This thread's share of a chunk: pairs of neighbouring results, in the order of the sums.
  struct Chunk {
    uint32_t words[16];
  };

  __device__ __forceinline__ Pack<ColumnTerm, 2> column_pair(int j) const {
    const ColumnTerm* terms = shared_.column_terms();
    // In a Pack, two lone floats would each get a load of their own.
    if constexpr (std::is_same_v<ColumnTerm, float>) {
      const float2 both = reinterpret_cast<const float2*>(terms)[4 * j + lane() % 4];
      return {both.x, both.y};
    } else {
      return reinterpret_cast<const Pack<ColumnTerm, 2>*>(terms)[4 * j + lane() % 4];
    }
  }

  __device__ __forceinline__ void correct(Sums<kColumns>& sums) const {
    const uint32_t* rows = shared_.row_corrections() + 16 * warp_ + lane() / 4;
    const uint32_t* columns = shared_.column_corrections() + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      sums[i] =
          epilogue_.correction.apply(sums[i], rows[i / 2 % 2 * 8], columns[i / 4 * 8 + i % 2]);
    }
  }

  /// Four lanes hold the same two rows, and each of them stores half of one row.
  __device__ __forceinline__ void write_bits(const Sums<kColumns>& sums, Origin corner) const {
    static_assert(kColumns % 32 == 0);
    constexpr int kWords = ceil_div(kColumns, 64);
    Pack<uint32_t, kWords> words;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words.values[i] = gpu::gather_signs([&](int owner, int byte, int which) {
        const int j = 4 * (owner / 2 * kWords + i) + byte;
        if (8 * j >= kColumns) return 0;
        return epilogue_.margin(static_cast<int32_t>(sums[4 * j + owner % 2 * 2 + which]),
                                rows_[owner % 2], columns_[j].values[which]);
      });
    }
    const int row = corner.row + lane() / 4 + lane() % 2 * 8;
    const int column = corner.column + lane() % 4 / 2 * 32 * kWords;
    const int end = smaller<int64_t>(product_.b.count, corner.column + kColumns);
    if (row < corner.end_row)
      gpu::store_bits(product_.out.row<uint8_t>(row) + column / 8, words, end - column);
  }

  template <class Out>
  __device__ __forceinline__ void write_numbers(const Sums<kColumns>& sums, Origin corner,
                                                bool is_last) {
    constexpr int kWidth = 128 / sizeof(Out);
    constexpr int kChunks = ceil_div(kColumns, kWidth);
    constexpr int kFirstHeld = kChunks - (sizeof(Out) <= 4 ? kMostHeld : 0);
    const bool by_tma = operands_.stores_by_tma && (!kGrouped || corner.row + 16 <= corner.end_row);
    const bool holds = kFirstHeld < kChunks && by_tma && !is_last;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Chunk chunk = convert<Out>(sums, i * kWidth);
      if (i >= kFirstHeld) {
        held_[i - kFirstHeld] = chunk;
        if (holds) continue;
      }
      char* staging = free_staging();
      stage<sizeof(Out)>(chunk, staging);
      const Origin at{corner.row, corner.column + i * kWidth, corner.row_class, corner.group,
                      corner.end_row};
      if (by_tma) {
        send(staging, at.column * sizeof(Out), at.row);
      } else {
        __syncwarp();
        const int width = smaller(kWidth, kColumns - i * kWidth);
        if ((kGrouped || kColumns % kWidth != 0) && operands_.stores_pieces) {
          store_pieces(staging, at, width, sizeof(Out));
          // free_staging() counts on one group of TMA stores for each chunk, even an empty one.
          if constexpr (kGrouped) ptx::cp_async_bulk_commit_group();
        } else {
          store_elements<Out>(staging, at, width);
        }
        hold_nothing();
      }
    }
    next_held_ = holds ? (1 << kMostHeld) / 2 : 0;
    held_byte_ = corner.column * sizeof(Out) + kFirstHeld * 128;
    held_row_ = corner.row;
    held_are_narrow_ = sizeof(Out) == 2;
    progress_ = 0;
  }

  template <class Out>
  __device__ __forceinline__ Chunk convert(const Sums<kColumns>& sums, int first_column) const {
    constexpr int kPairs = sizeof(Chunk) / sizeof(Pack<Out, 2>);
    Pack<Out, 2> pairs[kPairs] = {};
#pragma unroll
    for (int i = 0; i < kPairs && first_column + i / 2 * 8 < kColumns; ++i) {
      const int j = first_column / 8 + i / 2;
      const auto result = [&]<class As>(As, int which) {
        return epilogue_.template apply<As>(static_cast<int32_t>(sums[4 * j + i % 2 * 2 + which]),
                                            rows_[i % 2], column_pair(j).values[which]);
      };
      if constexpr (std::is_class_v<Out>) {
        pairs[i] = round_pair<Out>(result(float{}, 0), result(float{}, 1));
      } else {
        pairs[i] = {result(Out{}, 0), result(Out{}, 1)};
      }
    }
    return bit_cast<Chunk>(pairs);
  }

  __device__ __forceinline__ char* free_staging() {
    char* staging = shared_.staging(warp_, buffer_);
    buffer_ ^= plan_.staging_buffers - 1;
    if (plan_.staging_buffers == 2) {
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<1>());
    } else {
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
    __syncwarp();
    return staging;
  }

  template <int kElementBytes>
  __device__ __forceinline__ static void stage(const Chunk& chunk, char* staging) {
    if constexpr (kElementBytes == 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* row = staging + swizzled(lane() % 16, 32 * i + lane() / 16 * 16);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(shared_address(row)), "r"(chunk.words[4 * i]),
                       "r"(chunk.words[4 * i + 1]), "r"(chunk.words[4 * i + 2]),
                       "r"(chunk.words[4 * i + 3])
                     : "memory");
      }
    } else {
      using Pair = Pack<uint32_t, kElementBytes / 2>;
      constexpr int kPairs = sizeof(Chunk) / sizeof(Pair);
      struct Pairs {
        Pair each[kPairs];
      };
      const auto pairs = bit_cast<Pairs>(chunk);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int byte = (i / 2 * 4 + lane() % 4) * sizeof(Pair);
        *reinterpret_cast<Pair*>(staging + swizzled(lane() / 4 + i % 2 * 8, byte)) = pairs.each[i];
      }
    }
  }

  __device__ __forceinline__ void send(const char* staging, int byte, int row) const {
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (lane() == 0) store_box(operands_.out, byte, row, staging, plan_.out_exceeds_l2);
  }

  /// Where TMA could address the rows but would store too much: at a group's last rows, and in
  /// tiles that do not end where its boxes do.
  __device__ __forceinline__ void store_pieces(const char* staging, Origin corner, int width,
                                               int element_bytes) const {
    const int byte = corner.column * element_bytes + lane() % 8 * 16;
    if (byte >= smaller<int>(product_.out.length, corner.column + width) * element_bytes) return;
    const int rows = smaller(16, corner.end_row - corner.row);
#pragma unroll 1
    for (int r = lane() / 8; r < rows; r += kWarpSize / 8) {
      *reinterpret_cast<uint4*>(product_.out.row(corner.row + r) + byte) =
          *reinterpret_cast<const uint4*>(staging + swizzled(r, lane() % 8 * 16));
    }
  }

  /// For rows that TMA cannot address.
  template <class Out>
  __device__ __forceinline__ void store_elements(const char* staging, Origin corner,
                                                 int width) const {
    const int rows = smaller(16, corner.end_row - corner.row);
#pragma unroll 1
    for (int c = lane(); c < width && plan_.column_of(corner, c) < product_.b.count;
         c += kWarpSize) {
      char* to = product_.out.row(corner.row) + int64_t{plan_.column_of(corner, c)} * sizeof(Out);
#pragma unroll 2
      for (int r = 0; r < rows; ++r, to += product_.out.pitch_bytes) {
        *reinterpret_cast<Out*>(to) =
            *reinterpret_cast<const Out*>(staging + swizzled(r, c * sizeof(Out)));
      }
    }
  }

  SharedMemory<Epilogue, kColumns> shared_;
  const Operands& operands_;
  const Product& product_;
  const HopperPlan& plan_;
  const Epilogue& epilogue_;
  int warp_;
  int buffer_ = 0;

  RowTerm rows_[2];
  Pack<ColumnTerm, 2> columns_[WritesBits<Epilogue> ? kColumns / 8 : 1];

  Chunk held_[larger(kMostHeld, 1)] = {};
  int next_held_ = 0;  ///< A bit for the chunk to store next (bit 0 is the last chunk), or 0.
  bool held_are_narrow_ = false;
  int held_byte_ = 0;
  int held_row_ = 0;
  int progress_ = 0;  ///< The next chunk is due when this reaches plan_.k_bytes.
};

}  // namespace rabbet::detail::sm90
