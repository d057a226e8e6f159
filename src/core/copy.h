// A copy between two views of one shape and dtype, whatever their strides and alignment.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "rabbet/detail/arithmetic.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

/// A copy, simplified to a batch of matrices. Their entries are units of 1 to 16 bytes, as wide as
/// the alignment allows, whatever the dtype. Strides are in bytes.
struct CopyPlan {
  struct Axis {
    int64_t size = 1;
    int64_t from_stride = 0;
    int64_t to_stride = 0;
  };
  struct Offsets {
    int64_t from = 0;
    int64_t to = 0;
  };

  const char* from;
  char* to;
  int unit_bytes;
  Axis columns;  ///< The axis along which the destination is densest.
  Axis rows;
  bool transposes;  ///< The source is densest along `rows`.
  /// The bytes after each row of `to`, up to a multiple of 16, may be overwritten. That is faster
  /// on a GPU, which must first read any memory that it writes only in part.
  bool may_pad;
  int64_t batch_size;
  int batch_axes;
  Axis batch[kMaxDims];

  /// Where one matrix of the batch starts, in the source and in the destination.
  [[nodiscard]] RABBET_HOST_DEVICE Offsets matrix(int64_t index) const {
    Offsets offsets;
    for (int axis = 0; axis < batch_axes; ++axis) {
      offsets.from += index % batch[axis].size * batch[axis].from_stride;
      offsets.to += index % batch[axis].size * batch[axis].to_stride;
      index /= batch[axis].size;
    }
    return offsets;
  }
};

CopyPlan plan_copy(const TensorView& to, const TensorView& from);

/// Copies `from` into `to`, which must not overlap it.
void copy(const TensorView& to, const TensorView& from, const Queue& queue);

/// The same for a destination in the workspace, where the gaps between rows may be overwritten.
void copy_to_scratch(const TensorView& to, const TensorView& from, const Queue& queue);

RABBET_DECLARE_KERNELS(void copy_tiles(const CopyPlan& plan, const Queue& queue);)

}  // namespace rabbet::detail
