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

  /// The same between the scaled vectors of the first level. The result lasts until the next cycle.
  [[nodiscard]] float* scaled_input() const { return stages_[0].b; }
  Multiple apply_scaled(const Queue& queue) { return solve(0, queue); }

  /// Throws unless the hierarchy was made with these fixed unknowns. Waits for the device.
  void check_fixed(const char* op, const uint8_t* fixed, double* scratch, const Queue& queue) const;

 private:
  class Product {
   public:
    Product(Frame& frame, const Bsr& matrix, bool is_fused);
    /// As multiply_and_relax. `relax.out` must be apart from every other vector.
    void operator()(Relax relax, const Queue& queue);

   private:
    Bsr matrix_;
    BsrProductPlan plan_;
    bool is_fused_;
    bool has_run_ = false;
  };

  /// A level's system is matrix @ x = b. A step writes to `spare`, which then trades places with x.
  struct Stage {
    float* b;
    float* x;
    float* spare;
    Product multiply;
    Product prolong;
    Product restrict_to_next;
  };

  /// Roughly solves a level's system.
  Multiple solve(size_t depth, const Queue& queue);

  const Hierarchy& hierarchy_;
  int32_t* exponent_;
  std::vector<Stage> stages_;
};

}  // namespace rabbet::detail
