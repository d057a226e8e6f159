// The GPU's side of for_each.h.
#pragma once

#include "ops/sparse/block_sum.cuh"
#include "ops/sparse/for_each.h"

namespace rabbet::detail::gpu {

template <class Body>
__global__ void __launch_bounds__(kThreads, 2)
    for_each_kernel(const __grid_constant__ Body body, int64_t count, int32_t parts) {
  const auto [item, part] = divide(global_thread(), parts);
  if (item < count) body(item, part);
}

template <class Body>
void for_each(const Queue& queue, int64_t count, int32_t parts, const Body& body) {
  launch(for_each_kernel<Body>, {ceil_div(count * parts, kThreads), kThreads}, queue.stream, body,
         count, parts);
}

/// A thread block forms one piece of one sum.
template <class Body>
__global__ void __launch_bounds__(kThreads, 2)
    sum_pieces_kernel(const __grid_constant__ Body body, int64_t count, int32_t sums, double* out) {
  const int64_t stride = int64_t{gridDim.x / sums} * kThreads;
  double total = 0;
  for (int64_t item = blockIdx.x / sums * kThreads + threadIdx.x; item < count; item += stride) {
    total += body(item, blockIdx.x % sums);
  }
  sum_over_block<1>(&total);
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

template <class Body>
void sum_pieces(const Queue& queue, int64_t count, int32_t sums, int32_t pieces, const Body& body,
                double* out) {
  launch(sum_pieces_kernel<Body>, {pieces * sums, kThreads}, queue.stream, body, count, sums, out);
}

}  // namespace rabbet::detail::gpu

// Use these inside rabbet::detail::gpu.
#define RABBET_FOR_EACH(Body) template void for_each(const Queue&, int64_t, int32_t, const Body&)
#define RABBET_TOTALS(Body) \
  template void sum_pieces(const Queue&, int64_t, int32_t, int32_t, const Body&, double*)
