// Reading a PyTorch optimizer's options, for the bindings of its step.
#pragma once

#include <algorithm>
#include <optional>
#include <sstream>
#include <string_view>
#include <unordered_map>

#include "ops/optim/kernels.h"
#include "python/call.h"

namespace rabbet::python {

/// A string literal as a Python string that lives for ever. Making and hashing each group's keys
/// anew would slow an optimizer that has a group for each parameter. The GIL guards the table.
inline Any interned(const char* literal) {
  static std::unordered_map<const char*, Any> strings;
  Any& string = strings[literal];
  if (!string.is_valid()) string = PyUnicode_InternFromString(literal);
  if (!string.is_valid()) throw nb::python_error();
  return string;
}

/// dict[key], borrowed, or null if there is no such dict, or it has nothing or None there.
inline PyObject* peek(Any dict, Any key) {
  if (!dict.is_valid() || !(PyDict_CheckExact(dict.ptr()) || PyDict_Check(dict.ptr())))
    return nullptr;
  PyObject* item = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (item == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return item == Py_None ? nullptr : item;
}

/// The same as a new reference, which is invalid in place of null.
inline nb::object lookup(Any dict, Any key) { return nb::borrow(peek(dict, key)); }

/// A parameter group, as a rule's read() sees it.
struct GroupOptions {
  Call& call;
  Any group;

  [[nodiscard]] nb::object item(const char* key) const { return group[interned(key)]; }
  [[nodiscard]] double real(const char* key) const { return call.real(key, item(key)); }
  [[nodiscard]] double real(const char* key, int place) const {
    return call.real({key, place}, item(key)[place]);
  }
  [[nodiscard]] bool flag(const char* key) const { return is_truthy(item(key)); }

  /// Adds to `options` what the group says whatever its rule. Returns its lr if that is on a GPU,
  /// and otherwise None.
  [[nodiscard]] nb::object read_into(detail::StepOptions& options) const {
    // Muon's groups have the keys of torch's, which has no such option.
    const nb::object maximize = lookup(group, interned("maximize"));
    options.maximize = maximize.is_valid() && is_truthy(maximize);
    nb::object lr = item("lr");
    const auto value = call.scalar("lr", lr);
    if (!std::holds_alternative<double>(value)) return lr;
    options.lr = std::get<double>(value);
    return nb::none();
  }
};

inline detail::StepOptions read_extras(const Call& call, Any optimizer) {
  constexpr const char* kPrecisions[] = {"native", "master", "stochastic"};
  const nb::str precision(optimizer.attr(interned("precision")));
  const auto* found = std::ranges::find(kPrecisions, std::string_view(precision.c_str()));
  if (found == std::end(kPrecisions)) {
    throw ValueError(call.op(), "precision is '", precision.c_str(),
                     "'; expected 'native', 'master' or 'stochastic'.");
  }
  const auto ema_decay = call.optional_real("ema_decay", optimizer.attr(interned("ema_decay")));
  const auto most = call.optional_real("max_grad_norm", optimizer.attr(interned("max_grad_norm")));
  detail::StepOptions options{
      .has_ema = ema_decay.has_value(),
      .ema_decay = ema_decay.value_or(0),
      .precision = static_cast<optim::Precision>(found - kPrecisions),
      .seed = PyLong_AsUnsignedLongLongMask(optimizer.attr(interned("seed")).ptr())};
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  options.max_grad_norm = most.value_or(options.max_grad_norm);
  return options;
}

/// Reads None, or a tensor of one float element, which is copied to `device` if it is elsewhere.
inline std::optional<TensorView> beside(Call& call, const char* name, Any tensor, Device device) {
  if (tensor.is_none()) return {};
  TensorView view = call.input(name, tensor);
  if (view.device != device) {
    std::ostringstream wanted;
    wanted << device;
    const nb::object copy = tensor.attr("to")(wanted.str().c_str());
    call.hold(copy);
    view = call.input(name, copy);
  }
  const detail::Checker check(call.op(), name, view);
  check.input(name, view, detail::kFloats);
  check.one_aligned_element(name, view);
  return view;
}

/// The part of bind_optim that is in matrices/bind.cpp.
void bind_matrix_passes(nb::module_& module);

}  // namespace rabbet::python
