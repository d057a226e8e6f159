// What the search operators and the index's share, once their arguments are checked.
#pragma once

#include "core/frame.h"
#include "ops/bits/search/kernels.h"

namespace rabbet::detail {

/// Stages the queries and the codes of a search for the k best rows. Like any inputs, they come
/// before the outputs.
SearchProblem start_search(Frame& frame, const TensorView& queries, const TensorView& codes,
                           int64_t k, Measure measure);

/// Plans a problem whose arrays are all staged, takes its workspace, and runs the frame.
size_t run_search(Frame& frame, SearchProblem problem, bool masks_each, bool has_radius);

/// rabbet::bits::rescore, or with `by_distance` the same by minus the squared distance.
size_t size_or_run_rescore(const bits::RescoreArgs& args, bool by_distance, const Context* ctx);

}  // namespace rabbet::detail
