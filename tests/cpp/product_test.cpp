// The int8 and 1-bit families.
#include <bit>
#include <cmath>

#include "harness.h"
#include "product/portable_plan.h"
#include "rabbet/bits.h"
#include "rabbet/quant.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Quant, /*with_every_isa=*/true);
RABBET_SUITE(Bits);

struct Shape {
  int64_t m;
  int64_t n;
  int64_t k;
};
constexpr Shape kShapes[] = {{1, 1, 1}, {3, 70, 97},    {2, 203, 100},
                             {5, 3, 0}, {17, 33, 1100}, {135, 264, 144}};

/// out[m, n] = the sum over k of term(m, n, k).
template <class Out, class Term>
std::vector<Out> sums(Shape shape, const Term& term) {
  std::vector<Out> out;
  for (int64_t i = 0; i < shape.m * shape.n; ++i) {
    int32_t sum = 0;
    for (int64_t k = 0; k < shape.k; ++k)
      sum += term(i / shape.n * shape.k + k, i % shape.n * shape.k + k);
    out.push_back(static_cast<Out>(sum));
  }
  return out;
}

TEST_P(Quant, ProductsAreExact) {
  for (const auto [m, n, k] : kShapes) {
    const auto a = random_integers<int8_t>(m * k, -128, 127);
    const auto b = random_integers<int8_t>(n * k, -128, 127, 1);
    const TensorView a_view = put(a, {m, k});
    const TensorView b_view = put(b, {n, k}).transposed();
    const TensorView exact = poisoned<int32_t>({m, n});
    run(quant::int_mm_workspace, quant::int_mm, {a_view, b_view, exact});
    EXPECT_EQ(get<int32_t>(exact),
              sums<int32_t>({m, n, k}, [&](auto i, auto j) { return a[i] * b[j]; }));

    const auto scales = random_integers<float>(m, 1, 9);
    const auto bias = random_integers<float>(n, -9, 9);
    const TensorView scaled = poisoned<float>({m, n});
    run(quant::scaled_mm_workspace, quant::scaled_mm,
        {a_view, b_view, put(scales), 0.1F, scaled, put(bias), quant::ZeroPoint(5)});
    auto expected = sums<float>({m, n, k}, [&](auto i, auto j) { return (a[i] - 5) * b[j]; });
    for (int64_t i = 0; i < m * n; ++i) {
      expected[i] = std::fma(scales[i / n], 0.1F * expected[i], bias[i % n]);
    }
    EXPECT_EQ(get<float>(scaled), expected);
  }
}

TEST_P(Quant, TheMostNegativeBytesRoundToEitherHalfFloat) {
  // The sum is 2^21, which float16 holds only after scaling.
  constexpr int64_t kK = 128;
  for (const int64_t m : {1, 20}) {
    const TensorView a = put(std::vector<int8_t>(m * kK, -128), {m, kK});
    const TensorView b = put(std::vector<int8_t>(3 * kK, -128), {3, kK}).transposed();
    const TensorView scales = put(std::vector<float>{-0x1p-21F, 0x1p-45F, 1});
    const auto check = [&](const TensorView& out, const std::vector<uint16_t>& bits) {
      run(quant::scaled_mm_workspace, quant::scaled_mm, {a, b, 1.0F, scales, out});
      const auto all = get<uint16_t>(out);
      EXPECT_EQ(std::vector(all.end() - 3, all.end()), bits);
    };
    check(poisoned<Float16>({m, 3}), {0xbc00, 0x0001, 0x7c00});
    check(poisoned<BFloat16>({m, 3}), {0xbf80, 0x3380, 0x4a00});
  }
}

