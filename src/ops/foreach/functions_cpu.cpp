#include "ops/foreach/functions.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

/// Each function is compiled once for floats and once for doubles, as a loop over whole vectors.
template <class C>
struct VectorRuns {
  using V = Vec<C>;

  [[gnu::noinline]] static void unary(Function function, int count, C* x) {
    const Loop loop =
        elementary::map_unary<V>(function, []<class F>(F) -> Loop { return unary_loop<F>; });
    run(loop, count, x, x, 0);
  }

  static void binary(Function function, int count, C* x, const C* y) {
    run(binary_loop_of(function), count, x, y, 1);
  }

  static void binary(Function function, int count, C* x, C y) {
    C repeated[kLanes<C>];
    store(repeated, splat<V>(y));
    run(binary_loop_of(function), count, x, repeated, 0);
  }

 private:
  /// y moves on with x if y_step is 1, and stays if it is 0.
  using Loop = void (*)(int count, C* x, const C* y, int y_step);

  template <class F>
  [[gnu::flatten]] static void unary_loop(int count, C* x, const C* /*y*/, int /*y_step*/) {
    for (int i = 0; i < count; i += kLanes<C>) store(x + i, F{}(load<V>(x + i)));
  }

  template <class F>
  [[gnu::flatten]] static void binary_loop(int count, C* x, const C* y, int y_step) {
    for (int i = 0; i < count; i += kLanes<C>) {
      store(x + i, F{}(load<V>(x + i), load<V>(y + i * y_step)));
    }
  }

  static Loop binary_loop_of(Function function) {
    return elementary::map_binary<V>(function, []<class F>(F) -> Loop { return binary_loop<F>; });
  }

  /// The last elements go through the same loop, padded to a vector, and so get the same bits.
  static void run(Loop loop, int count, C* x, const C* y, int y_step) {
    const int whole = count - count % kLanes<C>;
    loop(whole, x, y, y_step);
    if (whole == count) return;
    C last_x[kLanes<C>] = {};
    C last_y[kLanes<C>] = {};
    const size_t bytes = (count - whole) * sizeof(C);
    std::memcpy(last_x, x + whole, bytes);
    std::memcpy(last_y, y + whole * y_step, bytes);
    loop(kLanes<C>, last_x, last_y, 0);
    std::memcpy(x + whole, last_x, bytes);
  }
};

}  // namespace

void apply_function(const ListProblem& problem, const TypedBatch& batch, const Queue& queue) {
  elementary::apply_function_with<CpuRunner, VectorRuns>(problem, batch, queue.stream);
}

}  // namespace rabbet::detail::RABBET_TARGET
