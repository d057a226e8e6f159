#include "core/frame.h"

#include <algorithm>

#include "core/check.h"
#include "core/copy.h"
#include "cuda/device.h"

namespace rabbet::detail {
namespace {

constexpr int64_t kAlignment = 256;

bool elements_aligned(const TensorView& view) {
  return is_aligned(view.data, alignment_of(view.dtype));
}

bool is_dense(const TensorView& view) {
  return view.numel() == 0 || (is_row_major(view) && elements_aligned(view));
}

}  // namespace

Frame::Frame(const char* op, Device device, const Context* ctx)
    : op_(op), device_(device), ctx_(ctx), caps_(device_caps(op, device)) {
  if (ctx != nullptr) {
    base_ = (reinterpret_cast<uintptr_t>(ctx->workspace) + kAlignment - 1) & ~(kAlignment - 1);
  }
}

void* Frame::take_bytes(int64_t count, int64_t size) {
  constexpr int64_t kMostBytes = int64_t{1} << 60;
  if (count > (kMostBytes - used_bytes_) / larger(size, 1)) {
    throw ValueError(op_, "these arguments need more than 2^60 bytes of workspace.");
  }
  const uintptr_t address = base_ + used_bytes_;
  used_bytes_ += round_up(count * size, kAlignment);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): null when sizing
}

Rows Frame::take_rows(DType dtype, int64_t count, int64_t length, int64_t row_alignment) {
  const int64_t pitch = round_up(length * size_of(dtype), row_alignment);
  return {static_cast<char*>(take_bytes(count, pitch)), dtype, count, length, pitch};
}

void Frame::check_data(const TensorView& view) const {
  if (ctx_ != nullptr && view.data == nullptr && view.numel() > 0) {
    throw ValueError(op_, "a view of shape ", view.shape, " has null data; expected memory.");
  }
}

void Frame::reads(const TensorView& view) {
  check_data(view);
  if (direct_count_ == kMaxDirectViews) throw Error(op_, "too many arguments for one frame.");
  direct_[direct_count_++] = byte_range(view);
}

bool Frame::overlaps_an_argument(const TensorView& view) const {
  const ByteRange range = byte_range(view);
  return std::any_of(direct_, direct_ + direct_count_,
                     [&](ByteRange other) { return range.overlaps(other); });
}

TensorView Frame::stand_in(const TensorView& view, int64_t row_alignment) {
  check_data(view);
  const int64_t length = last_size(view.shape);
  const Rows rows = take_rows(view.dtype, view.numel() / length, length, row_alignment);
  TensorView staged(rows.data, view.dtype, view.shape, device_);
  for (int axis = 0; axis + 1 < view.ndim(); ++axis) {
    staged.strides[axis] = staged.strides[axis] / length * (rows.pitch_bytes / size_of(view.dtype));
  }
  return staged;
}

const void* Frame::dense_input(const TensorView& view) {
  if (is_dense(view)) {
    reads(view);
    return view.data;
  }
  return before_.emplace_back(Copy{stand_in(view, 1), view}).to.data;
}

void* Frame::dense_output(const TensorView& view) {
  if (is_dense(view) && !overlaps_an_argument(view)) {
    reads(view);
    return view.data;
  }
  return after_.emplace_back(Copy{view, stand_in(view, 1)}).from.data;
}

void* Frame::dense_in_place(const TensorView& view) {
  void* data = const_cast<void*>(dense_input(view));
  if (!is_dense(view)) after_.push_back({view, before_.back().to});
  return data;
}

std::optional<Rows> Frame::as_rows(const TensorView& view, int64_t row_alignment) {
  const int64_t element = size_of(view.dtype);
  const int64_t length = last_size(view.shape);
  Rows rows{static_cast<char*>(view.data), view.dtype, 1, length,
            round_up(length * element, row_alignment)};
  for (int axis = 0; axis + 1 < view.ndim(); ++axis) rows.count *= view.shape[axis];
  if (view.numel() == 0) return rows;

  if (length > 1 && view.strides[view.ndim() - 1] != 1) return std::nullopt;
  const auto pitch = flat_stride(view, view.ndim() - 1, rows.pitch_bytes / element);
  if (!pitch || *pitch < length) return std::nullopt;
  rows.pitch_bytes = *pitch * element;
  if (!elements_aligned(view) || !rows.rows_aligned(row_alignment)) return std::nullopt;
  return rows;
}

Rows Frame::rows_input(const TensorView& view, int64_t row_alignment) {
  if (const auto rows = as_rows(view, row_alignment)) {
    reads(view);
    return *rows;
  }
  const Copy& copy = before_.emplace_back(Copy{stand_in(view, row_alignment), view});
  return as_rows(copy.to, row_alignment).value_or(Rows{});
}

Rows Frame::rows_output(const TensorView& view) {
  if (const auto rows = as_rows(view, 1); rows && !overlaps_an_argument(view)) {
    reads(view);
    return *rows;
  }
  const Copy& copy = after_.emplace_back(Copy{view, stand_in(view, 16)});
  return as_rows(copy.from, 1).value_or(Rows{});
}

Strided Frame::strided_input(const TensorView& view) {
  const auto stride = flat_stride(view, view.ndim(), 0);
  if (stride && elements_aligned(view)) {
    reads(view);
    return {view.data, view.dtype, *stride};
  }
  return {dense_input(view), view.dtype, view.numel() > 1 ? 1 : 0};
}

size_t Frame::run(FunctionRef<void(const Queue&)> kernels) const {
  // With kAlignment bytes to spare, the caller's workspace may start at any address.
  const size_t bytes = used_bytes_ == 0 ? 0 : used_bytes_ + kAlignment;
  if (ctx_ == nullptr) return bytes;
  check_context(op_, *ctx_, device_, bytes);
  const gpu::DeviceGuard guard(device_);
  const Queue queue{caps_, ctx_->stream};
  for (const Copy& staged : before_) copy_to_scratch(staged.to, staged.from, queue);
  kernels(queue);
  for (const Copy& staged : after_) copy(staged.to, staged.from, queue);
  return bytes;
}

void check_context(const char* op, const Context& ctx, Device device, size_t workspace_bytes) {
  if (ctx.device != device) {
    throw ValueError(op, "the context is on ", ctx.device, ", but the arguments are on ", device,
                     "; expected one device.");
  }
  const size_t available = ctx.workspace == nullptr ? 0 : ctx.workspace_bytes;
  if (available < workspace_bytes) {
    throw ValueError(op, "workspace has ", available, " bytes, but this call needs ",
                     workspace_bytes, "; size it with the operator's _workspace function.");
  }
}

}  // namespace rabbet::detail
