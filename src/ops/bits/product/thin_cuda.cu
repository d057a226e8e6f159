// The 1-bit product of a few codes and a great many, on any GPU. The tensor cores would need the
// many staged in rows of 16 bytes, counted in a pass of their own, and cut into tiles that are
// nearly empty. Here a team of lanes reads one of the many where it lies, once, and counts the bits
// in which it differs from each of the few.
#include "cuda/pieces.cuh"
#include "cuda/scalar.cuh"
#include "ops/bits/product/kernels.h"
#include "product/row_sums.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// The 16 bytes of a row from `byte` on, with zeros past its end.
__device__ __forceinline__ uint4 load_piece(const Rows& rows, int64_t row, int byte) {
  const char* piece = rows.row(row) + byte;
  const int left = static_cast<int>(rows.length) - byte;
  if (left >= 16 && is_aligned(piece, 16)) return load_aligned(piece);
  const char* end = rows.row(rows.count - 1) + rows.length;
  if (piece + smaller(left, 16) + kSkewedOverrun > end) return load_exactly(piece, left);
  const uint4 words = load_skewed(piece, skew_of(piece), left);
  // The shift stops at 32, so the mask is all ones for a word that lies wholly inside the row.
  const auto mask = [&](int word) {
    return __funnelshift_lc(~0U, 0, 8 * larger(left - 4 * word, 0));
  };
  return {words.x & mask(0), words.y & mask(1), words.z & mask(2), words.w & mask(3)};
}

template <class Epilogue>
__global__ void __launch_bounds__(kThreads)
    thin_kernel(Rows few, Rows many, Rows out, Epilogue epilogue, bool a_is_few, int team) {
  const int64_t index = global_thread() >> (__ffs(team) - 1);
  const int member = threadIdx.x & (team - 1);
  const int length = index < many.count ? static_cast<int>(many.length) : 0;
  int32_t distances[kMostThinRows] = {};
  for (int byte = 16 * member; byte < length; byte += 16 * team) {
    const uint4 x = load_piece(many, index, byte);
#pragma unroll
    for (int i = 0; i < kMostThinRows; ++i) {
      if (i >= few.count) break;
      const uint4 y = load_piece(few, i, byte);
      distances[i] += __popc(x.x ^ y.x) + __popc(x.y ^ y.y) + __popc(x.z ^ y.z) + __popc(x.w ^ y.w);
    }
  }
#pragma unroll
  for (int i = 0; i < kMostThinRows; ++i) {
    if (i >= few.count) break;
    const int32_t distance = sum_over_team(distances[i], team);
    if (member != 0 || index >= many.count) continue;
    const int64_t m = a_is_few ? i : index;
    const int64_t n = a_is_few ? index : i;
    visit_on_device(typename Epilogue::Outputs(), out.dtype, [&]<class Out>(Out) {
      out.row<Out>(m)[n] =
          epilogue.template apply<Out>(distance, epilogue.row(m), epilogue.column(n));
    });
  }
}

}  // namespace

void thin_bit_product(const Product& product, const BitEpilogue& epilogue, const Queue& queue) {
  const bool a_is_few = product.a.count <= kMostThinRows;
  const Rows& many = a_is_few ? product.b : product.a;
  const int team = team_for_rows(many.length);
  const auto run = [&]<class Epilogue>(const Epilogue& chosen) {
    launch(thin_kernel<Epilogue>, {ceil_div(many.count * team, kThreads), kThreads}, queue.stream,
           a_is_few ? product.a : product.b, many, product.out, chosen, a_is_few, team);
  };
  const auto* scaled = std::get_if<ScaledDotEpilogue>(&epilogue);
  scaled != nullptr ? run(*scaled) : run(std::get<DistanceEpilogue>(epilogue));
}

}  // namespace rabbet::detail::gpu
