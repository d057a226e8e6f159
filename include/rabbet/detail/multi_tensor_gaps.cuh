// How the multi-tensor engine's GPU kernels step over the gaps between a tensor's rows. That takes
// registers which the kernels for dense tensors cannot spare, so those are compiled with NoGaps.
#pragma once

#include "rabbet/detail/multi_tensor.h"

namespace rabbet::detail {

struct NoGaps {
  static constexpr bool kExist = false;

  struct Counter {
    __device__ __forceinline__ int64_t bytes_before(int /*element*/, int32_t /*gap*/) const {
      return 0;
    }
    __device__ __forceinline__ Counter moved_on(int /*elements*/) const { return {}; }
  };

  void assign(const Entry& /*entry*/) {}
  __device__ __forceinline__ int32_t gap_of(int /*list*/) const { return 0; }
  __device__ __forceinline__ bool rows_hold_packs_of(int /*width*/) const { return true; }
  __device__ __forceinline__ Counter counter_from(int64_t /*first*/) const { return {}; }
};

/// An entry's Gaps, with what a kernel needs to find an element's row without dividing.
template <int kLists>
class RowGaps {
 public:
  static constexpr bool kExist = true;
  /// A Counter is exact for rows and chunks of up to this many elements. A chunk crosses at most
  /// one end of a longer row, and so takes the last part of that row for the whole.
  static constexpr int kLongestRow = 1 << 15;

  /// Counts the gaps before each element of one chunk.
  struct Counter {
    uint32_t first_row;
    uint32_t first_column;
    uint32_t inverse;  ///< 2^31 over the length of a row, rounded up.

    __device__ __forceinline__ int64_t bytes_before(int element, int32_t gap) const {
      const uint32_t row = first_row + __umulhi(2 * (first_column + element), inverse);
      // Left to itself, nvcc widens the gap before the loop and multiplies in 64 bits.
      int64_t bytes;
      asm("mul.wide.s32 %0, %1, %2;" : "=l"(bytes) : "r"(row), "r"(gap));
      return bytes;
    }
    __device__ __forceinline__ Counter moved_on(int elements) const {
      return {first_row, first_column + elements, inverse};
    }
  };

  void assign(const Entry& entry) {
    row_length_ = entry.gaps->row_length;
    long_inverse_ = UINT64_MAX / row_length_;
    inverse_ = ceil_div(int64_t{1} << 31, smaller(row_length_, kLongestRow));
    for (int list = 0; list < kLists; ++list) bytes_[list] = entry.gaps->bytes[list];
  }

  __device__ __forceinline__ int32_t gap_of(int list) const { return bytes_[list]; }

  /// `width` is a power of two.
  __device__ __forceinline__ bool rows_hold_packs_of(int width) const {
    return (row_length_ & (width - 1)) == 0;
  }

  /// For the chunk that starts at element `first`.
  __device__ __forceinline__ Counter counter_from(int64_t first) const {
    int64_t row = __umul64hi(first, long_inverse_);
    if (first - row * row_length_ >= row_length_) ++row;
    const int64_t left_in_row = (row + 1) * row_length_ - first;
    const int64_t column = smaller(row_length_, kLongestRow) - smaller(left_in_row, kLongestRow);
    return {static_cast<uint32_t>(row), static_cast<uint32_t>(column), inverse_};
  }

 private:
  int64_t row_length_;
  uint64_t long_inverse_;  ///< 2^64 over the length of a row, rounded down.
  uint32_t inverse_;       ///< The Counter's.
  int32_t bytes_[kLists];
};

}  // namespace rabbet::detail
