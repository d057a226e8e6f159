#include "ops/foreach/functions.h"

namespace rabbet::detail::gpu {
namespace {

/// What one call takes and returns, in registers: four floats or two doubles.
template <class C>
using Values = Pack<C, 16 / sizeof(C)>;

// These two are called, not inlined. A thread has several packs in flight, and a copy of every
// function for each of them would take minutes to compile.

template <class C>
__device__ __noinline__ Values<C> unary_values(Function function, Values<C> x) {
  return elementary::map_unary<C>(function, [&](auto f) {
#pragma unroll
    for (C& value : x.values) value = f(value);
    return x;
  });
}

template <class C>
__device__ __noinline__ Values<C> binary_values(Function function, Values<C> x, Values<C> y) {
  return elementary::map_binary<C>(function, [&](auto f) {
#pragma unroll
    for (size_t i = 0; i < sizeof(x) / sizeof(C); ++i) x.values[i] = f(x.values[i], y.values[i]);
    return x;
  });
}

template <class C>
struct CalledRuns {
  static constexpr int kStep = sizeof(Values<C>) / sizeof(C);

  template <class Count>
  RABBET_HOST_DEVICE static void unary(Function function, Count, C* x) {
    static_assert(Count::value % kStep == 0);
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int at = 0; at < Count::value; at += kStep) {
      put(x + at, unary_values(function, take(x, at)));
    }
#endif
  }

  /// y is a number, or points to one for each element.
  template <class Count, class Other>
  RABBET_HOST_DEVICE static void binary(Function function, Count, C* x, Other y) {
    static_assert(Count::value % kStep == 0);
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int at = 0; at < Count::value; at += kStep) {
      put(x + at, binary_values(function, take(x, at), take(y, at)));
    }
#endif
  }

 private:
  template <class From>
  __device__ __forceinline__ static Values<C> take(From from, int at) {
    Values<C> taken;
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      if constexpr (std::is_pointer_v<From>) {
        taken.values[i] = from[at + i];
      } else {
        taken.values[i] = from;
      }
    }
    return taken;
  }

  __device__ __forceinline__ static void put(C* to, Values<C> from) {
#pragma unroll
    for (int i = 0; i < kStep; ++i) to[i] = from.values[i];
  }
};

}  // namespace

void apply_function(const ListProblem& problem, const TypedBatch& batch, const Queue& queue) {
  elementary::apply_function_with<GpuRunner, CalledRuns>(problem, batch, queue.stream);
}

}  // namespace rabbet::detail::gpu
