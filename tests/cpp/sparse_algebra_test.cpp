// Sums, products, multigrid and the unsymmetric solvers, on tridiagonal matrices.
#include "rabbet/sparse_algebra.h"

#include "harness.h"
#include "rabbet/multigrid.h"

namespace rabbet::test {
namespace {

using Doubles = std::vector<double>;
using Indices = std::vector<int32_t>;

class Bands : public OnEveryPath {
 protected:
  /// Each of its blocks is a number times identity.
  sparse::BsrView tridiagonal(int32_t size, const Doubles& band, int64_t side = 1) {
    Indices offsets{0};
    Indices columns;
    Doubles values;
    for (int32_t row = 0; row < size; ++row) {
      for (int32_t column = std::max(row - 1, 0); column < std::min(row + 2, size); ++column) {
        columns.push_back(column);
        for (int64_t i = 0; i < side * side; ++i) {
          values.push_back(i % (side + 1) == 0 ? band[column - row + 1] : 0);
        }
      }
      offsets.push_back(static_cast<int32_t>(columns.size()));
    }
    return {{size, size}, put(offsets), put(columns), put(values, {offsets.back(), side, side})};
  }

  sparse::BsrView product(const sparse::BsrView& a, const sparse::BsrView& b) {
    const sparse::CountProductArgs args{a, b, poisoned<int32_t>({a.grid.rows + 1})};
    const int64_t room =
        sparse::count_product(args, context(sparse::count_product_workspace(args)));
    sparse::BsrView out{{a.grid.rows, b.grid.cols},
                        args.offsets,
                        poisoned<int32_t>({room}),
                        poisoned<double>({room, 1, 1})};
    run(sparse::product_workspace, sparse::product, {a, b, out});
    return out;
  }

