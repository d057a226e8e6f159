#include "core/copy.h"
#include "ops/sparse/multigrid/hierarchy.h"

namespace rabbet::detail {

Owned<void> Memory::take_bytes(int64_t bytes) const {
  // An empty array gets an address too, since null means that an array is absent.
  const auto size = static_cast<size_t>(larger<int64_t>(bytes, 1));
  if (allocate_) return allocate_(size);
  if constexpr (kBuiltForCuda) {
    if (queue_.caps.cuda) return gpu::allocate_on_device(size);
  }
  return {::operator new(size), [](void* data) { ::operator delete(data); }};
}

Owned<void> Memory::copy_of(const TensorView& view) const {
  Owned<void> result = take_bytes(view.numel() * size_of(view.dtype));
  if (view.numel() > 0) copy({result.get(), view.dtype, view.shape, view.device}, view, queue_);
  return result;
}

OwnedBsr Memory::take_matrix(const Bsr& shape) const {
  OwnedBsr matrix{shape, {take<int32_t>(shape.grid_rows + 1), take<int32_t>(shape.room)}};
  matrix.offsets = static_cast<const int32_t*>(matrix.memory[0].get());
  matrix.columns = static_cast<const int32_t*>(matrix.memory[1].get());
  return take_values(matrix, shape.dtype);
}

OwnedBsr Memory::take_values(OwnedBsr matrix, DType dtype) const {
  matrix.dtype = dtype;
  matrix.memory[2] =
      take_bytes(matrix.room * matrix.block_rows * matrix.block_cols * size_of(dtype));
  matrix.values = matrix.memory[2].get();
  return matrix;
}

void Memory::with_workspace(FunctionRef<size_t(const Context*)> size_or_run) const {
  const size_t bytes = size_or_run(nullptr);
  const Owned<void> workspace = take_bytes(static_cast<int64_t>(bytes));
  const Context ctx{ctx_.device, ctx_.stream, workspace.get(), bytes};
  size_or_run(&ctx);
}

sparse::BsrView Memory::view(const Bsr& matrix) const {
  sparse::BsrView result{{matrix.grid_rows, matrix.grid_cols},
                         view(matrix.offsets, matrix.grid_rows + 1),
                         view(matrix.columns, matrix.room)};
  if (matrix.values != nullptr) {
    result.values.emplace(matrix.values, matrix.dtype,
                          Dims{matrix.room, matrix.block_rows, matrix.block_cols}, ctx_.device);
  }
  return result;
}

}  // namespace rabbet::detail
