#include "ops/sparse/solve/vectors.h"

#include <algorithm>

namespace rabbet::detail {

void VectorSpace::combine(Reals out, std::span<const Term> terms) const {
  Combine pass{out, fixed, 0, {}};
  for (const Term& term : terms) {
    if (pass.count == Combine::kMostTerms) {
      for_each(queue, size, 1, pass);
      pass.count = 1;
      pass.terms[0] = {1, out};
    }
    pass.terms[pass.count++] = term;
  }
  for_each(queue, size, 1, pass);
}

std::vector<double> VectorSpace::dots(std::span<const Reals> lefts, Reals right) const {
  std::vector<double> result;
  while (!lefts.empty()) {
    const auto count = static_cast<int32_t>(smaller<size_t>(lefts.size(), kMostTotals));
    Dots pass{fixed, right, {}};
    std::ranges::copy(lefts.first(count), pass.lefts);
    std::ranges::copy(totals(queue, size, count, pass, scratch), std::back_inserter(result));
    lefts = lefts.subspan(count);
  }
  return result;
}

}  // namespace rabbet::detail
