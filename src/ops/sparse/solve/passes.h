// Finds the code of a pass, for the back ends that run it.
#pragma once

#include <type_traits>
#include <utility>

#include "ops/sparse/solve/checks.h"
#include "ops/sparse/solve/recurrence.h"

namespace rabbet::detail {

template <class T, Pass kPass>
using PassOf =
    std::conditional_t<(kPass < Pass::kStart), CheckPass<T, kPass>, RecurrencePass<T, kPass>>;

/// Calls `function` with a null pointer to the class of this pass and dtype.
template <class Function>
void visit_pass(DType dtype, Pass pass, const Function& function) {
  visit<float, double>(dtype, [&]<class T>(T) {
    [&]<int... kCode>(std::integer_sequence<int, kCode...>) {
      (void)((pass == Pass{kCode} &&
              (function(static_cast<PassOf<T, Pass{kCode}>*>(nullptr)), true)) ||
             ...);
    }(std::make_integer_sequence<int, static_cast<int>(Pass::kCorrect) + 1>());
  });
}

}  // namespace rabbet::detail
