#include "rabbet/sparse.h"

#include "harness.h"

namespace rabbet::test {
namespace {

RABBET_SUITE(Sparse);

TEST_P(Sparse, EveryOperatorAgreesWithADenseSum) {
  // Rows that a thread, a warp, a block and several blocks sort; the last has many repeats too.
  for (const auto& [n, rows, cols] : {std::tuple<int64_t, int64_t, int64_t>{0, 2, 3},
                                      {90, 40, 9},
                                      {900, 9, 40},
                                      {2000, 3, 70},
                                      {15000, 1, 2}}) {
    const auto row_of = random_integers<int64_t>(n, -1, static_cast<int>(rows));
    const auto col_of = random_integers<int32_t>(n, 0, static_cast<int>(cols) - 1, 1);
    const auto values = random_integers<float>(n * 6, -9, 9);
    std::vector<float> dense(rows * 2 * cols * 3);
    std::vector<float> transposed(dense.size());
    std::vector<float> row_sums(rows * 2);
    for (int64_t i = 0; i < n * 6; ++i) {
      if (row_of[i / 6] < 0 || row_of[i / 6] == rows) continue;
      const int64_t r = row_of[i / 6] * 2 + i / 3 % 2;
      const int64_t c = col_of[i / 6] * 3 + i % 3;
      dense[r * cols * 3 + c] += values[i];
      transposed[c * rows * 2 + r] += values[i];
      row_sums[r] += values[i];
    }
    const auto room = [this, count = n](sparse::Grid grid, int64_t height, int64_t width) {
      return sparse::BsrView{grid, poisoned<int32_t>({grid.rows + 1}), poisoned<int32_t>({count}),
                             poisoned<float>({count, height, width})};
    };
    const auto to_dense = [&](const sparse::BsrView& matrix, const Dims& shape) {
      const TensorView out = poisoned<float>(shape);
      run(sparse::to_dense_workspace, sparse::to_dense, {matrix, out});
      return get<float>(out);
    };

    const sparse::Triplets triplets{put(row_of), put(col_of)};
    const TensorView blocks = put(values, {n, 2, 3});
    const sparse::BsrView matrix = room({rows, cols}, 2, 3);
    run(sparse::from_triplets_workspace, sparse::from_triplets, {triplets, blocks, matrix});
    EXPECT_EQ(to_dense(matrix, {rows * 2, cols * 3}), dense);

    const sparse::BsrView planned = room({rows, cols}, 2, 3);
    const sparse::SummationMap map{poisoned<int32_t>({n + 1}), poisoned<int32_t>({n})};
    run(sparse::plan_workspace, sparse::plan,
        {triplets, {planned.grid, planned.offsets, planned.columns}, map});
    run(sparse::assemble_workspace, sparse::assemble,
        {planned.offsets, map, blocks, planned.values.value_or(TensorView())});
    EXPECT_EQ(to_dense(planned, {rows * 2, cols * 3}), dense);

    const sparse::BsrView flipped = room({cols, rows}, 3, 2);
    run(sparse::transpose_workspace, sparse::transpose, {matrix, flipped});
    EXPECT_EQ(to_dense(flipped, {cols * 3, rows * 2}), transposed);

    const TensorView product = poisoned<float>({rows * 2});
    run(sparse::multiply_workspace, sparse::multiply,
        {matrix, put(std::vector<float>(cols * 3, 1)), product});
    EXPECT_EQ(get<float>(product), row_sums);
  }
}

TEST_P(Sparse, ScratchIsAtMost29BytesATripletAnd5ARow) {
  for (const auto& [n, rows] : {std::pair<int64_t, int64_t>{1 << 20, 1}, {1, 1 << 20}}) {
    const TensorView index = poisoned<int32_t>({n});
    const sparse::BsrView out{{rows, rows}, poisoned<int32_t>({rows + 1}), poisoned<int32_t>({n})};
    EXPECT_LE(sparse::from_triplets_workspace({{index, index}, {}, out}), 29 * n + 5 * rows + 8192);
  }
}

TEST_P(Sparse, ReportsTheFirstRealTripletPastTheGrid) {
  const TensorView index = put(std::vector<int32_t>{1, -1, 2, 3});
  const TensorView verdict = poisoned<int32_t>({});
  const sparse::BsrView out{{2, 2}, poisoned<int32_t>({3}), poisoned<int32_t>({4})};
  for (const int64_t count : {2, 4}) {
    run(sparse::from_triplets_workspace, sparse::from_triplets,
        {{index, index, put(std::vector{count}), {}, verdict}, {}, out});
    EXPECT_EQ(get<int32_t>(verdict)[0], count == 2 ? -1 : 2);
    EXPECT_EQ(get<int32_t>(out.offsets), (std::vector<int32_t>{0, 0, 1}));
  }
}

}  // namespace
}  // namespace rabbet::test
