#include "core/copy.h"

#include <algorithm>
#include <cstdlib>

namespace rabbet::detail {

CopyPlan plan_copy(const TensorView& to, const TensorView& from) {
  using Axis = CopyPlan::Axis;
  // The bytes of an element are the first axis, so that a misaligned element needs no special case.
  const int64_t element = size_of(to.dtype);
  Axis axes[kMaxDims + 1] = {{element, 1, 1}};
  int count = 1;
  for (int axis = 0; axis < to.ndim(); ++axis) {
    if (to.shape[axis] == 1) continue;
    axes[count++] = {to.shape[axis], from.strides[axis] * element, to.strides[axis] * element};
  }
  std::sort(axes + 1, axes + count, [](const Axis& a, const Axis& b) {
    return std::abs(a.to_stride) < std::abs(b.to_stride);
  });

  // An axis joins the one before it where it continues that one in both views.
  int merged = 1;
  for (int i = 1; i < count; ++i) {
    Axis& inner = axes[merged - 1];
    if (axes[i].from_stride == inner.from_stride * inner.size &&
        axes[i].to_stride == inner.to_stride * inner.size) {
      inner.size *= axes[i].size;
    } else {
      axes[merged++] = axes[i];
    }
  }

  // The unit is the largest power of two, up to 16 bytes, that divides every address and stride,
  // and the length of the innermost run of bytes.
  uint64_t address_bits = 16 | axes[0].size | reinterpret_cast<uintptr_t>(from.data) |
                          reinterpret_cast<uintptr_t>(to.data);
  for (int i = 1; i < merged; ++i) address_bits |= axes[i].from_stride | axes[i].to_stride;
  const int unit = 1 << __builtin_ctzll(address_bits);
  axes[0] = {axes[0].size / unit, unit, unit};

  // The first axis that is left gives the columns. The rows are the source's densest axis if that
  // beats the columns, and otherwise the next one. The other axes count the matrices.
  Axis* next = axes[0].size == 1 && merged > 1 ? axes + 1 : axes;
  Axis* const end = axes + merged;
  CopyPlan plan{};
  plan.from = static_cast<const char*>(from.data);
  plan.to = static_cast<char*>(to.data);
  plan.unit_bytes = unit;
  plan.columns = *next++;
  if (next != end) {
    Axis* densest = std::min_element(next, end, [](const Axis& a, const Axis& b) {
      return std::abs(a.from_stride) < std::abs(b.from_stride);
    });
    plan.transposes = densest->from_stride != 0 &&
                      std::abs(densest->from_stride) < std::abs(plan.columns.from_stride);
    if (plan.transposes) std::swap(*next, *densest);
    plan.rows = *next++;
  }
  plan.batch_size = 1;
  for (; next != end; ++next) {
    plan.batch[plan.batch_axes++] = *next;
    plan.batch_size *= next->size;
  }
  return plan;
}

void copy(const TensorView& to, const TensorView& from, const Queue& queue) {
  if (to.numel() > 0) RABBET_KERNEL(queue.caps, copy_tiles)(plan_copy(to, from), queue);
}

void copy_to_scratch(const TensorView& to, const TensorView& from, const Queue& queue) {
  if (to.numel() == 0) return;
  CopyPlan plan = plan_copy(to, from);
  plan.may_pad = plan.rows.to_stride >= round_up(plan.columns.size * plan.unit_bytes, 16);
  RABBET_KERNEL(queue.caps, copy_tiles)(plan, queue);
}

}  // namespace rabbet::detail
