#include "rabbet/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>

#include "harness.h"
#include "ops/bits/index/index.h"
#include "ops/bits/search/plan.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Search);

TEST_P(Search, FindsTheNearestKeptRows) {
  for (const auto& [q, n, bytes, k] : {std::tuple<int64_t, int64_t, int64_t, int>{1, 1, 1, 3},
                                       {2, 700, 97, 5},
                                       {3, 130, 2, 4},
                                       {2, 40000, 32, 3},
                                       {7, 2111, 16, 70},
                                       {130, 300, 144, 1},
                                       {1, 1500, 12, 200},
                                       {2050, 70, 3, 2},
                                       {2050, 5, 3, 9},
                                       {9, 64, 530, 80}}) {
    const auto queries = random_integers<uint8_t>(q * bytes, 0, 255, 1);
    const auto codes = random_integers<uint8_t>(n * bytes, 0, 255);
    const auto mask = random_integers<uint8_t>(n, 0, 1);
    bits::SearchArgs args{put(queries, {q, bytes}),
                          put(codes, {n, bytes}),
                          k,
                          poisoned<int32_t>({q, k}),
                          poisoned<int64_t>({q, k}),
                          TensorView(put(mask).data, DType::kBool, {n}, device)};
    run(bits::search_workspace, bits::search, args);

    std::vector<int32_t> distances;
    std::vector<int64_t> ids;
    for (int64_t i = 0; i < q; ++i) {
      std::vector<std::pair<int32_t, int64_t>> all(k, {INT32_MAX, -1});
      for (int64_t j = 0; j < n; ++j) {
        if (mask[j] == 0) continue;
        all.emplace_back(0, j);
        for (int64_t b = 0; b < bytes; ++b) {
          all.back().first += __builtin_popcount(queries[i * bytes + b] ^ codes[j * bytes + b]);
        }
      }
      std::sort(all.begin(), all.end());
      for (int rank = 0; rank < k; ++rank) {
        distances.push_back(all[rank].first);
        ids.push_back(all[rank].second);
      }
    }
    EXPECT_EQ(get<int32_t>(args.distances), distances);
    EXPECT_EQ(get<int64_t>(args.ids), ids);
  }
}

/// The distance and id of each row that a query's mask keeps, nearest first.
std::vector<std::pair<double, int64_t>> by_tanimoto(const uint8_t* query,
                                                    const std::vector<uint8_t>& codes,
                                                    int64_t bytes, const uint8_t* mask) {
  std::vector<std::pair<double, int64_t>> rows;
  for (int64_t j = 0; j < std::ssize(codes) / bytes; ++j) {
    double differing = 0;
    double either = 0;
    for (int64_t b = 0; b < bytes; ++b) {
      differing += __builtin_popcount(query[b] ^ codes[j * bytes + b]);
      either += __builtin_popcount(query[b] | codes[j * bytes + b]);
    }
    if (mask[j] != 0) rows.emplace_back(differing / std::max(either, 1.0), j);
  }
  std::sort(rows.begin(), rows.end());
  return rows;
}

TEST_P(Search, ByTanimotoWithAMaskForEachQueryAndWithinARadius) {
  constexpr int64_t kNearest = 6;
  for (const auto& [q, n, bytes] :
       {std::tuple<int64_t, int64_t, int64_t>{2, 701, 97}, {70, 300, 1}, {9, 270, 144}}) {
    const auto queries = random_integers<uint8_t>(q * bytes, 0, 255, 1);
    const auto codes = random_integers<uint8_t>(n * bytes, 0, 255);
    const auto mask = random_integers<uint8_t>(q * n, 0, 1);
    std::vector<int64_t> nearest;
    std::vector<int64_t> offsets = {0};
    std::vector<float> distances;
    std::vector<int64_t> within;
    for (int64_t i = 0; i < q; ++i) {
      const auto rows = by_tanimoto(&queries[i * bytes], codes, bytes, &mask[i * n]);
      for (int rank = 0; rank < kNearest; ++rank) nearest.push_back(rows[rank].second);
      for (const auto& [distance, id] : rows) {
        if (distance > 0.65) break;
        distances.push_back(static_cast<float>(distance));
        within.push_back(id);
      }
      offsets.push_back(std::ssize(within));
    }

    const bits::SearchArgs args{put(queries, {q, bytes}),
                                put(codes, {n, bytes}),
                                kNearest,
                                poisoned<float>({q, kNearest}),
                                poisoned<int64_t>({q, kNearest}),
                                TensorView(put(mask).data, DType::kBool, {q, n}, device),
                                bits::Metric::kTanimoto};
    run(bits::search_workspace, bits::search, args);
    EXPECT_EQ(get<int64_t>(args.ids), nearest);

    const auto search_radius = [&](int64_t places) {
      const bits::SearchRadiusArgs radius{args.queries,
                                          args.codes,
                                          0.65,
                                          poisoned<int64_t>({q + 1}),
                                          poisoned<float>({places}),
                                          poisoned<int64_t>({places}),
                                          args.mask,
                                          args.metric};
      run(bits::search_radius_workspace, bits::search_radius, radius);
      return radius;
    };
    const bits::SearchRadiusArgs found = search_radius(offsets.back());
    EXPECT_EQ(get<int64_t>(found.offsets), offsets);
    EXPECT_EQ(get<float>(found.distances), distances);
    EXPECT_EQ(get<int64_t>(found.ids), within);
    std::fill(offsets.begin(), offsets.end() - 1, 0);
    EXPECT_EQ(get<int64_t>(search_radius(offsets.back() - 1).offsets), offsets);
  }
}

