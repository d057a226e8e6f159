#include "core/multi_tensor.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <utility>

#include "core/frame.h"
#include "cuda/device.h"
#include "rabbet/detail/multi_tensor_cpu.h"

namespace rabbet::detail {
namespace {

constexpr size_t kPartialsAlignment = 16;

/// Whether the elements cover a run of memory that starts at `data`, in some order of the axes.
bool fills_its_memory(const TensorRef& view, int64_t numel) {
  for (int64_t covered = 1; covered < numel;) {
    int axis = view.ndim - 1;
    while (axis >= 0 && (view.shape[axis] == 1 || view.strides[axis] != covered)) --axis;
    if (axis < 0) return false;
    covered *= view.shape[axis];
  }
  return true;
}

constexpr auto kAlignmentMasks = [] {
  std::array<uint8_t, kDTypeCount> masks{};
  for (int code = 0; code < kDTypeCount; ++code)
    masks[code] = alignment_of(static_cast<DType>(code)) - 1;
  return masks;
}();

template <class View>
bool is_element_aligned(const View& view) {
  return (reinterpret_cast<uintptr_t>(view.data) & kAlignmentMasks[static_cast<int>(view.dtype)]) ==
         0;
}

TensorRef ref_to(const TensorView& view) {
  // A malformed view gets null data, so that add_if_regular leaves it to the full checks.
  if (view.strides.size() != view.ndim()) return {};
  return {view.data,   view.shape.begin(), view.strides.begin(),
          view.device, view.ndim(),        view.dtype};
}

DType widened(DType dtype) { return is_16_bit(dtype) ? DType::kFloat32 : dtype; }

DTypeSet partner_dtypes(Match match, DType first, DType own) {
  if (match == Match::kSame) return first;
  if (match == Match::kWide) return widened(first);
  if (match == Match::kAny) return own;
  return kFloats.contains(first) ? kFloats : DTypeSet(first);
}

DType real_part(DType dtype) {
  if (dtype == DType::kComplex64) return DType::kFloat32;
  return dtype == DType::kComplex128 ? DType::kFloat64 : dtype;
}

/// The row's views with their axes in the order of the first one's strides, so that only those that
/// differ from it are copied.
std::vector<TensorView> in_memory_order(const Row& row, int list_count) {
  const TensorView& first = *row.views[0];
  std::vector<int> axes(first.ndim());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](int axis) { return first.strides[axis]; });
  std::vector<TensorView> views(list_count);
  for (int list = 0; list < list_count; ++list) {
    const TensorView* view = row.views[list];
    if (view == nullptr) continue;
    views[list] = *view;
    for (int place = 0; place < first.ndim(); ++place) {
      views[list].shape[place] = view->shape[axes[place]];
      views[list].strides[place] = view->strides[axes[place]];
    }
  }
  return views;
}

/// The gaps of views that are in_memory_order, if the engine is to step over them. That takes rows
/// of adjacent elements at one distance from each other. Other tensors are copied.
std::optional<Gaps> find_gaps(std::span<const TensorView> views) {
  const TensorView& first = views[0];
  Gaps gaps{1, {}};
  int outer_axes = first.ndim();
  const auto continues_the_row = [&](const TensorView& view) {
    return view.ndim() == 0 || view.shape[outer_axes - 1] == 1 ||
           view.strides[outer_axes - 1] == gaps.row_length;
  };
  while (outer_axes > 0 && std::ranges::all_of(views, continues_the_row))
    gaps.row_length *= first.shape[--outer_axes];

  constexpr int64_t kShortestCpuRow = 8;  // Shorter rows leave its vectors nearly empty.
  const bool suits_the_device = first.device.is_cuda() || gaps.row_length >= kShortestCpuRow;
  if (!suits_the_device || first.numel() / gaps.row_length > INT32_MAX ||
      !std::ranges::all_of(views, is_element_aligned<TensorView>))
    return {};
  for (size_t list = 0; list < views.size(); ++list) {
    if (views[list].ndim() == 0) continue;
    const auto pitch = flat_stride(views[list], outer_axes, gaps.row_length);
    if (!pitch) return {};
    const int64_t bytes = (*pitch - gaps.row_length) * size_of(views[list].dtype);
    if (!std::in_range<int32_t>(bytes)) return {};
    gaps.bytes[list] = static_cast<int32_t>(bytes);
  }
  return gaps;
}

