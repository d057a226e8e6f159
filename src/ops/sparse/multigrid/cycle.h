// The V-cycle of a Multigrid. It never waits for the device.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/frame.h"
#include "ops/sparse/algebra/plan.h"
#include "ops/sparse/multigrid/cycle_passes.h"
#include "ops/sparse/multigrid/hierarchy.h"

namespace rabbet::detail {

/// Takes its vectors from a frame when it is made, and is used inside Frame::run.
class Cycle {
 public:
  Cycle(Frame& frame, const Hierarchy& hierarchy);

  /// z = M r, in the hierarchy's dtype.
  void apply(const void* r, void* z, const Queue& queue);

  /// Throws unless the hierarchy was made with these fixed unknowns. Waits for the device.
  void check_fixed(const char* op, const uint8_t* fixed, double* scratch, const Queue& queue) const;

 private:
  class Product {
   public:
    Product(Frame& frame, const Bsr& matrix, bool is_uneven);
    /// `relax`, with y = matrix @ vector. Its `out` must be apart from every other vector.
    void operator()(const float* vector, Relax relax, const Queue& queue);

   private:
    Bsr matrix_;
    BsrProductPlan plan_;
    bool is_fused_;
    bool has_run_ = false;
  };

  /// A level's system is matrix @ x = b, and y is scratch.
  struct Stage {
    float* b;
    float* x;
    float* y;
    Product multiply;
    Product prolong;
    Product restrict_to_next;
  };

  void solve(size_t depth, const Queue& queue);

  const Hierarchy& hierarchy_;
  int32_t* exponent_;
  std::vector<Stage> stages_;
};

}  // namespace rabbet::detail
