#include "core/frame.h"
#include "ops/optim/matrices/passes.h"

namespace rabbet::detail {
namespace {

std::vector<ListPlan> empty_plans(const char* op, size_t count) {
  // The first list's layout numbers the elements, so that must not be the gradient's.
  const ListRole grads{"grads", true, false, Match::kAnyFloat};
  const ListRole measure[] = {{"momentum_buffers", true, false}, grads};
  const ListRole direct[] = {
      {"momentum_buffers", true, true}, {"directions", false, true, Match::kAny}, grads};
  const ListRole descend[] = {{"params", true, true},
                              {"directions", true, false, Match::kAny},
                              {"emas", true, true, Match::kWide},
                              {"masters", true, true, Match::kWide}};
  std::vector<ListPlan> plans;
  for (const auto roles : {std::span<const ListRole>(measure), {direct}, {descend}}) {
    plans.emplace_back(op, roles, kFloats, count);
  }
  return plans;
}

TensorView matrix_of(const TensorView& stack, int64_t place) {
  if (stack.ndim() != 3) return stack;
  // An empty shard may have no memory to point into.
  const int64_t first = stack.numel() == 0 ? 0 : place * stack.strides[0];
  return {static_cast<char*>(stack.data) + first * size_of(stack.dtype),
          stack.dtype,
          {stack.shape[1], stack.shape[2]},
          {stack.strides[1], stack.strides[2]},
          stack.device};
}

}  // namespace

MatrixPasses::MatrixPasses(const char* op, const rules::Muon& rule, const StepOptions& options,
                           const StepScalars& scalars, std::span<const MatrixStack> stacks,
                           double* sums)
    : problem_{rule, options, scalars, nullptr, sums, nullptr} {
  for (const MatrixStack& stack : stacks) {
    records_.insert(records_.end(), stack.count(), stack.record);
  }
  plans_ = empty_plans(op, records_.size());
  int64_t index = 0;
  for (const MatrixStack& stack : stacks) {
    for (int64_t place = 0; place < stack.count(); ++place, ++index) {
      const TensorView param = matrix_of(stack.param, place);
      const TensorView grad = matrix_of(stack.grad, place);
      const TensorView buffer = matrix_of(stack.buffer, place);
      const TensorView direction = matrix_of(stack.directions, place);
      const TensorView ema = matrix_of(stack.ema.value_or(TensorView()), place);
      const TensorView master = matrix_of(stack.master.value_or(TensorView()), place);
      const auto position = static_cast<uint32_t>(stack.first_position + place * param.numel());
      const Row rows[] = {
          {{&buffer, &grad}},
          {{&buffer, &direction, &grad}, nullptr, position},
          {{&param, &direction, stack.ema ? &ema : nullptr, stack.master ? &master : nullptr},
           nullptr,
           position}};
      for (size_t pass = 0; pass < plans_.size(); ++pass) plans_[pass].add(index, rows[pass]);
    }
  }
}

size_t MatrixPasses::size_or_run(MatrixPass pass, Device device, const Context* ctx) const {
  const ListPlan& plan = plans_[static_cast<size_t>(pass)];
  Frame frame(plan.op(), device, ctx);
  MatrixProblem problem = problem_;
  problem.records = records_.data();
  problem.partials = frame.take<double>(pass == MatrixPass::kMeasure ? plan.chunks() : 0);
  void* staging = frame.take<char>(static_cast<int64_t>(plan.workspace_bytes()));
  return frame.run([&](const Queue& queue) {
    const Context inner{device, queue.stream, staging, plan.workspace_bytes()};
    plan.check_context(inner);
    plan.run(inner, [&](const TypedBatch& batch, const Queue&) {
      RABBET_KERNEL(queue.caps, pass_over_matrices)(pass, problem, batch, queue);
    });
  });
}

}  // namespace rabbet::detail
