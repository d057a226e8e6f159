// An operand's way through the portable product: by cp.async into a stage in shared memory, and
// from there by ldmatrix into the registers that mma.sync takes.
//
// A piece is 16 bytes of a row. A slice is the 32 bytes of K that one mma.sync takes.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "core/layout.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::gpu {

inline constexpr int kSliceBytes = 32;

/// The pieces of each row of a stage are permuted, so that the same piece of eight rows fills all
/// the banks. `rank` numbers the row among the eight that ldmatrix reads together.
template <int kRowBytes>
__device__ __forceinline__ int piece_offset(int row, int rank, int piece) {
  static_assert(kRowBytes % 128 == 0);
  return row * kRowBytes + (piece ^ rank) * 16;
}

/// Does nothing unless `wanted`. A branch around the copy would keep it from being scheduled among
/// the multiplications.
__device__ __forceinline__ void copy_piece(uint32_t to, const char* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
      " @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(to),
      "l"(from), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

/// One thread's share of the traffic of an operand whose rows run along K, of which a stage holds
/// kStep bytes of kRows rows. Rows past the operand's last are left as they are in the stage, since
/// their sums are never stored.
template <int kRows, int kStep, int kThreads>
class RowsAlongK {
 public:
  static constexpr int kApart = kThreads / (kStep / 16);
  static constexpr int kCopies = (kRows + kApart - 1) / kApart;
  static_assert(kApart % 8 == 0, "All of a thread's rows must have the same permutation.");

  /// The tile has `rows` rows from `first_row`, and the block sums `bytes` bytes from `first_byte`.
  __device__ RowsAlongK(const Rows& operand, int64_t first_row, int rows, int first_byte,
                        int bytes) {
    const int row = threadIdx.x / (kStep / 16);
    const int piece = threadIdx.x % (kStep / 16);
    from_ = operand.row(first_row + row) + first_byte + 16 * piece;
    apart_bytes_ = kApart * operand.pitch_bytes;
    to_ = piece_offset<kStep>(row, row % 8, piece);
    rows_left_ = rows - row;
    bytes_left_ = bytes - 16 * piece;
  }

  /// Starts the copies of this step.
  __device__ void copy(uint32_t stage) const {
    const int rows = bytes_left_ >= 16 ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_piece(stage + to_ + i * kApart * kStep, from_ + i * apart_bytes_, i * kApart < rows);
    }
  }

  /// In the last step, fills the pieces that copy() left out because K ends before they do.
  /// cp.async can pad with zeros itself, but would address bytes past the end of the operand.
  __device__ void pad(char* stage) const {
    if (bytes_left_ >= 16) return;
#pragma unroll 1
    for (int i = 0; i * kApart < rows_left_; ++i) {
      const char* from = from_ + i * apart_bytes_;
      char* to = stage + to_ + i * kApart * kStep;
#pragma unroll 1
      for (int byte = 0; byte < 16; byte += 4) {
        if (byte + 4 <= bytes_left_) {
          __pipeline_memcpy_async(to + byte, from + byte, 4);
          continue;
        }
        uint32_t word = 0;
#pragma unroll
        for (int j = 0; j < 3; ++j) {
          if (byte + j < bytes_left_) word |= static_cast<uint8_t>(from[byte + j]) << 8 * j;
        }
        *reinterpret_cast<uint32_t*>(to + byte) = word;
      }
    }
  }

  __device__ void advance() {
    from_ += kStep;
    bytes_left_ -= kStep;
  }

  /// Where in a stage this lane starts to read, for a warp whose share starts at that row and
  /// slice. mma.sync wants the four quarters of 16 rows in one order for a, and in another for b.
  __device__ static int lane_offset(int first_row, int first_slice, bool is_b) {
    const int quarter = threadIdx.x % kWarpSize / 8;
    const int row = first_row + 8 * (is_b ? quarter / 2 : quarter % 2) + threadIdx.x % 8;
    return piece_offset<kStep>(row, row % 8, 2 * first_slice + (is_b ? quarter % 2 : quarter / 2));
  }

  /// Loads the warp's `index`-th 16 rows of its `slice`-th slice.
  __device__ static void load(uint32_t (&to)[4], uint32_t stage, int lane_offset, int index,
                              int slice) {
    load_matrices(to, stage + (lane_offset ^ slice * kSliceBytes) + index * 16 * kStep);
  }

  /// Of 16 columns, the one whose sum is element `element` of this lane in fragment `half`.
  __device__ static int column_of(int half, int element) {
    return 8 * half + threadIdx.x % 4 * 2 + element;
  }

 private:
  const char* from_;
  int64_t apart_bytes_;
  int to_;
  int rows_left_;
  int bytes_left_;
};

/// The same for a row-major b of whole pieces, of which a stage holds kColumns bytes of kStep rows.
/// Rows past K are left as they are too, which is right only for integers: a is zero there.
template <int kColumns, int kStep, int kThreads>
class RowsAcrossK {
 public:
  static constexpr int kApart = kThreads / (kColumns / 16);
  static constexpr int kCopies = kStep / kApart;
  static_assert(kApart % 16 == 0 && kStep % kApart == 0);

  __device__ RowsAcrossK(const Rows& operand, int64_t first_column, int columns, int first_row,
                         int rows) {
    const int row = threadIdx.x / (kColumns / 16);
    const int piece = threadIdx.x % (kColumns / 16);
    from_ = operand.row(first_row + row) + first_column + 16 * piece;
    apart_bytes_ = kApart * operand.pitch_bytes;
    to_ = offset_of(row, piece);
    rows_left_ = 16 * piece < columns ? rows - row : 0;
  }

  __device__ void copy(uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_piece(stage + to_ + i * kApart * kColumns, from_ + i * apart_bytes_,
                 i * kApart < rows_left_);
    }
  }

  __device__ void pad(char* /*stage*/) const {}

  __device__ void advance() {
    from_ += kCopies * apart_bytes_;
    rows_left_ -= kStep;
  }

  /// ldmatrix can transpose only pairs of bytes: it gives a lane two columns of two rows. The lane
  /// needs four neighbouring rows, so one matrix takes rows 0, 1, 4, 5 and so on, and the next the
  /// others.
  __device__ static int lane_offset(int first_column, int first_slice, bool /*is_b*/) {
    const int lane = threadIdx.x % kWarpSize;
    const int row = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
    return offset_of(first_slice * kSliceBytes + row, first_column / 16);
  }

  /// Of the 16 columns, the first fragment gets the even ones and the second the odd ones.
  __device__ static void load(uint32_t (&to)[4], uint32_t stage, int lane_offset, int index,
                              int slice) {
    uint32_t pairs[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(stage + (lane_offset ^ index * 16) + slice * kSliceBytes * kColumns)
                 : "memory");
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = __byte_perm(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1], i < 2 ? 0x6420 : 0x7531);
    }
  }

  __device__ static int column_of(int half, int element) {
    return threadIdx.x % 4 * 4 + 2 * element + half;
  }

 private:
  __device__ static int offset_of(int row, int piece) {
    return piece_offset<kColumns>(row, row / 4 % 4 * 2 + row % 2, piece);
  }

  const char* from_;
  int64_t apart_bytes_;
  int to_;
  int rows_left_;
};

}  // namespace rabbet::detail::gpu
