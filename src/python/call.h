// One call from Python: its arguments, the results that it makes, and its launch.
//
// Results are only described at first, and allocated once the operator has accepted its arguments,
// so a size past a limit is refused before any memory is asked for. A call on outlines, which stand
// for tensors without memory, stops there and returns None.
#pragma once

#include <nanobind/nanobind.h>

#include <complex>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "python/arrays.h"
#include "python/torch.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::python {

class Call {
 public:
  explicit Call(const char* op) : op_(op) {}

  [[nodiscard]] const char* op() const { return op_; }

  /// The first array read decides the kind and the device of the results.
  TensorView input(ArgName name, nb::handle object);
  std::optional<TensorView> optional_input(ArgName name, nb::handle object);

  /// The items of a list or tuple, kept alive should another thread change it during the launch.
  nb::tuple hold_list(const char* name, nb::handle list);

  /// Keeps an object alive until the end of the call.
  void hold(nb::object object) { held_.push_back(std::move(object)); }
  void expect_to_hold(size_t count) { held_.reserve(held_.size() + count); }

  /// One element of such a list. An output is an array of the caller's that will be written; if it
  /// is a tensor, the call holds it.
  void read_input(ArgName name, nb::handle object, TensorView& view);
  void read_output(ArgName name, nb::handle object, TensorView& view);

  /// What those two do besides the view, for a tensor that a TensorBlock has read and that the call
  /// already holds.
  void note_tensor(Device device) { note(Framework::kTorch, device); }
  void note_written(ArgName name, nb::handle tensor);

  /// For a tensor that rabbet made and keeps, such as an optimizer's state: no one else has it in
  /// an autograd graph, or lazily negated.
  void read_own(ArgName name, nb::handle object, TensorView& view);

  /// Describes a new array in `slot`, which must stay where it is until the call has run.
  void result(TensorView& slot, const Dims& shape, DType dtype);
  /// As result(), unless the caller passed `out`.
  void result(TensorView& slot, const Dims& shape, DType dtype, nb::handle out);

  /// Puts None in the next place of the results.
  void no_result() { results_[result_count_++] = {nullptr, nb::none()}; }

  [[nodiscard]] int64_t integer(ArgName name, nb::handle object) const;
  [[nodiscard]] double real(ArgName name, nb::handle object) const;
  [[nodiscard]] std::optional<double> optional_real(ArgName name, nb::handle object) const;
  [[nodiscard]] std::complex<double> number(ArgName name, nb::handle object) const;
  [[nodiscard]] DType dtype(const char* name, nb::handle object, detail::DTypeSet accepted) const;

  /// A number of type T, or an array.
  template <class T>
  std::variant<T, TensorView> number_or_array(const char* name, nb::handle object) {
    if (is_array(object)) return input(name, object);
    if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(real(name, object));
    } else {
      const int64_t value = integer(name, object);
      if (!std::in_range<T>(value))
        throw ValueError(op_, name, " is ", value, ", which is out of range.");
      return static_cast<T>(value);
    }
  }

  /// A number or one float element, which is read now unless it is on a GPU.
  std::variant<double, TensorView> scalar(const char* name, nb::handle object);

  /// Checks, allocates, launches, and returns None, the result, or a tuple of the results.
  template <class Args>
  nb::object run(const Args& args, size_t (*workspace)(const Args&),
                 void (*function)(const Args&, const Context&)) {
    const size_t bytes = workspace(args);
    allocate_results();
    launch(device_, bytes, [&](const Context& ctx) { function(args, ctx); });
    return finish();
  }

  /// The steps of run(), for a call with several launches. One that writes to its arguments
  /// prepares them all before it starts any, so that a lack of memory changes nothing.
  Context prepare(Device device, size_t workspace_bytes);
  void launch(const Context& ctx, detail::FunctionRef<void(const Context&)> body);
  void launch(Device device, size_t workspace_bytes,
              detail::FunctionRef<void(const Context&)> body) {
    launch(prepare(device, workspace_bytes), body);
  }
  nb::object finish();

  [[nodiscard]] bool spans_devices() const { return spans_devices_; }

 private:
  struct Result {
    TensorView* slot;  ///< Null when there is nothing to allocate.
    nb::object array;
  };
  struct WriteBack {
    nb::object argument;
    nb::object copy;
  };
  static constexpr int kMostResults = 10;

  void note(Framework framework, Device device);
  void note(const Array& array, Device device);
  [[nodiscard]] Framework framework_on(Device device) const;
  void allocate_results();
  /// With arrays of both PyTorch and CuPy, the current stream of the one that does not run the
  /// call. Its arrays are written and freed in that stream's order.
  [[nodiscard]] std::optional<void*> other_stream(Framework framework, const Context& ctx) const;

  const char* op_;
  bool has_array_ = false;
  bool only_checks_ = false;  ///< An argument is an outline.
  bool spans_devices_ = false;
  bool mixes_gpu_frameworks_ = false;
  Framework framework_ = Framework::kNumPy;
  Device device_;
  std::optional<Framework> gpu_framework_;
  int result_count_ = 0;
  Result results_[kMostResults];
  const TensorView* out_ = nullptr;
  DType wanted_out_dtype_ = DType::kFloat32;
  std::vector<nb::object> held_;
  std::vector<nb::object> foreign_;  ///< Held for longer still: until the stream has passed them.
  std::vector<WriteBack> write_backs_;
  std::vector<nb::handle> written_tensors_;
  bool records_gradients_ = false;
};

inline bool is_truthy(nb::handle object) { return static_cast<bool>(nb::bool_(object)); }

void bind_bits(nb::module_& module);
void bind_foreach(nb::module_& module);
void bind_mhc(nb::module_& module);
void bind_optim(nb::module_& module);
void bind_quant(nb::module_& module);
void bind_search(nb::module_& module);
void bind_sparse(nb::module_& module);

/// A parameter that takes any object, None included: Call gives better errors than nanobind can.
using Any = nb::handle;

/// Defines a function of positional `Any` parameters.
template <class... Params>
void define(nb::module_& module, const char* name, nb::object (*function)(Params...)) {
  module.def(name, function, ((void)sizeof(Params), nb::arg().none())...);
}

}  // namespace rabbet::python
