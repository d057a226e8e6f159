// The part of the multi-tensor engine that is the same on every device: lists are checked and cut
// into batches by compiled code, and only the loop over elements is a template.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "rabbet/detail/arithmetic.h"
#include "rabbet/detail/parallel.h"
#include "rabbet/tensor.h"

/// For host functions that files built for different instruction sets call. Were one not inlined,
/// the linker would keep a single copy, whose instructions the processor may lack.
#define RABBET_ALWAYS_INLINE inline __attribute__((always_inline))

namespace rabbet::detail {

inline constexpr const char* kApplyName = "rabbet.multi_tensor_apply";
inline constexpr int kMaxLists = 7;
/// The elements in a chunk: the unit of work of a CPU thread, and what one partial sum covers.
inline constexpr int64_t kChunkElements = 8192;

/// An optional list may have null for a tensor. The functor then gets a value that means nothing,
/// and no memory is touched; one kernel thus serves every choice of an optimizer's options.
template <class T, bool kReadsIt, bool kWritesIt, bool kMayBeNull = false>
struct List {
  using Stored = T;
  static constexpr bool kReads = kReadsIt;
  static constexpr bool kWrites = kWritesIt;
  static constexpr bool kOptional = kMayBeNull;

  TensorList tensors;
};

template <class T>
concept AnyList = std::is_same_v<T, List<typename T::Stored, T::kReads, T::kWrites, T::kOptional>>;

/// Describes tensors whose elements lie in rows with gaps between them, as a slice of a matrix's
/// columns does. Element e of a list is then e / row_length gaps past where a dense tensor has it.
struct Gaps {
  int64_t row_length;        ///< There are fewer than 2^31 rows.
  int32_t bytes[kMaxLists];  ///< It is 0 for a dense tensor, and may be negative.
};

/// The tensors at one index, with their elements in one order.
struct Entry {
  int64_t index;
  int64_t numel;
  void* data[kMaxLists];
  float* counter;
  /// Where these elements start in the whole tensor, if they are one rank's shard of it.
  uint32_t first_position = 0;
  Gaps* gaps = nullptr;  ///< Null if every tensor is dense.
};

/// Entries that may be processed in any order, or at once. Either all have gaps, or none has.
using Batch = std::span<const Entry>;

/// An Extra gives each tensor a value besides its addresses: record(i) travels to the kernel by
/// value. This one gives nothing.
struct NoExtra {
  struct Nothing {};
  [[nodiscard]] static Nothing record(int64_t /*tensor*/) { return {}; }
};

struct StepCounter {
  float* value;
};

struct Steps {
  TensorList counters;

  [[nodiscard]] StepCounter record(int64_t tensor) const {
    return {static_cast<float*>(counters[tensor].data)};
  }
};

/// Stands in for an Extra, and gives the functor the value of Entry::counter, or 0 where that is
/// null. Unlike Steps, it leaves advancing the counters to the caller.
struct EntryCounters {};

template <class Extra>
RABBET_ALWAYS_INLINE auto record_of(const Extra& extra, const Entry& entry) {
  if constexpr (std::is_same_v<Extra, EntryCounters>) {
    return StepCounter{entry.counter};
  } else {
    return extra.record(entry.index);
  }
}

/// A gate's skips() decides, on the device, whether a call does nothing; this one never skips.
/// A functor with kIsGated is its own gate.
struct OpenGate {
  [[nodiscard]] RABBET_HOST_DEVICE static bool skips() { return false; }
};

/// Calls the functor's begin(), if it has one. Returns false if its gate skips the tensor.
template <class Functor, class Record>
RABBET_HOST_DEVICE bool begin_tensor(Functor& functor, int64_t tensor, const Record& record) {
  if constexpr (std::is_same_v<Record, StepCounter>) {
    functor.begin(tensor, record.value == nullptr ? 0.0F : *record.value);
  } else if constexpr (!std::is_same_v<Record, NoExtra::Nothing>) {
    functor.begin(tensor, record);
  } else if constexpr (requires { functor.begin(tensor); }) {
    functor.begin(tensor);
  }
  if constexpr (requires { requires Functor::kIsGated; }) {
    return !functor.skips();
  } else {
    return true;
  }
}

/// An element's place in the memory order of the first list's tensor, counted from its entry's
/// first_position, modulo 2^32. A functor with kTakesPosition gets it before the values.
struct Position {
  uint32_t value;
};

template <class Functor>
concept Reducing = requires { typename Functor::Sum; };

/// Such a functor is called with a count, and a pointer to that many values for each list. It can
/// thus choose at run time what to do with them, and pay for the choice only once.
template <class Functor>
concept TakesRuns = Functor::kTakesRuns;

/// Calls a functor on one element of each list, and keeps the running sum of a reducing one.
template <class Functor>
struct Accumulator {
  template <class... Values>
  RABBET_HOST_DEVICE void call(Functor& functor, [[maybe_unused]] Position position,
                               Values&... values) {
    if constexpr (requires { requires Functor::kTakesPosition; }) {
      functor(position, values...);
    } else {
      functor(values...);
    }
  }
};

template <Reducing Functor>
struct Accumulator<Functor> {
  typename Functor::Sum sum = Functor::identity();

