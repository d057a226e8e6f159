// Indices of any integer dtype, for the assembly kernels, which read only int32 and int64.
#pragma once

#include <cstdint>
#include <vector>

#include "core/frame.h"
#include "ops/sparse/for_each.h"

namespace rabbet::detail {

struct WidenIndices {
  Strided indices;
  int64_t count;
  int64_t* out;

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    const int64_t at = i * indices.stride;
    const void* data = indices.data;
    switch (indices.dtype) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a number
      case DType::kInt8: out[i] = static_cast<const int8_t*>(data)[at]; break;
      case DType::kInt16: out[i] = static_cast<const int16_t*>(data)[at]; break;
      case DType::kUInt8: out[i] = static_cast<const uint8_t*>(data)[at]; break;
      case DType::kUInt16: out[i] = static_cast<const uint16_t*>(data)[at]; break;
      case DType::kUInt32: out[i] = static_cast<const uint32_t*>(data)[at]; break;
      default:
        out[i] = static_cast<int64_t>(smaller(static_cast<const uint64_t*>(data)[at], INT64_MAX));
    }
  }
};

class IndexStaging {
 public:
  /// As Frame::strided_input. The result holds once run() has been called.
  Strided input(Frame& frame, const TensorView& view) {
    const Strided indices = frame.strided_input(view);
    if (view.dtype == DType::kInt32 || view.dtype == DType::kInt64) return indices;
    passes_.push_back({indices, view.numel(), frame.take<int64_t>(view.numel())});
    return {passes_.back().out, DType::kInt64, 1};
  }

  void run(const Queue& queue) const {
    for (const WidenIndices& pass : passes_) for_each(queue, pass.count, 1, pass);
  }

 private:
  std::vector<WidenIndices> passes_;
};

}  // namespace rabbet::detail
