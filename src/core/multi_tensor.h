// Lists of tensors, checked one index at a time and cut into batches for the engine's kernels.
#pragma once

#include <memory>
#include <vector>

#include "core/backend.h"
#include "core/check.h"
#include "core/dtypes.h"
#include "rabbet/detail/multi_tensor.h"

namespace rabbet::detail {

/// The high bits of a number times this are a good hash of it.
inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

/// Which dtypes a list may have, given that of the first list's tensor at the same index.
enum class Match : uint8_t {
  kSame,
  kWide,      ///< float32 for a 16-bit float, otherwise the same.
  kAnyFloat,  ///< Any real float for a real float, otherwise the same.
  kAny,
};

/// What an operator does with one of its lists.
struct ListRole {
  const char* name;
  bool reads;
  bool writes;
  Match dtype = Match::kSame;
};

/// The tensors at one index, one from each list; they are each other's partners. In any list but
/// the first, null stands for a tensor that is left out.
struct Row {
  const TensorView* views[kMaxLists] = {};
  const TensorView* counter = nullptr;  ///< The step counter, if any: one float32 element.
  uint32_t first_position = 0;          ///< Becomes Entry::first_position.
};

/// A view that borrows its sizes and strides, and so is cheap to make.
struct TensorRef {
  void* data = nullptr;
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;
  Device device;
  int ndim = 0;
  DType dtype = DType::kFloat32;
};

/// A Row made of TensorRefs.
struct RefRow {
  const TensorRef* refs[kMaxLists] = {};
  const TensorRef* counter = nullptr;
  uint32_t first_position = 0;
};

/// Entries that one kernel can take: all have one dtype in their first list, and one in their last.
/// The two differ only in a copy that converts.
struct TypedBatch {
  Batch entries;
  DType dtype;
  DType last_dtype;
};

constexpr bool is_16_bit(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

/// Checks rows, and sorts them into batches by device and dtype.
///
/// With many small tensors, this work on the host is most of a call. So a caller streams its rows
/// through add(), which looks at each once and keeps only addresses; the one plan then both sizes
/// the workspace and runs. The lists may mix dtypes and span devices.
class ListPlan {
 public:
  /// Entries that run together, or a single one that is copied through the workspace.
  struct Part {
    Device device;
    DType dtype;
    DType last_dtype;
    bool has_gaps = false;
    std::vector<Entry> entries = {};
    std::vector<TensorView> staged = {};  ///< The copied entry's view in each list, or empty.
  };

  /// `dtypes` are those that the first list may have. At most `count` rows may be added.
  ListPlan(const char* op, std::span<const ListRole> roles, DTypeSet dtypes, size_t count);

  /// Throws unless partners agree in shape, device and dtype. The views need not outlive the call.
  /// `index` names the row in errors, and is the tensor's number in a functor's begin().
  void add(int64_t index, const Row& row);

  /// A faster add() for a regular row: one whose tensors are dense in one order, aligned and not
  /// empty, and whose counter is 0-d. For any other row, valid or not, it does nothing and returns
  /// false.
  [[nodiscard]] bool add_if_regular(int64_t index, const RefRow& row);

  /// For a plan of one list. Adds, as its next row, one tensor of the regular row that `other` has
  /// just accepted.
  void add_partner_of(const ListPlan& other, int list, DType dtype);

  /// Adds whole lists, one for each role.
  void add_lists(std::span<const TensorList> lists);

  /// Throws unless `length`, that of the list called `name`, equals the first list's.
  void check_length(const char* name, size_t length) const;

  /// Checks a tensor of one float element that goes with every row, such as a learning rate.
  void check_shared_scalar(const char* name, const TensorView& scalar) const;

  /// Throws for a tensor that has elements but null data. Only a query for the workspace's size
  /// may have one.
  void check_memory() const;

  /// Throws unless run() would do every row in this context.
  void check_context(const Context& ctx) const;

  /// Turns each complex tensor that has been added into a real one of twice the length.
  void view_complex_as_real();

  /// Calls `kernel` until each row on ctx.device has been in one batch, after any earlier row that
  /// writes the same tensor.
  void run(const Context& ctx, FunctionRef<void(const TypedBatch&, const Queue&)> kernel) const;

  [[nodiscard]] const char* op() const { return op_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t chunks() const { return chunks_; }
  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }
  [[nodiscard]] std::span<const Part> parts() const { return parts_; }
  /// The rows' devices, in order of first appearance.
  [[nodiscard]] std::span<const Device> devices() const { return devices_; }

 private:
  /// Finds repeats without allocating for each tensor, as std::unordered_set would.
  class AddressSet {
   public:
    explicit AddressSet(size_t most);

    /// Adds `address`, and returns whether it was there already. If so, all others are forgotten.
    bool repeats(const void* address);

   private:
    std::vector<const void*> addresses_;
    std::vector<uint32_t> slots_;  ///< A hash table of places in addresses_, counted from 1.
    uint32_t forgotten_ = 0;       ///< A slot that holds this or less is empty.
  };

  /// Throws for a wrong row. Returns whether its tensors fill their memory in one order.
  bool check(int64_t index, const Row& row);
  Part& append(const Entry& entry, Device device, DType dtype, DType last_dtype, bool in_place);
  Part& part_for(Device device, DType dtype, DType last_dtype, bool has_gaps);
  Part& new_part(Device device, DType dtype, DType last_dtype);
  size_t run_staged(const Part& part, const Context* ctx,
                    FunctionRef<void(const TypedBatch&, const Queue&)> kernel) const;

  const char* op_;
  ListRole roles_[kMaxLists] = {};
  int list_count_;
  int first_written_ = -1;
  bool converts_;
  DTypeSet dtypes_;
  size_t count_;
  AddressSet written_;
  std::vector<Part> parts_;
  size_t open_parts_ = 0;  ///< The first part that may still grow. A repeat closes them all.
  size_t last_part_ = 0;
  std::vector<std::shared_ptr<Gaps>> gaps_;  ///< What the entries point to.
  std::vector<Device> devices_;
  int64_t size_ = 0;
  int64_t chunks_ = 0;
  size_t workspace_bytes_ = 0;
  ArgName without_memory_ = nullptr;
};

}  // namespace rabbet::detail
