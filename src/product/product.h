// The matrix product that several families share: out[m, n] comes from the sum over the bytes of
// row m of a and row n of b.
//
// Each back end has one loop (sm90.cuh, portable.cuh, cpu.h), which knows no family. A family gives
// it the instruction that forms the sum, and three things that are the same on every back end:
//
//   a tile scheduler   which tiles of out are computed, in which order (scheduler.h, groups.h)
//   a hook             what happens to the sum of each block of K
//   an epilogue        how a finished sum becomes an element of out
#pragma once

#include <concepts>
#include <cstdint>

#include "core/dtypes.h"
#include "core/frame.h"
#include "product/groups.h"
#include "product/plan.h"

namespace rabbet::detail {

/// For a sum that runs through all of K without a stop.
struct NoHook {};

/// A hook may have a term for each block of K and each row, and one for each block and every
/// kTermColumns columns. row(m) and column(group, n) say where those lie along K, in any float
/// dtype.
template <class Hook>
concept HasBlockTerms = requires(const Hook hook, int group, int64_t index, float value) {
  { Hook::kTermColumns } -> std::convertible_to<int>;
  { hook.row(index) } -> std::same_as<Strided>;
  { hook.column(group, index) } -> std::same_as<Strided>;
  { Hook::add(value, value, value, value) } -> std::same_as<float>;
};

RABBET_HOST_DEVICE float term_at(const Strided& terms, int64_t block) {
  return load_float<float>(terms.data, terms.dtype, block * terms.stride);
}

/// With such a hook, each block of kBlockBytes is summed on its own, in float32, and then the total
/// becomes add(total, sum), or add(total, sum, row's term, column's term). The CPU passes vectors
/// for `total` and `sum`. Only Hopper has a use for a hook without terms, and takes one. The
/// portable path may call add for each half of a block.
template <class Hook>
concept AddsBlocks = HasBlockTerms<Hook> || requires(float total, float sum) {
  { Hook::add(total, sum) } -> std::same_as<float>;
};

template <class Hook>
concept BlockHook = std::same_as<Hook, NoHook> || AddsBlocks<Hook>;

/// An epilogue's terms are what it needs to know of a row and of a column. A loop reads them once
/// for each tile, and keeps them near. With groups, column n of group g is column(g * N + n).
template <class Epilogue>
concept HasTerms =
    sizeof(typename Epilogue::RowTerm) <= 4 && requires(const Epilogue epilogue, int64_t index) {
      { epilogue.row(index) } -> std::same_as<typename Epilogue::RowTerm>;
      { epilogue.column(index) } -> std::same_as<typename Epilogue::ColumnTerm>;
    };

/// out[m, n] = apply<Out>(sum, row(m), column(n)), for each Out in the TypeList `Outputs`. A float
/// sum arrives as its bits. For 16-bit floats, apply<Out> must equal apply<float>, rounded.
template <class Epilogue>
concept WritesNumbers = HasTerms<Epilogue> && requires(const Epilogue epilogue, int32_t sum) {
  typename Epilogue::Outputs;
  {
    epilogue.template apply<float>(sum, epilogue.row(0), epilogue.column(0))
  } -> std::same_as<float>;
};

/// out is bits, most significant first, set where margin(sum, row(m), column(n)) is negative. The
/// two terms are 32-bit integers, and the margin may depend on them only through their sum.
template <class Epilogue>
concept WritesBits = HasTerms<Epilogue> && requires(const Epilogue epilogue, int32_t sum) {
  { epilogue.margin(sum, epilogue.row(0), epilogue.column(0)) } -> std::same_as<int32_t>;
};

template <class Epilogue>
concept ProductEpilogue = WritesNumbers<Epilogue> || WritesBits<Epilogue>;

/// An epilogue may have a first step that only some calls need: its `correction`, which has 32-bit
/// terms of its own. While that is not active, a loop may skip it, or apply it with terms of 0.
template <class Epilogue>
concept HasCorrection = requires(const Epilogue epilogue, int64_t index, uint32_t sum) {
  { epilogue.correction.is_active() } -> std::same_as<bool>;
  {
    epilogue.correction.apply(sum, epilogue.correction.row(index),
                              epilogue.correction.column(index))
  } -> std::same_as<uint32_t>;
};

struct Product {
  Rows a;
  /// Its rows are as long as those of a, and the elements of both are bytes. With groups, this is
  /// the first group's. A row-major b (see ProductShape) has a row for each byte of K instead.
  Rows b;
  Rows out;
  ProductPlan plan;
  /// Scratch: on the CPU the widened rows of a, and on Hopper its shifted copies, if any.
  Rows prepared_a;
  /// Scratch, when the portable path splits K: the sums of all m rows, for one split after another.
  Rows partial_sums = {};
};

/// Rows of an operand start at a multiple of this; TMA and cp.async both ask for 16.
inline int64_t operand_alignment(const Frame& frame) { return frame.caps().cuda ? 16 : 1; }

/// Plans the product of operands that `frame` has staged, and takes its scratch. `classes` is what
/// row_classes returned, if b was staged by its advice.
template <ProductEpilogue Epilogue>
Product make_product(Frame& frame, const KernelTraits& traits, const Rows& a, const Rows& b,
                     const Rows& out, const Epilogue& epilogue, int classes = 1,
                     const GroupTiles* groups = nullptr, bool row_major_b = false) {
  ProductShape shape{.m = a.count,
                     .n = row_major_b ? b.length : b.count,
                     .k_bytes = a.length,
                     .out_bytes = WritesBits<Epilogue> ? 0 : size_of(out.dtype),
                     .traits = traits,
                     .classes = classes,
                     .column_term_bytes = sizeof(typename Epilogue::ColumnTerm)};
  if constexpr (HasCorrection<Epilogue>) shape.corrects = epilogue.correction.is_active();
  shape.row_major_b = row_major_b;
  if (groups != nullptr) {
    shape.groups = groups->groups;
    shape.b_rows_apart = groups->b_rows_apart;
  }
  Rows prepared{};
  if (!frame.caps().cuda) {
    const int64_t most_words = ceil_div(a.length, traits.least_bytes_per_word);
    prepared = frame.take_rows(DType::kUInt32, packed_rows(a.count), packed_pitch(most_words), 1);
  } else if (classes > 1) {
    shape.k_bytes = round_up(a.length + 15, 16);
    prepared = frame.take_rows(a.dtype, classes * a.count, shape.k_bytes, 16);
  }
  Product product{a, b, out, plan_product(shape, frame.caps()), prepared};
  if (const int splits = product.plan.portable.splits; splits > 1) {
    product.partial_sums = frame.take_rows(DType::kUInt32, splits * shape.m, shape.n, 16);
  }
  return product;
}

}  // namespace rabbet::detail