TEST_P(Search, AnIndexFindsEachRowByItself) {
  constexpr int64_t kWidth = 128;
  for (const auto& [q, n, size] :
       {std::tuple<int64_t, int64_t, int64_t>{35, 300, 100}, {3, 600, 100}, {35, 40, 1100}}) {
    const int64_t blocks = detail::ceil_div(size, kWidth);
    std::vector<float> identities(blocks * kWidth * kWidth);
    for (int64_t i = 0; i < blocks * kWidth; ++i) identities[i * kWidth + i % kWidth] = 1;
    const auto integers = random_integers<int32_t>(n * size, -99, 99);
    const TensorView vectors = put(std::vector<float>(integers.begin(), integers.end()), {n, size});
    const auto code = [&, size = size](int64_t count, bool are_queries) {
      const detail::CodeArgs args{
          "test",
          "vectors",
          TensorView(vectors.data, DType::kFloat32, {count, size}, device),
          put(std::vector<float>(size, 1)),
          put(identities, {blocks, kWidth, kWidth}),
          detail::IndexMetric::kL2,
          are_queries,
          poisoned<uint8_t>({count, blocks * kWidth / 8 * (are_queries ? 4 : 1)}),
          poisoned<float>({count, are_queries ? 4 : 2}),
          poisoned<float>({count, size})};
      run(detail::code_vectors_workspace, detail::code_vectors, args);
      return args;
    };
    const detail::CodeArgs rows = code(n, false);
    const detail::CodeArgs queries = code(q, true);
    const detail::EstimateArgs args{queries.codes,
                                    queries.terms,
                                    rows.codes,
                                    rows.terms,
                                    put(std::vector<int32_t>(q, 7)),
                                    put(std::vector<int32_t>(n, 7)),
                                    1,
                                    poisoned<float>({q, 1}),
                                    poisoned<int64_t>({q, 1})};
    run(detail::search_estimates_workspace, detail::search_estimates, args);
    std::vector<int64_t> expected(q);
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_EQ(get<int64_t>(args.rows), expected);
  }
}

TEST_P(Search, EqualCodesGiveTheFirstIds) {
  const bits::SearchArgs args{put(std::vector<int8_t>(16, 1)),
                              put(std::vector<int8_t>(size_t{16} * 30000, 2), {30000, 16}), 90,
                              poisoned<int32_t>({90}), poisoned<int64_t>({90})};
  run(bits::search_workspace, bits::search, args);
  EXPECT_EQ(get<int32_t>(args.distances), std::vector<int32_t>(90, 32));
  const auto ids = get<int64_t>(args.ids);
  for (int i = 0; i < 90; ++i) EXPECT_EQ(ids[i], i);
}

TEST_P(Search, RescoreRanksAndSkips) {
  const bits::RescoreArgs args{put(std::vector<float>{1, -2}),
                               put(std::vector<int8_t>{1, 0, 5, 1, 9, 9, 3, 0}, {4, 2}),
                               put(std::vector<int64_t>{3, -1, 0, 4, 1}),
                               4,
                               poisoned<float>({4}),
                               poisoned<int64_t>({4})};
  run(bits::rescore_workspace, bits::rescore, args);
  EXPECT_EQ(get<float>(args.scores), (std::vector<float>{3, 3, 1, -INFINITY}));
  EXPECT_EQ(get<int64_t>(args.ids), (std::vector<int64_t>{1, 3, 0, -1}));
}

TEST_P(Search, RefusesBeforeWriting) {
  bits::SearchArgs args{put(std::vector<uint8_t>(4)), put(std::vector<uint8_t>(8), {2, 4}), 2,
                        poisoned<int32_t>({2}), poisoned<int64_t>({2})};
  EXPECT_THROW(bits::search(args, context(0)), ValueError);
  args.k = 3;
  EXPECT_THROW(bits::search(args, context(1 << 16)), ValueError);
  EXPECT_EQ(get<int64_t>(args.ids), (std::vector<int64_t>{-99, -99}));
}

}  // namespace
}  // namespace rabbet::test