void check_equal_lengths(const char* op, const char* name, size_t length, const char* first_name,
                         size_t first_length) {
  if (length != first_length) {
    throw ValueError(op, name, " has length ", length, ", but ", first_name, " has length ",
                     first_length, "; expected equal lengths.");
  }
}

void check_counter(const Checker& check, ArgName name, const TensorView& counter) {
  check.input(name, counter, DType::kFloat32);
  check.one_aligned_element(name, counter);
}

}  // namespace

ListPlan::AddressSet::AddressSet(size_t most) : slots_(most == 0 ? 0 : std::bit_ceil(2 * most)) {
  addresses_.reserve(most);
}

bool ListPlan::AddressSet::repeats(const void* address) {
  addresses_.push_back(address);
  const auto newest = static_cast<uint32_t>(addresses_.size());
  for (size_t at = (reinterpret_cast<uintptr_t>(address) >> 2) * kGoldenRatio >> 32;; ++at) {
    uint32_t& slot = slots_[at & (slots_.size() - 1)];
    if (slot <= forgotten_) {
      slot = newest;
      return false;
    }
    if (addresses_[slot - 1] == address) {
      addresses_.pop_back();
      forgotten_ = newest - 1;
      return !repeats(address);
    }
  }
}

ListPlan::ListPlan(const char* op, std::span<const ListRole> roles, DTypeSet dtypes, size_t count)
    : op_(op),
      list_count_(static_cast<int>(roles.size())),
      converts_(roles.back().dtype == Match::kAnyFloat),
      dtypes_(dtypes),
      count_(count),
      written_(std::ranges::any_of(roles, &ListRole::writes) ? count : 0) {
  std::ranges::copy(roles, roles_);
  for (int list = list_count_ - 1; list >= 0; --list) {
    if (roles_[list].writes) first_written_ = list;
  }
}

bool ListPlan::add_if_regular(int64_t index, const RefRow& row) {
  const TensorRef& first = *row.refs[0];
  bool regular = dtypes_.contains(first.dtype) && first.data != nullptr;
  bool row_major = true;
  Entry entry{index, 1, {first.data}, nullptr, row.first_position};
  for (int axis = first.ndim - 1; axis >= 0; --axis) {
    regular &= first.shape[axis] > 0;
    row_major &= first.shape[axis] == 1 || first.strides[axis] == entry.numel;
    entry.numel *= first.shape[axis];
  }
  if (!regular || !is_element_aligned(first)) return false;
  if (!row_major && !fills_its_memory(first, entry.numel)) return false;

  for (int list = 1; list < list_count_; ++list) {
    if (row.refs[list] == nullptr) continue;
    const TensorRef& ref = *row.refs[list];
    if (ref.data == nullptr || ref.ndim != first.ndim || ref.device != first.device ||
        !is_element_aligned(ref) ||
        !partner_dtypes(roles_[list].dtype, first.dtype, ref.dtype).contains(ref.dtype)) {
      return false;
    }
    for (int axis = 0; axis < first.ndim; ++axis) {
      if (ref.shape[axis] != first.shape[axis]) return false;
      if (ref.strides[axis] != first.strides[axis] && first.shape[axis] != 1) return false;
    }
    entry.data[list] = ref.data;
  }
  if (const TensorRef* counter = row.counter) {
    if (counter->data == nullptr || counter->ndim != 0 || counter->dtype != DType::kFloat32 ||
        counter->device != first.device || !is_element_aligned(*counter)) {
      return false;
    }
    entry.counter = static_cast<float*>(counter->data);
  }
  append(entry, first.device, first.dtype,
         converts_ ? row.refs[list_count_ - 1]->dtype : first.dtype, true);
  return true;
}

