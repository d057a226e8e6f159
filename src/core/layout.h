// Questions about where a view's elements lie. The stride of an axis of length 1 means nothing.
#pragma once

#include <cstdint>
#include <optional>

#include "rabbet/detail/arithmetic.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

/// The alignment that the hardware needs for one element.
constexpr int64_t alignment_of(DType dtype) {
  const bool complex = dtype == DType::kComplex64 || dtype == DType::kComplex128;
  return complex ? size_of(dtype) / 2 : size_of(dtype);
}

/// The one stride that walks the first `axes` axes in row-major order, if there is one.
/// When those axes all have length 1, any stride would do, and the result is `if_single`.
inline std::optional<int64_t> flat_stride(const TensorView& view, int axes, int64_t if_single) {
  int64_t stride = if_single;
  int64_t count = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (count == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * count) return std::nullopt;
    count *= view.shape[axis];
  }
  return stride;
}

inline bool is_row_major(const TensorView& view) { return flat_stride(view, view.ndim(), 1) == 1; }

/// The addresses between a view's first and last byte.
struct ByteRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  [[nodiscard]] bool overlaps(ByteRange other) const {
    return begin < other.end && other.begin < end;
  }
};

/// The range is empty for a view without elements, and for one that has no memory yet.
inline ByteRange byte_range(const TensorView& view) {
  if (view.data == nullptr || view.numel() == 0) return {};
  const auto first = reinterpret_cast<uintptr_t>(view.data);
  ByteRange range{first, first + size_of(view.dtype)};
  for (int axis = 0; axis < view.ndim(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

/// A matrix as kernels take it. There may be gaps between its rows, but none within a row.
struct Rows {
  char* data;
  DType dtype;
  int64_t count;
  int64_t length;       ///< In elements.
  int64_t pitch_bytes;  ///< From one row to the next.

  template <class T = char>
  [[nodiscard]] RABBET_HOST_DEVICE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * pitch_bytes);
  }
  [[nodiscard]] RABBET_HOST_DEVICE bool rows_aligned(int64_t bytes) const {
    return is_aligned(data, bytes) && pitch_bytes % bytes == 0;
  }
};

/// Elements at one stride, which may be 0 or negative.
struct Strided {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;
};

}  // namespace rabbet::detail
