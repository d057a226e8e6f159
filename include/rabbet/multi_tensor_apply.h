// Runs your own elementwise functor over lists of tensors, hundreds of tensors to a launch.
// The rules that every operator keeps are in tensor.h.
//
//   struct Axpy {
//     float a;
//     RABBET_HOST_DEVICE void operator()(float& y, float x) const { y += a * x; }
//   };
//   rabbet::multi_tensor_apply(ctx, Axpy{2}, rabbet::Update<float>{ys}, rabbet::Read<float>{xs});
//
// Compiled by nvcc, a call runs on the CPU or the GPU as ctx says; otherwise on the CPU alone.
//
// Lists. One to seven, of equal length, each with its own element type T. Tensors at one index have
// one shape. They are processed in place, in 16-byte accesses where the addresses allow, if they
// fill their memory in the same order, or hold it in evenly spaced rows as slices of a matrix's
// columns do. Others, and some with short rows, pass through the workspace one at a time.
// A tensor that appears twice in the first written list is processed twice, in order, and a tensor
// may be its own partner. Any other overlap with a written tensor gives unspecified values.
//
// The functor. It is trivially copyable and at most 2 KiB, and is called once for each element,
// from many threads, with an lvalue Compute<T> for each list: 16-bit floats arrive as float, and
// are rounded once. Each chunk of a tensor gets a fresh copy of the functor, on which begin() is
// called first:
//
//   begin(int64_t tensor)               optional in the plain form
//   begin(int64_t tensor, S scalar)     with Scalars<S>
//   begin(int64_t tensor, float step)   with Steps; the counter has already been advanced by one
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "rabbet/detail/multi_tensor.h"
#include "rabbet/detail/multi_tensor_cpu.h"
#include "rabbet/tensor.h"
#ifdef __CUDACC__
#include "rabbet/detail/multi_tensor_gpu.cuh"
#endif

namespace rabbet {

/// A list that is only read.
template <class T>
using Read = detail::List<T, true, false>;

/// A list that is only written; the functor is handed zeros.
template <class T>
using Write = detail::List<T, false, true>;

/// A list that is read and written.
template <class T>
using Update = detail::List<T, true, true>;

/// One value for each tensor, in host memory. It is copied when the call is made.
template <class S>
struct Scalars {
  std::span<const S> values;

  [[nodiscard]] S record(int64_t tensor) const { return values[tensor]; }
};

/// One float32 counter for each tensor, each of one element and on the tensors' device.
/// A call adds one to every counter, so a replayed graph counts on.
using Steps = detail::Steps;

/// Checks the lists as multi_tensor_apply does. 0 when no tensor needs to be copied.
template <detail::AnyList... Lists>
[[nodiscard]] size_t multi_tensor_apply_workspace(const Lists&... lists) {
  const auto described = detail::describe_lists(detail::kApplyName, lists...);
  return detail::for_each_batch(detail::kApplyName, described, nullptr, [](detail::Batch) {});
}

/// As multi_tensor_apply_workspace, for multi_tensor_reduce with this functor.
template <class Functor, detail::AnyList First, detail::AnyList... Lists>
[[nodiscard]] size_t multi_tensor_reduce_workspace(const First& first, const Lists&... lists) {
  return multi_tensor_apply_workspace(first, lists...) +
         detail::partials_bytes(first.tensors, sizeof(typename Functor::Sum));
}

// A program may call these from both .cu and .cpp files with one functor. Each compiler's version
// is in a namespace of its own, or the linker could keep the one that cannot use the GPU.
#ifdef __CUDACC__
#define RABBET_BY_COMPILER with_gpu
#define RABBET_GPU_RUNNER detail::GpuRunner
#else
#define RABBET_BY_COMPILER without_gpu
#define RABBET_GPU_RUNNER detail::NoGpuRunner
#endif
inline namespace RABBET_BY_COMPILER {

/// The forms with one scalar, or one step counter, for each tensor: `extra` is Scalars or Steps.
template <class Functor, class Extra, detail::AnyList... Lists>
  requires(!detail::AnyList<Extra>)
void multi_tensor_apply(const Context& ctx, const Functor& functor, const Extra& extra,
                        const Lists&... lists) {
  const auto described = detail::describe_lists(detail::kApplyName, lists...);
  if constexpr (std::is_same_v<Extra, Steps>) {
    detail::check_steps(detail::kApplyName, "steps", extra.counters, described[0]);
  } else if constexpr (!std::is_same_v<Extra, detail::NoExtra>) {
    detail::check_length(detail::kApplyName, "scalars", extra.values.size(), described[0]);
  }
  if (ctx.device.is_cuda()) RABBET_GPU_RUNNER::check_usable();
  detail::for_each_batch(detail::kApplyName, described, &ctx, [&](detail::Batch batch) {
    if (ctx.device.is_cuda()) {
      RABBET_GPU_RUNNER::apply<Lists...>(functor, extra, batch, ctx.stream);
    } else {
      detail::CpuRunner::apply<Lists...>(functor, extra, batch, nullptr);
    }
  });
}

/// The plain form, with nothing but the lists.
template <class Functor, detail::AnyList... Lists>
void multi_tensor_apply(const Context& ctx, const Functor& functor, const Lists&... lists) {
  multi_tensor_apply(ctx, functor, detail::NoExtra{}, lists...);
}

/// results[i] = the combination of what the functor returns for each element of tensor i, in a
/// fixed order. `results` is on ctx.device. The functor may write its lists as well, and adds:
///
///   using Sum = ...;                          trivially copyable, and aligned to at most 16 bytes
///   static Sum identity();                    also the result for an empty tensor
///   static Sum combine(Sum, Sum);             associative and commutative, up to rounding
template <class Functor, detail::AnyList... Lists>
void multi_tensor_reduce(const Context& ctx, const Functor& functor, typename Functor::Sum* results,
                         const Lists&... lists) {
  using Sum = typename Functor::Sum;
  const auto described = detail::describe_lists(detail::kApplyName, lists...);
  if (ctx.device.is_cuda()) RABBET_GPU_RUNNER::check_usable();
  Context rest = ctx;
  auto* partials = static_cast<Sum*>(detail::take_partials(described, sizeof(Sum), results, rest));
  detail::for_each_batch(detail::kApplyName, described, &rest, [&](detail::Batch batch) {
    if (ctx.device.is_cuda()) {
      RABBET_GPU_RUNNER::reduce<Lists...>(functor, batch, partials, results, ctx.stream);
    } else {
      detail::CpuRunner::reduce<Lists...>(functor, batch, partials, results, nullptr);
    }
  });
}

}  // namespace RABBET_BY_COMPILER
#undef RABBET_BY_COMPILER
#undef RABBET_GPU_RUNNER

}  // namespace rabbet
