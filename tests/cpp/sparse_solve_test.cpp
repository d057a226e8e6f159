// Solving and the gradients, on a chain of three nodes joined by two elements.
#include "harness.h"
#include "rabbet/sparse.h"

namespace rabbet::test {
namespace {

using Doubles = std::vector<double>;

class Chain : public OnEveryPath {
 protected:
  /// [[2, -1, 0], [-1, 4, -1], [0, -1, 2]]: seven blocks, with room for eight.
  void assemble(const Doubles& elements = {2, -1, -1, 2, 2, -1, -1, 2}) {
    matrix = {{3, 3}, poisoned<int32_t>({4}), poisoned<int32_t>({8})};
    map = {poisoned<int32_t>({9}), poisoned<int32_t>({8})};
    run(sparse::plan_elements_workspace, sparse::plan_elements,
        {put(std::vector<int64_t>{0, 1, 1, 2}, {2, 2}), matrix, map});
    const TensorView values = poisoned<double>({8, 1, 1});
    run(sparse::assemble_workspace, sparse::assemble,
        {matrix.offsets, map, put(elements, {2, 2, 2}), values, 2});
    matrix.values = values;
  }

  sparse::CgResult solve(const sparse::CgArgs& args) {
    return sparse::cg(args, context(sparse::cg_workspace(args)));
  }

  TensorView first_fixed() {
    TensorView fixed = put(std::vector<uint8_t>{1, 0, 0});
    fixed.dtype = DType::kBool;
    return fixed;
  }

  void expect_near(const TensorView& view, const Doubles& expected) {
    const Doubles actual = get<double>(view);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-12) << i;
  }

  sparse::BsrView matrix{};
  sparse::SummationMap map;
};

RABBET_ON_EVERY_PATH(Chain);

TEST_P(Chain, HasItsDiagonal) {
  assemble();
  const TensorView diagonal = poisoned<double>({3, 1, 1});
  run(sparse::diagonal_blocks_workspace, sparse::diagonal_blocks, {matrix, diagonal});
  expect_near(diagonal, {2, 4, 2});
}

TEST_P(Chain, IsSolvedWithAndWithoutFixedUnknowns) {
  assemble();
  sparse::CgArgs args{matrix, put(Doubles{0, 4, 4}), poisoned<double>({3})};
  const sparse::CgResult result = solve(args);
  EXPECT_TRUE(result.converged);
  EXPECT_LE(result.iterations, 3);
  EXPECT_LT(result.residual, 1e-12);
  expect_near(args.x, {1, 2, 3});

  args.x0 = args.x = put(Doubles{8, 0, 0});
  args.options.fixed = first_fixed();
  args.options.preconditioner = sparse::Preconditioner::kNone;
  EXPECT_EQ(solve(args).iterations, 2);
  expect_near(args.x, {8, 4, 4});
}

TEST_P(Chain, SaysWhyASolveStopped) {
  assemble();
  sparse::CgArgs args{matrix, put(Doubles{0, 4, 4}), poisoned<double>({3})};
  args.options.maxiter = 1;
  EXPECT_EQ(solve(args).stop, sparse::CgStop::kMaxiter);

  assemble(Doubles(8, -1));
  const sparse::CgResult result = solve({matrix, args.b, args.x});
  EXPECT_EQ(result.stop, sparse::CgStop::kBreakdown);
  EXPECT_FALSE(result.converged);

  assemble({2, -0.25, -1.75, 2, 2, -0.25, -1.75, 0.5});
  args.matrix = matrix;
  args.options.maxiter = 3;
  EXPECT_EQ(solve(args).stop, sparse::CgStop::kNotSymmetric);
}

TEST_P(Chain, IsSolvedDespiteAPenalty) {
  assemble({2, -1, -1, 2, 2, -1, -1, 1e15});
  sparse::CgArgs args{matrix, put(Doubles{0, 0, 7e15}), poisoned<double>({3})};
  EXPECT_TRUE(solve(args).converged);
  expect_near(args.x, {1, 2, 7});
  args.options.maxiter = 1;
  EXPECT_EQ(solve(args).stop, sparse::CgStop::kPenalties);
}

TEST_P(Chain, HasGradientsOfAssemblyTransposeAndProduct) {
  assemble({1, 2, 3, 4, 5, 6, 7, 8});  // [[1, 2, 0], [3, 9, 6], [0, 7, 8]]
  const TensorView grad_out = put(Doubles{1, 2, 3, 4, 5, 6, 7, 99}, {8, 1, 1});
  const TensorView grad_values = poisoned<double>({8, 1, 1});
  run(sparse::assemble_backward_workspace, sparse::assemble_backward,
      {matrix.offsets, map, grad_out, grad_values});
  expect_near(grad_values, {1, 2, 3, 4, 4, 5, 6, 7});

  const sparse::BsrView transposed{
      {3, 3}, poisoned<int32_t>({4}), poisoned<int32_t>({8}), poisoned<double>({8, 1, 1})};
  const TensorView source = poisoned<int32_t>({8});
  run(sparse::transpose_workspace, sparse::transpose, {matrix, transposed, source});
  run(sparse::transpose_backward_workspace, sparse::transpose_backward,
      {transposed.offsets, source, grad_out, grad_values});
  expect_near(grad_values, {1, 3, 2, 4, 6, 5, 7, 0});

  const TensorView grad_x = poisoned<double>({3});
  run(sparse::multiply_backward_workspace, sparse::multiply_backward,
      {matrix, put(Doubles{1, 2, 3}), put(Doubles{1, 10, 100}), grad_values, grad_x});
  expect_near(grad_values, {1, 2, 10, 20, 30, 200, 300, 0});
  expect_near(grad_x, {31, 792, 860});
}

TEST_P(Chain, HasGradientsOfASolve) {
  assemble();
  const TensorView grad_values = poisoned<double>({8, 1, 1});
  const TensorView grad_x0 = poisoned<double>({3});
  const sparse::CgBackwardArgs args{
      matrix,  put(Doubles{8, 4, 4}),   put(Doubles{5, 2, 3}), poisoned<double>({3}), grad_values,
      grad_x0, {.fixed = first_fixed()}};
  EXPECT_TRUE(sparse::cg_backward(args, context(sparse::cg_backward_workspace(args))).converged);
  expect_near(args.grad_b, {0, 1, 2});
  expect_near(grad_values, {0, 0, -8, -4, -4, -8, -8, 0});
  expect_near(grad_x0, {6, 0, 0});
}

TEST_P(Chain, ScratchIsAtMost32BytesATripletAndAFewARow) {
  for (const int64_t n : {100'000, 16'777'216, 2'000'000'000}) {
    const int64_t rows = n / 60;
    const auto view = [&](DType dtype, const Dims& shape) {
      return TensorView(nullptr, dtype, shape, device);
    };
    const TensorView indices = view(DType::kInt32, {n});
    const TensorView values = view(DType::kFloat32, {n, 3, 3});
    const sparse::BsrView out{{rows, rows}, view(DType::kInt32, {rows + 1}), indices, values};
    const size_t limit = 32 * n + 5 * rows;
    EXPECT_LE(sparse::from_triplets_workspace({{indices, indices}, values, out}), limit);
    EXPECT_LE(sparse::transpose_workspace({out, out}), limit);
  }
}

}  // namespace
}  // namespace rabbet::test
