// pack and unpack on the GPU. Along rows a thread owns one byte of bits, and moves its eight
// elements in wide accesses where the rows allow. Along columns it owns four bytes of one column,
// so that neighbouring threads read neighbouring elements.
#include "cuda/scalar.cuh"
#include "ops/bits/product/kernels.h"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// Takes bits in the order of their elements, and puts each byte's into the wanted order.
__device__ uint32_t in_order(uint32_t bits, bool big_endian) {
  return big_endian ? __byte_perm(__brev(bits), 0, 0x0123) : bits;
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) pack_rows_kernel(PackProblem problem) {
  using Eight = Pack<Bits, 8>;
  const auto [row, byte] = divide(global_thread(), problem.out.length);
  if (row >= problem.out.count) return;
  const Bits* x = problem.x.row<Bits>(row) + 8 * byte;
  const int count = smaller(problem.x.length - 8 * byte, 8);
  Eight values = {};
  if (count == 8 && is_aligned(x, alignof(Eight))) {
    values = *reinterpret_cast<const Eight*>(x);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) values.values[i] = x[i];
    }
  }
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) bits |= uint32_t{problem.rule.positive(values.values[i])} << i;
  problem.out.row<uint8_t>(row)[byte] = in_order(bits & ((1 << count) - 1), problem.big_endian);
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) pack_columns_kernel(PackProblem problem) {
  const auto [word, column] = divide(global_thread(), problem.x.length);
  const int count = smaller(problem.x.count - 32 * word, 32);
  if (count <= 0) return;
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    // Past the end the last row is read again. A branch would keep the loads from starting
    // together.
    const Bits value = problem.x.row<Bits>(32 * word + smaller(i, count - 1))[column];
    bits |= uint32_t{problem.rule.positive(value)} << i;
  }
  bits = in_order(bits & (0xffffffff >> (32 - count)), problem.big_endian);
  uint8_t* out = problem.out.row<uint8_t>(column) + 4 * word;
  if (count > 24 && is_aligned(out, 4)) {
    *reinterpret_cast<uint32_t*>(out) = bits;
  } else {
    for (int byte = 0; 8 * byte < count; ++byte) out[byte] = bits >> 8 * byte;
  }
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) unpack_kernel(UnpackProblem problem) {
  using Eight = Pack<Bits, 8>;
  const auto [row, byte] = divide(global_thread(), problem.packed.length);
  if (row >= problem.packed.count) return;
  const uint32_t bits = in_order(problem.packed.row<uint8_t>(row)[byte], problem.big_endian);
  Eight values;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values.values[i] = bits >> i & 1 ? problem.plus_one : problem.minus_one;
  Bits* out = problem.out.row<Bits>(row) + 8 * byte;
  const int count = smaller(problem.out.length - 8 * byte, 8);
  if (count == 8 && is_aligned(out, alignof(Eight))) {
    *reinterpret_cast<Eight*>(out) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) out[i] = values.values[i];
  }
}

Grid grid_for(int64_t threads) { return {ceil_div(threads, kThreads), kThreads}; }

}  // namespace

void pack(const PackProblem& problem, const Queue& queue) {
  const Rows& out = problem.out;
  visit_size(size_of(problem.x.dtype), [&]<class Bits>(Bits) {
    if (problem.transposed) {
      launch(pack_columns_kernel<Bits>, grid_for(out.count * ceil_div(out.length, 4)), queue.stream,
             problem);
    } else {
      launch(pack_rows_kernel<Bits>, grid_for(out.count * out.length), queue.stream, problem);
    }
  });
}

void unpack(const UnpackProblem& problem, const Queue& queue) {
  visit_size(size_of(problem.out.dtype), [&]<class Bits>(Bits) {
    launch(unpack_kernel<Bits>, grid_for(problem.packed.count * problem.packed.length),
           queue.stream, problem);
  });
}

}  // namespace rabbet::detail::gpu