void ListPlan::add_partner_of(const ListPlan& other, int list, DType dtype) {
  const Part& part = other.parts_[other.last_part_];
  const Entry& row = part.entries.back();
  append({size_, row.numel, {row.data[list]}, nullptr}, part.device, dtype, dtype, true);
}

bool ListPlan::check(int64_t index, const Row& row) {
  const TensorView& first = *row.views[0];
  const Checker check(op_, {roles_[0].name, index}, first);
  bool in_place = true;
  for (int list = 0; list < list_count_; ++list) {
    if (row.views[list] == nullptr) continue;
    const TensorView& view = *row.views[list];
    const ListRole& role = roles_[list];
    const ArgName name(role.name, index);
    const DTypeSet dtypes =
        list == 0 ? dtypes_ : partner_dtypes(role.dtype, first.dtype, view.dtype);
    role.writes ? check.output(name, view, dtypes, first.shape)
                : check.input(name, view, dtypes, first.shape);
    if (view.data == nullptr && view.numel() > 0 && without_memory_.name == nullptr) {
      without_memory_ = name;
    }
    in_place &= is_element_aligned(view);
    for (int axis = 0; axis < first.ndim(); ++axis) {
      in_place &= first.shape[axis] == 1 || view.strides[axis] == first.strides[axis];
    }
  }
  if (row.counter != nullptr) check_counter(check, {"steps", index}, *row.counter);
  return first.numel() == 0 || (in_place && fills_its_memory(ref_to(first), first.numel()));
}

ListPlan::Part& ListPlan::new_part(Device device, DType dtype, DType last_dtype) {
  if (std::ranges::find(devices_, device) == devices_.end()) {
    device_caps(op_, device);
    devices_.push_back(device);
  }
  return parts_.emplace_back(Part{device, dtype, last_dtype});
}

[[gnu::always_inline]] inline ListPlan::Part& ListPlan::part_for(Device device, DType dtype,
                                                                 DType last_dtype, bool has_gaps) {
  const auto fits = [&](size_t place) {
    const Part& part = parts_[place];
    return part.device == device && part.dtype == dtype && part.last_dtype == last_dtype &&
           part.has_gaps == has_gaps && part.staged.empty();
  };
  if (last_part_ < open_parts_ || last_part_ >= parts_.size() || !fits(last_part_)) {
    for (last_part_ = open_parts_; last_part_ < parts_.size() && !fits(last_part_);) ++last_part_;
    if (last_part_ == parts_.size()) {
      Part& part = new_part(device, dtype, last_dtype);
      part.has_gaps = has_gaps;
      part.entries.reserve(open_parts_ == 0 ? count_ - size_ : 0);
    }
  }
  return parts_[last_part_];
}

[[gnu::always_inline]] inline ListPlan::Part& ListPlan::append(const Entry& entry, Device device,
                                                               DType dtype, DType last_dtype,
                                                               bool in_place) {
  // The second update of a tensor must see the first, so it goes into a later part.
  if (first_written_ >= 0 && entry.numel > 0 && written_.repeats(entry.data[first_written_])) {
    open_parts_ = parts_.size();
  }
  Part& part = in_place ? part_for(device, dtype, last_dtype, entry.gaps != nullptr)
                        : new_part(device, dtype, last_dtype);
  part.entries.push_back(entry);
  ++size_;
  chunks_ += ceil_div(entry.numel, kChunkElements);
  return part;
}

