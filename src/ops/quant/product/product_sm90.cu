// The int8 product on Hopper.
#include "cuda/scalar.cuh"
#include "ops/quant/product/kernels.h"
#include "product/sm90.cuh"

namespace rabbet::detail::sm90 {
namespace {

struct Int8Mma : IntegerMma {
  static constexpr char kWgmma[] = "k32.s32.s8.s8";
};

constexpr int kThreads = 256;

/// prepared_a[c * m + row] = that row of a, as far to the right as the rows of class c are from a
/// multiple of 16 bytes. A thread writes 16 bytes.
__global__ void __launch_bounds__(kThreads) shift_copies_kernel(Rows a, Rows copies, int pitch) {
  gpu::follow_previous_kernel();
  const auto [row, piece] = gpu::divide(gpu::global_thread(), copies.length / 16);
  if (row >= copies.count) return;
  const auto [row_class, m] = gpu::divide(row, a.count);
  const int first = 16 * piece - row_class * pitch % 16;
  Pack<char, 16> bytes;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    bytes.values[i] = first + i >= 0 && first + i < a.length ? a.row(m)[first + i] : 0;
  }
  copies.row<Pack<char, 16>>(row)[piece] = bytes;
}

void shift_copies(const Product& product, const Queue& queue) {
  const Rows& copies = product.prepared_a;
  gpu::launch(
      shift_copies_kernel,
      gpu::starting_early({ceil_div(copies.count * copies.length / 16, kThreads), kThreads}, queue),
      queue.stream, product.a, copies, static_cast<int>(product.b.pitch_bytes % 16));
}

}  // namespace

void int8_product(const Product& product, const AnyScheduler& scheduler,
                  const Int8Epilogue& epilogue, const Queue& queue) {
  if (product.plan.hopper.classes > 1) shift_copies(product, queue);
  std::visit(
      [&](const auto& tiles) {
        run_product<Int8Mma, kInt8Traits>(product, tiles, NoHook{}, epilogue, queue);
      },
      scheduler);
}

}  // namespace rabbet::detail::sm90