TEST_P(Quant, EveryWayOfSharingTheWorkGivesTheSameSums) {
  const int before = num_threads();
  // These have narrow tasks, rows that each thread widens, and rows that the team widens.
  for (const auto [m, n, k] : {Shape{3, 203, 4100}, {37, 100, 1100}, {20, 70, 17'000}}) {
    const TensorView a = put(random_integers<int8_t>(m * k, -128, 127), {m, k});
    const TensorView b = put(random_integers<int8_t>(n * k, -128, 127, 1), {n, k}).transposed();
    const auto product_on = [&, shape = Dims{m, n}](int threads) {
      set_num_threads(threads);
      const TensorView out = poisoned<int32_t>(shape);
      run(quant::int_mm_workspace, quant::int_mm, {a, b, out});
      return get<int32_t>(out);
    };
    EXPECT_EQ(product_on(5), product_on(1));
  }
  set_num_threads(before);
}

TEST_P(Quant, ABlockReusesItsStagesAndStagingAcrossTiles) {
  constexpr Shape kShape{260, 64 * 90, 272};
  const TensorView a = put(std::vector<int8_t>(kShape.m * kShape.k, 2), {kShape.m, kShape.k});
  const TensorView b = put(std::vector<int8_t>(kShape.n * kShape.k, -3), {kShape.n, kShape.k});
  for (const detail::HopperTiles tiles : {detail::HopperTiles{2, 64, 2, 1, 112 * 1024},
                                          {1, 48, 1, 2},
                                          {1, 192, 1, 1},
                                          {2, 128, 1, 1, 200 * 1024, 2}}) {
    const TensorView out = poisoned<int32_t>({kShape.m, kShape.n});
    detail::force_hopper_tiles(&tiles);
    run(quant::int_mm_workspace, quant::int_mm, {a, b.transposed(), out});
    detail::force_hopper_tiles(nullptr);
    EXPECT_EQ(get<int32_t>(out), std::vector<int32_t>(out.numel(), -6 * kShape.k));
  }
}

TEST_P(Quant, EveryPortableTileReusesItsStagesAndSplitsK) {
  constexpr Shape kShape{35, 48, 3300};
  const auto a = random_integers<int8_t>(kShape.m * kShape.k, -128, 127);
  const auto b = random_integers<int8_t>(kShape.n * kShape.k, -128, 127, 1);
  const auto expected = sums<int32_t>(kShape, [&](auto i, auto j) { return a[i] * b[j]; });
  std::vector<int8_t> row_major(b.size());
  for (int64_t i = 0; i < std::ssize(b); ++i)
    row_major[i % kShape.k * kShape.n + i / kShape.k] = b[i];
  const TensorView a_view = put(a, {kShape.m, kShape.k});
  const TensorView layouts[] = {put(b, {kShape.n, kShape.k}).transposed(),
                                put(row_major, {kShape.k, kShape.n})};
  for (int tile = 0; tile < detail::kPortableTileCount; ++tile) {
    const bool wants_row_major = (detail::kPortableTiles[tile].uses & detail::kRowMajorB) != 0;
    for (const int splits : {1, 3}) {
      const TensorView out = poisoned<int32_t>({kShape.m, kShape.n});
      detail::force_portable_tile(tile, splits);
      run(quant::int_mm_workspace, quant::int_mm, {a_view, layouts[wants_row_major ? 1 : 0], out});
      detail::force_portable_tile(-1, 1);
      EXPECT_EQ(get<int32_t>(out), expected) << tile;
    }
  }
}

TEST_P(Quant, Float8HoldsSmallIntegersExactly) {
  for (const auto [m, n, k] : kShapes) {
    const auto a = random_integers<float>(m * k, -3, 3);
    const auto b = random_integers<float>(n * k, -3, 3, 1);
    const auto quantized = [&](const std::vector<float>& values, const Dims& shape) {
      const TensorView q = poisoned<Float8E4M3FN>(shape);
      run(quant::quantize_static_workspace, quant::quantize_static, {put(values, shape), 0.5F, q});
      return q;
    };
    const TensorView out = poisoned<float>({m, n});
    run(quant::scaled_mm_workspace, quant::scaled_mm,
        {quantized(a, {m, k}), quantized(b, {n, k}).transposed(), 0.5F, 0.5F, out});
    EXPECT_EQ(get<float>(out), sums<float>({m, n, k}, [&](auto i, auto j) {
                return static_cast<int>(a[i] * b[j]);
              }));
  }
}

std::vector<Float8E4M3FN> as_float8(const std::vector<int8_t>& values) {
  std::vector<Float8E4M3FN> result;
  result.reserve(values.size());
  for (const int8_t value : values) result.emplace_back(static_cast<float>(value));
  return result;
}

TEST_P(Quant, BlockScalesWeighEachBlockOfK) {
  for (const auto [m, n, k] : {Shape{1, 130, 200}, {70, 129, 144}, {5, 8, 4400}}) {
    const int64_t blocks = (k + 127) / 128;
    const int64_t across = (n + 127) / 128;
    const auto a = random_integers<int8_t>(m * k, -3, 3);
    const auto b = random_integers<int8_t>(n * k, -3, 3, 1);
    const auto scale_a = random_integers<float>(m * blocks, 1, 9);
    const auto scale_b = random_integers<float>(across * blocks, 1, 9, 1);
    const TensorView out = poisoned<float>({m, n});
    run(quant::scaled_mm_workspace, quant::scaled_mm,
        {put(as_float8(a), {m, k}), put(as_float8(b), {n, k}).transposed(),
         put(scale_a, {m, blocks}), put(scale_b, {across, blocks}).transposed(), out});
    EXPECT_EQ(get<float>(out), sums<float>({m, n, k}, [&](auto i, auto j) {
                const float scale = scale_a[i / k * blocks + i % k / 128] *
                                    scale_b[j / k / 128 * blocks + j % k / 128];
                return a[i] * b[j] * static_cast<int>(scale);
              }));
  }
}

TEST_P(Quant, EachGroupHasItsOwnWeights) {
  constexpr int64_t kM = 220;
  constexpr int64_t kN = 24;
  constexpr int64_t kK = 144;
  const std::vector<int32_t> offsets = {-5, 3, 1, 150, 213};
  const int64_t groups = std::ssize(offsets);
  const auto a = random_integers<int8_t>(kM * kK, -3, 3);
  const auto b = random_integers<int8_t>(groups * kN * kK, -3, 3, 1);
  const auto expected = sums<float>({kM, kN, kK}, [&](auto i, auto j) {
    const int64_t row = i / kK;
    const int group = row < 3 ? 1 : row < 150 ? 3 : 4;
    return row < 213 ? a[i] * b[group * kN * kK + j] * (group + 1) : 0;
  });
  const auto check = [&](const TensorView& a_view, TensorView b_view, int64_t blocks,
                         const Dims& scale_shape) {
    std::vector<float> scale_b(TensorView(nullptr, DType::kInt8, scale_shape).numel());
    for (int64_t i = 0; i < std::ssize(scale_b); ++i) {
      const int64_t group = i * groups / std::ssize(scale_b);
      scale_b[i] = static_cast<float>(group + 1);
    }
    b_view.strides = {kN * kK, 1, kK};
    const TensorView out = poisoned<float>({kM, kN});
    run(quant::grouped_scaled_mm_workspace, quant::grouped_scaled_mm,
        {a_view, b_view, put(std::vector<float>(kM * blocks, 1), {kM, blocks}),
         put(scale_b, scale_shape), put(offsets), out});
    EXPECT_EQ(get<float>(out), expected);
  };
  check(put(a, {kM, kK}), put(b, {groups, kK, kN}), 1, {groups, kN});
  check(put(as_float8(a), {kM, kK}), put(as_float8(b), {groups, kK, kN}), 2, {groups, 2, 1});
}

TEST_P(Quant, QuantizersRoundTiesToEven) {
  for (const int64_t k : {5, 4100}) {
    std::vector<float> x = {127, 0.5, 1.5, 2.5, -2.5};
    std::vector<int8_t> expected = {127, 0, 2, 2, -2};
    x.resize(k);
    expected.resize(k);
    const TensorView q = poisoned<int8_t>({1, k});
    const TensorView scale = poisoned<float>({1, 1});
    run(quant::quantize_workspace, quant::quantize, {put(x, {1, k}), q, scale});
    EXPECT_EQ(get<int8_t>(q), expected);
    EXPECT_EQ(get<float>(scale)[0], 1);
  }

  const TensorView x = put(std::vector<float>{-1, 0, 254});
  const TensorView q = poisoned<int8_t>({3});
  const TensorView zero_point = poisoned<int32_t>({1});
  run(quant::quantize_workspace, quant::quantize, {x, q, poisoned<float>({1}), zero_point});
  EXPECT_EQ(get<int8_t>(q), (std::vector<int8_t>{-128, -127, 127}));
  EXPECT_EQ(get<int32_t>(zero_point)[0], -127);
  run(quant::quantize_static_workspace, quant::quantize_static,
      {x, 0.5F, q, quant::ZeroPoint(-28)});
  EXPECT_EQ(get<int8_t>(q), (std::vector<int8_t>{-30, -28, 127}));
}

TEST_P(Bits, DistancesAndDotProductsOfCodes) {
  for (const auto [m, n, bytes] : kShapes) {
    const auto a = random_integers<uint8_t>(m * bytes, 0, 255);
    const auto b = random_integers<uint8_t>(n * bytes, 0, 255, 1);
    const auto differing = [&](auto i, auto j) { return std::popcount<uint8_t>(a[i] ^ b[j]); };
    const TensorView distances = poisoned<int32_t>({m, n});
    const TensorView dots = poisoned<int16_t>({m, n});
    run(bits::hamming_workspace, bits::hamming,
        {put(a, {m, bytes}), put(b, {n, bytes}), distances});
    run(bits::matmul_packed_workspace, bits::matmul_packed,
        {put(a, {m, bytes}), put(b, {n, bytes}), 8 * bytes, dots});
    EXPECT_EQ(get<int32_t>(distances), sums<int32_t>({m, n, bytes}, differing));
    EXPECT_EQ(get<int16_t>(dots), sums<int16_t>({m, n, bytes}, [&](auto i, auto j) {
                return 8 - 2 * differing(i, j);
              }));
  }
}

TEST_P(Bits, ScalesAndThresholds) {
  for (const auto [m, n, bytes] : kShapes) {
    const auto a = random_integers<uint8_t>(m * bytes, 0, 255);
    const auto b = random_integers<uint8_t>(n * bytes, 0, 255, 1);
    const auto dots = sums<int32_t>(
        {m, n, bytes}, [&](auto i, auto j) { return 8 - 2 * std::popcount<uint8_t>(a[i] ^ b[j]); });
    const auto scale = random_integers<float>(n, -9, 9);
    const auto threshold = random_integers<int32_t>(n, -9, 9);
    const int64_t pitch = (n + 7) / 8;
    std::vector<float> scaled(m * n);
    std::vector<uint8_t> packed(m * pitch);
    for (int64_t i = 0; i < m * n; ++i) {
      const int64_t column = i % n;
      scaled[i] = scale[column] * static_cast<float>(dots[i] + 1);
      if (dots[i] >= threshold[column]) packed[i / n * pitch + column / 8] |= 128 >> column % 8;
    }

    bits::MatmulPackedArgs args{put(a, {m, bytes}),      put(b, {n, bytes}), 8 * bytes,
                                poisoned<float>({m, n}), put(scale),         put(scale)};
    run(bits::matmul_packed_workspace, bits::matmul_packed, args);
    EXPECT_EQ(get<float>(args.out), scaled);
    args = {args.a, args.b, args.k, poisoned<uint8_t>({m, pitch}), {}, {}, put(threshold)};
    run(bits::matmul_packed_workspace, bits::matmul_packed, args);
    EXPECT_EQ(get<uint8_t>(args.out), packed);
  }
}

TEST_P(Bits, MatmulOfSignsInBothLayouts) {
  for (const auto [m, n, k] : kShapes) {
    const auto a = random_integers<float>(m * k, -2, 2);
    const auto b = random_integers<float>(n * k, -2, 2, 1);
    std::vector<float> b_by_rows(n * k);
    for (int64_t i = 0; i < n * k; ++i) b_by_rows[i % k * n + i / k] = b[i];
    for (const TensorView& b_view : {put(b, {n, k}).transposed(), put(b_by_rows, {k, n})}) {
      const TensorView out = poisoned<float>({m, n});
      run(bits::matmul_workspace, bits::matmul, {put(a, {m, k}), b_view, out});
      EXPECT_EQ(get<float>(out), sums<float>({m, n, k}, [&](auto i, auto j) {
                  return (a[i] > 0) == (b[j] > 0) ? 1 : -1;
                }));
    }
  }
}

TEST_P(Bits, UnpackUndoesPack) {
  const std::vector<int16_t> signs = {1, -1, 1, 1, -1, -1, -1, -1, 1, -1};
  const TensorView packed = poisoned<uint8_t>({2});
  const TensorView unpacked = poisoned<int16_t>({10});
  run(bits::pack_workspace, bits::pack, {put(signs), packed});
  run(bits::unpack_workspace, bits::unpack, {packed, unpacked});
  EXPECT_EQ(get<uint8_t>(packed), (std::vector<uint8_t>{176, 128}));
  EXPECT_EQ(get<int16_t>(unpacked), signs);
  EXPECT_THROW(bits::unpack({packed, poisoned<int16_t>({17})}, context(0)), ValueError);
}

}  // namespace
}  // namespace rabbet::test