void ListPlan::add(int64_t index, const Row& row) {
  TensorRef refs[kMaxLists + 1];
  RefRow borrowed{.first_position = row.first_position};
  Entry entry{index, row.views[0]->numel(), {}, nullptr, row.first_position};
  for (int list = 0; list < list_count_; ++list) {
    if (row.views[list] == nullptr) continue;
    borrowed.refs[list] = &(refs[list] = ref_to(*row.views[list]));
    entry.data[list] = row.views[list]->data;
  }
  if (row.counter != nullptr) {
    borrowed.counter = &(refs[kMaxLists] = ref_to(*row.counter));
    entry.counter = static_cast<float*>(row.counter->data);
  }
  if (add_if_regular(index, borrowed)) return;

  bool in_place = check(index, row);
  std::vector<TensorView> views;
  if (!in_place) {
    views = in_memory_order(row, list_count_);
    if (const auto gaps = find_gaps(views)) {
      entry.gaps = gaps_.emplace_back(std::make_shared<Gaps>(*gaps)).get();
      in_place = true;
    }
  }
  const TensorView& first = *row.views[0];
  const DType last_dtype = converts_ ? row.views[list_count_ - 1]->dtype : first.dtype;
  Part& part = append(entry, first.device, first.dtype, last_dtype, in_place);
  if (in_place) return;
  part.staged = std::move(views);
  workspace_bytes_ =
      larger(workspace_bytes_, run_staged(part, nullptr, [](const TypedBatch&, const Queue&) {}));
}

void ListPlan::add_lists(std::span<const TensorList> lists) {
  for (int list = 0; list < list_count_; ++list)
    check_length(roles_[list].name, lists[list].size());
  for (int64_t index = 0; index < std::ssize(lists[0]); ++index) {
    Row row;
    for (int list = 0; list < list_count_; ++list) row.views[list] = &lists[list][index];
    add(index, row);
  }
}

void ListPlan::check_length(const char* name, size_t length) const {
  check_equal_lengths(op_, name, length, roles_[0].name, count_);
}

void ListPlan::check_shared_scalar(const char* name, const TensorView& scalar) const {
  const Checker check(op_, name, scalar);
  check.one_aligned_element(name, scalar);
  check.input(name, scalar, kFloats);
  for (const Part& part : parts_) {
    if (part.device == scalar.device) continue;
    throw ValueError(op_, name, " is on ", scalar.device, ", but ",
                     ArgName(roles_[0].name, part.entries[0].index), " is on ", part.device,
                     "; expected one device.");
  }
}

void ListPlan::check_memory() const {
  if (without_memory_.name != nullptr) {
    throw ValueError(op_, without_memory_, " has null data; expected memory.");
  }
}

void ListPlan::check_context(const Context& ctx) const {
  for (const Part& part : parts_) {
    if (part.device == ctx.device) continue;
    throw ValueError(op_, ArgName(roles_[0].name, part.entries[0].index), " is on ", part.device,
                     ", but the context is on ", ctx.device, "; expected one device.");
  }
  check_memory();
  detail::check_context(op_, ctx, ctx.device, workspace_bytes_);
}

void ListPlan::view_complex_as_real() {
  for (Part& part : parts_) {
    if (!kComplexes.contains(part.dtype)) continue;
    part.dtype = part.last_dtype = real_part(part.dtype);
    for (Entry& entry : part.entries) {
      entry.numel *= 2;
      if (entry.gaps != nullptr) entry.gaps->row_length *= 2;
    }
  }
}

size_t ListPlan::run_staged(const Part& part, const Context* ctx,
                            FunctionRef<void(const TypedBatch&, const Queue&)> kernel) const {
  Frame frame(op_, part.device, ctx);
  Entry entry = part.entries[0];
  for (int list = 0; list < list_count_; ++list) {
    const TensorView& view = part.staged[list];
    if (view.data == nullptr && view.ndim() == 0) continue;
    if (!roles_[list].writes) {
      entry.data[list] = const_cast<void*>(frame.dense_input(view));
    } else {
      entry.data[list] = roles_[list].reads ? frame.dense_in_place(view) : frame.dense_output(view);
    }
  }
  return frame.run(
      [&](const Queue& queue) { kernel({{&entry, 1}, part.dtype, part.last_dtype}, queue); });
}

void ListPlan::run(const Context& ctx,
                   FunctionRef<void(const TypedBatch&, const Queue&)> kernel) const {
  if (parts_.empty()) return;
  check_memory();
  const gpu::DeviceGuard guard(ctx.device);
  const Queue queue{device_caps(op_, ctx.device), ctx.stream};
  for (const Part& part : parts_) {
    if (part.device != ctx.device) continue;
    if (part.staged.empty()) {
      kernel({part.entries, part.dtype, part.last_dtype}, queue);
    } else {
      run_staged(part, &ctx, kernel);
    }
  }
}