  template <class... Values>
  RABBET_HOST_DEVICE void call(Functor& functor, Position /*position*/, Values&... values) {
    sum = Functor::combine(sum, functor(values...));
  }
};

/// An element of the list L as a functor gets it.
template <class L>
RABBET_HOST_DEVICE Compute<typename L::Stored> widen_element(const typename L::Stored& element) {
  if constexpr (L::kReads) {
    return static_cast<Compute<typename L::Stored>>(element);
  } else {
    return {};
  }
}

/// Rounds the functor's value back into the element, if the list is written.
template <class L>
RABBET_HOST_DEVICE void narrow_element(typename L::Stored& element,
                                       const Compute<typename L::Stored>& value) {
  using T = typename L::Stored;
  if constexpr (L::kWrites && !std::is_same_v<T, Compute<T>>) {
    element.bits = T(value).bits;  // GCC does not vectorise the copy of a whole struct.
  } else if constexpr (L::kWrites) {
    element = value;
  }
}

/// Widens one element of each list, calls the functor, and rounds the written ones back.
template <class... Lists>
struct Elements {
  template <class Functor>
  RABBET_HOST_DEVICE static void visit(Functor& functor, Accumulator<Functor>& accumulator,
                                       Position position, typename Lists::Stored&... elements) {
    finish(functor, accumulator, position, elements..., widen_element<Lists>(elements)...);
  }

 private:
  template <class Functor>
  RABBET_HOST_DEVICE static void finish(Functor& functor, Accumulator<Functor>& accumulator,
                                        Position position, typename Lists::Stored&... elements,
                                        Compute<typename Lists::Stored>... values) {
    accumulator.call(functor, position, values...);
    (narrow_element<Lists>(elements, values), ...);
  }
};

struct ListInfo {
  const char* name;
  TensorList tensors;
  bool reads;
  bool writes;
};

void check_length(const char* op, const char* name, size_t length, const ListInfo& first);
void check_steps(const char* op, const char* name, TensorList counters, const ListInfo& first);
void check_typed_lists(const char* op, std::span<const ListInfo> lists, const DType* dtypes);

template <class... Lists>
std::array<ListInfo, sizeof...(Lists)> describe_lists(const char* op, const Lists&... lists) {
  static_assert(sizeof...(Lists) >= 1 && sizeof...(Lists) <= kMaxLists, "pass one to seven lists");
  constexpr const char* kNames[] = {"list0", "list1", "list2", "list3", "list4", "list5", "list6"};
  constexpr DType kDTypes[] = {dtype_of<typename Lists::Stored>()...};
  size_t next = 0;
  const std::array<ListInfo, sizeof...(Lists)> described{
      ListInfo{kNames[next++], lists.tensors, Lists::kReads, Lists::kWrites}...};
  check_typed_lists(op, described, kDTypes);
  return described;
}

/// Checks the lists, and returns the workspace that they need. With a context, also calls `run`
/// until each index has been in one batch, copying tensors of other layouts in and out around it.
size_t for_each_batch(const char* op, std::span<const ListInfo> lists, const Context* ctx,
                      FunctionRef<void(Batch)> run);

/// The workspace of a reduction, which is one partial sum for each chunk.
size_t partials_bytes(TensorList tensors, size_t sum_bytes);

/// Checks a reduction's context, and takes the partial sums off the front of its workspace.
void* take_partials(std::span<const ListInfo> lists, size_t sum_bytes, const void* results,
                    Context& ctx);

/// Stands in for the GPU in a file that nvcc does not compile.
struct NoGpuRunner {
  [[noreturn]] static void check_usable() {
    throw ValueError(kApplyName,
                     "the context is on a GPU, but this call was not compiled by nvcc; ",
                     "expected a .cu file.");
  }
  template <class... Lists>
  static void apply(const auto&... /*arguments*/) {}
  template <class... Lists>
  static void reduce(const auto&... /*arguments*/) {}
};

}  // namespace rabbet::detail
