// One call's workspace, and the staging of its arguments. To stage an argument is to copy it into
// the workspace (or an output back out of it) because the kernel cannot use it as it is laid out.
//
// An operator is written once, as a function of its arguments and a `const Context*`:
//
//   Frame frame(kOp, device, ctx);                 // ctx is null when only sizing
//   const Rows in = frame.rows_input(...);         // all inputs, then all outputs
//   const Rows out = frame.rows_output(...);
//   return frame.run([&](const Queue& queue) { kernel(in, out, queue); });
//
// so the size that a caller is told and the layout that the kernel gets cannot drift apart.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/backend.h"
#include "core/layout.h"
#include "rabbet/detail/parallel.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

class Frame {
 public:
  Frame(const char* op, Device device, const Context* ctx);

  [[nodiscard]] const DeviceCaps& caps() const { return caps_; }
  [[nodiscard]] bool runs() const { return ctx_ != nullptr; }

  /// Scratch memory, aligned to 256 bytes. It is valid only inside run().
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

  /// Scratch rows, each starting at a multiple of `row_alignment` bytes.
  Rows take_rows(DType dtype, int64_t count, int64_t length, int64_t row_alignment);

  /// Gives the elements in row-major order with no gaps, staged if they lie otherwise.
  const void* dense_input(const TensorView& view);
  void* dense_output(const TensorView& view);

  /// Gives the view as a matrix whose rows are its last axis, staged if necessary. The rows have no
  /// gaps inside, are evenly spaced at rising addresses, do not overlap, and start at multiples of
  /// `row_alignment` bytes.
  Rows rows_input(const TensorView& view, int64_t row_alignment = 1);
  Rows rows_output(const TensorView& view);

  /// What rows_input would give, if that needs no copy.
  [[nodiscard]] static std::optional<Rows> as_rows(const TensorView& view, int64_t row_alignment);

  /// Gives the elements in row-major order at one stride, staged if necessary. The stride is 0 for
  /// a single element, so a kernel reads that element at every index.
  Strided strided_input(const TensorView& view);

  /// Declares an input that the kernel reads without staging. An output that overlaps it is then
  /// staged, so that writing the output cannot change it.
  void reads(const TensorView& view);

  /// Does what dense_input does, for a view that the kernel also writes. If it is staged, it is
  /// copied back afterwards.
  void* dense_in_place(const TensorView& view);

  /// With a context: checks it, copies staged inputs in, calls `kernels`, and copies staged outputs
  /// back. Returns the bytes of workspace that the call needs.
  [[nodiscard]] size_t run(FunctionRef<void(const Queue&)> kernels) const;

 private:
  struct Copy {
    TensorView to;
    TensorView from;
  };
  static constexpr int kMaxDirectViews = 24;

  void* take_bytes(int64_t count, int64_t size);
  [[nodiscard]] bool overlaps_an_argument(const TensorView& view) const;

  /// A view of the same shape and dtype in the workspace, to stage `view` in.
  TensorView stand_in(const TensorView& view, int64_t row_alignment);
  void check_data(const TensorView& view) const;

  const char* op_;
  Device device_;
  const Context* ctx_;
  DeviceCaps caps_;
  uintptr_t base_ = 0;
  int64_t used_bytes_ = 0;
  std::vector<Copy> before_;  ///< The copies that run() makes before the kernels.
  std::vector<Copy> after_;   ///< Those that it makes after them.
  int direct_count_ = 0;
  ByteRange direct_[kMaxDirectViews];  ///< The memory of the arguments that are not staged.
};

/// Throws unless `ctx` is on `device` and has this much workspace.
void check_context(const char* op, const Context& ctx, Device device, size_t workspace_bytes);

}  // namespace rabbet::detail

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types
/// Defines an operator's two public functions from one `size_t body(args, const Context*)`, which
/// is given a null context when only the size of the workspace is wanted.
#define RABBET_DEFINE_PAIR(function, workspace_function, Args, body)          \
  size_t workspace_function(const Args& args) { return body(args, nullptr); } \
  void function(const Args& args, const Context& ctx) { body(args, &ctx); }

/// The usual pair: `name` and `name_workspace`, from an overload of `size_or_run`.
#define RABBET_DEFINE_OPERATOR(name, Args) \
  RABBET_DEFINE_PAIR(name, name##_workspace, Args, size_or_run)
// NOLINTEND(bugprone-macro-parentheses)