namespace rabbet::detail {
namespace {

SearchShape random_shape(std::mt19937& engine) {
  const auto up_to = [&](double most) {
    return std::llround(std::pow(most, std::uniform_real_distribution()(engine)));
  };
  return {up_to(1e6),
          up_to(5e11) - 1,
          up_to(1 << 21) - 1,
          static_cast<int>(up_to(2048)),
          engine() % 4 == 0 ? 4 : 16,
          static_cast<Measure>(engine() % 3)};
}

TEST(SearchPlan, TheOrderVisitsEachTileOnce) {
  for (int64_t tiles = 1; tiles < 150; ++tiles) {
    const TileOrder order = spread_order(tiles);
    std::set<int64_t> seen;
    for (int64_t i = 0, tile = 0; i < tiles; ++i, tile = order.after(tile)) {
      ASSERT_EQ(order.at(i), tile);
      seen.insert(tile);
    }
    ASSERT_EQ(std::ssize(seen), tiles);
    ASSERT_EQ(*seen.rbegin(), tiles - 1);
  }
}

void expect_within_limits(const SearchShape& shape, const GpuSearchPlan& plan) {
  const int tile_rows = plan.tile_rows;
  EXPECT_EQ(plan.order.count, ceil_div(shape.codes, tile_rows));
  EXPECT_LE(plan.seed_tiles, plan.order.count);
  EXPECT_LE(plan.rounds, GpuSearchPlan::kMostRounds);
  EXPECT_TRUE(std::is_sorted(plan.round_ends, plan.round_ends + plan.rounds));
  EXPECT_EQ(plan.round_ends[plan.rounds - 1], plan.order.count);
  const int lists = plan.workers * plan.worker_lists;
  EXPECT_LE(lists, GpuSearchPlan::kMostWorkers);
  EXPECT_LE(plan.batch_queries * lists * plan.capacity * sizeof(Key), size_t{512} << 20);
  // A list either has room again once it is cut down, or can never fill.
  const int room = plan.capacity - GpuSearchPlan::kListLanes;
  EXPECT_TRUE(room >= shape.k + (plan.capacity - shape.k) / 4 ||
              room >= ceil_div(plan.order.count, plan.workers) * tile_rows);
  if (plan.scan != GpuScan::kHopper) return;
  EXPECT_LE(plan.layout.shared_bytes, ScanLayout::kMaxSharedBytes);
  EXPECT_EQ(plan.layout.queries_offset % 1024 + plan.layout.states_offset % 16, 0);
  // Otherwise the ring would wait for a stage that is never freed.
  const int digits = shape.measure == Measure::kEstimate ? Estimate::kDigits : 1;
  const bool holds_tile = plan.group_queries * digits > 2 * ScanLayout::kStepQueries;
  EXPECT_GE(plan.layout.stages, holds_tile ? ceil_div(shape.bytes, ScanLayout::kBlockBytes) : 2);
}

TEST(SearchPlan, GpuPlansKeepTheirLimits) {
  std::mt19937 engine(0);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 5000 && !HasFailure(); ++i) {
    const SearchShape shape = random_shape(engine);
    const DeviceCaps caps{.cuda = true, .hopper = i % 4 != 0, .sm_count = i % 3 == 0 ? 7 : 132};
    expect_within_limits(shape, plan_gpu_search(shape, caps));
  }
}

TEST(SearchPlan, EachKindOfShapeGetsItsScan) {
  const auto scan = [](const SearchShape& shape, bool hopper) {
    return plan_gpu_search(shape, {.cuda = true, .hopper = hopper, .sm_count = 132}).scan;
  };
  constexpr int64_t kMany = 5'000'000;
  EXPECT_EQ(scan({500, kMany, 96, 10}, true), GpuScan::kHopper);
  EXPECT_EQ(scan({500, kMany, 96, 10}, false), GpuScan::kHeld);
  EXPECT_EQ(scan({500, kMany, 192, 10}, false), GpuScan::kStaged);
  EXPECT_EQ(scan({500, 1000, 96, 10}, false), GpuScan::kDirect);
  EXPECT_EQ(scan({2, kMany, 97, 10, 1}, true), GpuScan::kDirect);
  EXPECT_EQ(scan({2, kMany, 8, 10, 8}, true), GpuScan::kShortRows);
  EXPECT_TRUE(FewCodes::suits({kMany, 1000, 96, 10}));
  EXPECT_FALSE(FewCodes::suits({100, 1000, 96, 10}));
  EXPECT_FALSE(FewCodes::suits({kMany, 1000, 96, FewCodes::kMostNeighbors + 1}));
  EXPECT_FALSE(FewCodes::suits({kMany, (1 << FewCodes::kIdBits) + 1, 1, 1}));
}

TEST(SearchPlan, CpuPlansKeepTheirLimits) {
  std::mt19937 engine(0);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 5000; ++i) {
    const SearchShape shape = random_shape(engine);
    const CpuSearchPlan plan = plan_cpu_search(shape, 1 + i % 70);
    ASSERT_LE(plan.group_queries * planes_of(shape.measure), CpuSearchPlan::kMostGroupQueries);
    ASSERT_GE(plan.workers * plan.worker_rows, shape.codes);
    ASSERT_GT(plan.capacity, std::min<int64_t>(shape.k, plan.worker_rows));
    ASSERT_LE(plan.workers * ceil_div(plan.batch_queries, plan.group_queries), 1 + i % 70);
  }
}

}  // namespace
}  // namespace rabbet::detail