void check_length(const char* op, const char* name, size_t length, const ListInfo& first) {
  check_equal_lengths(op, name, length, first.name, first.tensors.size());
}

void check_steps(const char* op, const char* name, TensorList counters, const ListInfo& first) {
  check_length(op, name, counters.size(), first);
  for (int64_t index = 0; index < std::ssize(counters); ++index) {
    check_counter(Checker(op, {first.name, index}, first.tensors[index]), {name, index},
                  counters[index]);
  }
}

void check_typed_lists(const char* op, std::span<const ListInfo> lists, const DType* dtypes) {
  for (const ListInfo& list : lists) {
    check_length(op, list.name, list.tensors.size(), lists[0]);
    for (int64_t index = 0; index < std::ssize(list.tensors); ++index) {
      const TensorView& view = list.tensors[index];
      Checker(op, list.name, view).input({list.name, index}, view, *dtypes);
    }
    ++dtypes;
  }
}

size_t for_each_batch(const char* op, std::span<const ListInfo> lists, const Context* ctx,
                      FunctionRef<void(Batch)> run) {
  if (lists[0].tensors.empty()) return 0;
  ListRole roles[kMaxLists];
  TensorList tensors[kMaxLists];
  for (size_t i = 0; i < lists.size(); ++i) {
    roles[i] = {lists[i].name, lists[i].reads, lists[i].writes, Match::kAny};
    tensors[i] = lists[i].tensors;
  }
  ListPlan plan(op, {roles, lists.size()}, tensors[0][0].dtype, tensors[0].size());
  plan.add_lists(tensors);
  if (ctx != nullptr) {
    plan.check_context(*ctx);
    plan.run(*ctx, [&](const TypedBatch& batch, const Queue&) { run(batch.entries); });
  }
  return plan.workspace_bytes();
}

size_t partials_bytes(TensorList tensors, size_t sum_bytes) {
  size_t chunks = 0;
  for (const TensorView& view : tensors) chunks += ceil_div(view.numel(), kChunkElements);
  return chunks * sum_bytes + kPartialsAlignment;
}

void* take_partials(std::span<const ListInfo> lists, size_t sum_bytes, const void* results,
                    Context& ctx) {
  if (results == nullptr && !lists[0].tensors.empty()) {
    throw ValueError(kApplyName, "results is null; expected room for one Sum for each tensor.");
  }
  const size_t bytes = partials_bytes(lists[0].tensors, sum_bytes);
  check_context(kApplyName, ctx, ctx.device,
                bytes + for_each_batch(kApplyName, lists, nullptr, [](Batch) {}));
  char* start = static_cast<char*>(ctx.workspace);
  ctx.workspace = start + bytes;
  ctx.workspace_bytes -= bytes;
  return start + -reinterpret_cast<uintptr_t>(start) % kPartialsAlignment;
}

void for_each_chunk(Batch batch, FunctionRef<void(const Entry&, int64_t, int64_t, int64_t)> body) {
  std::vector<int64_t> chunk_ends;
  chunk_ends.reserve(batch.size());
  int64_t chunks = 0;
  int64_t elements = 0;
  for (const Entry& entry : batch) {
    chunks += ceil_div(entry.numel, kChunkElements);
    elements += entry.numel;
    chunk_ends.push_back(chunks);
  }
  if (chunks == 0) return;
  const int64_t grain = ceil_div(4 * kChunkElements, ceil_div(elements, chunks));
  parallel_for(chunks, grain, [&](int64_t begin, int64_t end) {
    size_t slot = std::ranges::upper_bound(chunk_ends, begin) - chunk_ends.begin();
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      while (chunk_ends[slot] <= chunk) ++slot;
      const int64_t first = (chunk - (slot == 0 ? 0 : chunk_ends[slot - 1])) * kChunkElements;
      body(batch[slot], first, smaller(batch[slot].numel - first, kChunkElements), chunk);
    }
  });
}

}  // namespace rabbet::detail