  Doubles dense(const sparse::BsrView& matrix) {
    const TensorView out = poisoned<double>({matrix.grid.rows, matrix.grid.cols});
    run(sparse::to_dense_workspace, sparse::to_dense, {matrix, out});
    return get<double>(out);
  }
};

RABBET_ON_EVERY_PATH(Bands);

TEST_P(Bands, AreMultipliedAddedAndScaled) {
  const sparse::BsrView a = tridiagonal(3, {1, 2, 3});
  const sparse::BsrView square = product(a, a);
  EXPECT_EQ(dense(square), (Doubles{7, 12, 9, 4, 10, 12, 1, 4, 7}));

  const sparse::BsrView sum{a.grid, poisoned<int32_t>({4}), poisoned<int32_t>({16}),
                            poisoned<double>({16, 1, 1})};
  run(sparse::add_workspace, sparse::add, {a, square, sum, true});
  EXPECT_EQ(dense(sum), (Doubles{-5, -9, -9, -3, -8, -9, -1, -3, -5}));

  const TensorView values = poisoned<double>({7, 1, 1});
  run(sparse::scale_workspace, sparse::scale, {a, put(Doubles{2}), values, true});
  run(sparse::add_values_workspace, sparse::add_values, {a, values, values});
  EXPECT_EQ(get<double>(values), (Doubles{3, 4.5, 1.5, 3, 4.5, 1.5, 3}));
  EXPECT_THROW(product(a, tridiagonal(4, {1, 2, 3})), ValueError);
}

TEST_P(Bands, HaveTheGradientsOfTheirProduct) {
  const sparse::BsrView a = tridiagonal(2, {1, 2, 3});
  const TensorView grad_a = poisoned<double>({5, 1, 1});
  const TensorView grad_b = poisoned<double>({4, 1, 1});
  run(sparse::product_backward_workspace, sparse::product_backward,
      {a, tridiagonal(2, {4, 5, 6}), tridiagonal(2, {0, 1, 0}), grad_a, grad_b});
  EXPECT_EQ(get<double>(grad_a), (Doubles{5, 4, 6, 5, 0}));
  EXPECT_EQ(get<double>(grad_b), (Doubles{2, 1, 3, 2}));
}

TEST_P(Bands, MultiplyALongRow) {
  constexpr int32_t kSize = 3000;
  Indices columns(kSize);
  for (int32_t i = 0; i < kSize; ++i) columns[i] = i;
  const sparse::BsrView row{
      {1, kSize}, put(Indices{0, kSize}), put(columns), put(Doubles(kSize, 1), {kSize, 1, 1})};
  Doubles expected(kSize, 7);
  expected.front() = 3;
  expected.back() = 6;
  EXPECT_EQ(dense(product(row, tridiagonal(kSize, {1, 2, 4}))), expected);
}

TEST_P(Bands, AreSolvedWithoutSymmetry) {
  sparse::CgArgs args{tridiagonal(3, {1, 4, 2}), put(Doubles{8, 6, 15, 7, 14, 5}, {3, 2}),
                      poisoned<double>({3, 2})};
  args.options.rtol = 1e-13;
  const auto expect_solution = [&](const sparse::CgResult& result) {
    EXPECT_TRUE(result.converged);
    const Doubles expected{1, 1, 2, 1, 3, 1};
    const Doubles x = get<double>(args.x);
    for (size_t i = 0; i < x.size(); ++i) EXPECT_NEAR(x[i], expected[i], 1e-11);
    args.x = poisoned<double>({3, 2});
  };
  expect_solution(sparse::bicgstab(args, context(sparse::bicgstab_workspace(args))));
  expect_solution(sparse::gmres(args, context(sparse::gmres_workspace(args))));

  const sparse::CgBackwardArgs adjoint{
      tridiagonal(3, {2, 4, 1}), args.b, args.b, args.x, {}, {}, args.options};
  expect_solution(
      sparse::gmres_backward(adjoint, context(sparse::gmres_backward_workspace(adjoint))));
}

TEST_P(Bands, AreSolvedInFewStepsWithMultigrid) {
  for (const int64_t side : {1, 3}) {
    const sparse::BsrView matrix = tridiagonal(300, {-1, 2, -1}, side);
    const sparse::Multigrid multigrid({matrix}, context(0));
    EXPECT_EQ(multigrid.levels().front(), 300 * side);
    EXPECT_GT(multigrid.levels().size(), 1);
    sparse::CgArgs args{matrix, put(Doubles(300 * side, 2)), poisoned<double>({300 * side})};
    args.options.multigrid = &multigrid;
    const sparse::CgResult result = sparse::cg(args, context(sparse::cg_workspace(args)));
    EXPECT_LE(result.iterations, 20);
    EXPECT_NEAR(get<double>(args.x)[150 * side], 151 * 150, 0.1);

    // The same cycle as a caller's own preconditioner. Its scale changes no step.
    const sparse::Multigrid stiffer =
        multigrid.updated(tridiagonal(300, {-4, 8, -4}, side), context(0));
    args.options.precondition = [&](const TensorView& r, const TensorView& z, const Context&) {
      run(sparse::cycle_workspace, sparse::cycle, {&stiffer, r, z});
    };
    EXPECT_EQ(sparse::cg(args, context(sparse::cg_workspace(args))).iterations, result.iterations);
  }
}

TEST(Multigrid, FreesEverythingWhenMemoryRunsOut) {
  constexpr int32_t kSize = 200;
  Indices offsets{0};
  Indices columns;
  Doubles values;
  for (int32_t row = 0; row < kSize; ++row) {
    columns.insert(columns.end(), {row & ~1, row | 1});
    values.insert(values.end(), {row % 2 == 0 ? 2.0 : -1.0, row % 2 == 0 ? -1.0 : 2.0});
    offsets.push_back(2 * row + 2);
  }
  const sparse::BsrView matrix{{kSize, kSize},
                               {offsets.data(), {kSize + 1}},
                               {columns.data(), {2 * kSize}},
                               TensorView(values.data(), {2 * kSize, 1, 1})};
  const sparse::Multigrid multigrid({matrix}, {});
  int held = 0;
  int allowed = 0;
  const sparse::Allocator allocate = [&](size_t bytes) -> std::shared_ptr<void> {
    if (allowed-- == 0) throw std::bad_alloc();
    ++held;
    return {::operator new(bytes), [&](void* data) { --held, ::operator delete(data); }};
  };
  for (const int count : {0, 5, 20, 45}) {
    allowed = count;
    EXPECT_THROW((void)multigrid.updated(matrix, {}, allocate), std::bad_alloc);
    EXPECT_EQ(held, 0);
  }
  EXPECT_EQ(multigrid.levels(), (std::vector<int64_t>{kSize, kSize / 2}));
}

}  // namespace
}  // namespace rabbet::test
