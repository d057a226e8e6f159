// The sizes and limits that Sinkhorn, the gates and the layer share.
#pragma once

#include <cstdint>

#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {

inline constexpr int kMaxSinkhornSize = 64;
inline constexpr int kMaxStreams = 8;
/// The most streams that the fastest kernels take.
inline constexpr int kFewStreams = 4;
/// A piece is the widest run of memory that a GPU thread moves in one access.
inline constexpr int kPieceBytes = 16;

/// A token's mixes, which are also the weight's rows: n for pre, n for post and n * n for mix.
RABBET_HOST_DEVICE constexpr int mix_rows(int n) { return 2 * n + n * n; }
inline constexpr int kMostMixRows = mix_rows(kMaxStreams);

RABBET_HOST_DEVICE DType sum_dtype_of(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

/// Streams of shape (tokens, n, width).
struct MhcShape {
  DType dtype;
  int64_t tokens;
  int n;
  int64_t width;

  [[nodiscard]] RABBET_HOST_DEVICE int64_t length() const { return n * width; }
  [[nodiscard]] RABBET_HOST_DEVICE DType sum_dtype() const { return sum_dtype_of(dtype); }
  /// Whether a stream is a whole number of pieces. If so, the operator has also aligned the
  /// streams and the weight to a piece.
  [[nodiscard]] RABBET_HOST_DEVICE bool whole_pieces() const {
    return dtype != DType::kFloat64 && width * size_of(dtype) % kPieceBytes == 0;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int64_t pieces() const {
    return width * size_of(dtype) / kPieceBytes;
  }
};

/// An array whose float dtype is known only at run time.
struct AnyFloats {
  void* data;
  DType dtype;
};

}  // namespace rabbet::detail
