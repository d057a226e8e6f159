// PyTorch's own C++ functions for what a long list asks of every tensor.
//
// Through Python, and through DLPack's exchange API too, each such question copies the tensor's
// handle or retakes the GIL, which costs several times the answer. So the functions behind them are
// looked up by their mangled names, which spell out their arguments. This needs no header and ties
// the module to no version: where a name is missing, rabbet goes through Python.
#pragma once

#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <optional>

#include "python/dlpack.h"

namespace rabbet::python {

struct TorchCalls {
  /// at::Tensor, which is the first member of the Python object.
  struct Tensor {
    const char* impl;
  };

  static const Tensor& of(nanobind::handle tensor) {
    return *reinterpret_cast<const Tensor*>(tensor.ptr() + 1);
  }

  /// `inside` is any address in PyTorch's Python library, and `probe` any tensor.
  static std::optional<TorchCalls> find(const void* inside, nanobind::handle probe) {
    const nanobind::object address = nanobind::getattr(probe, "_cdata", nanobind::int_(0));
    Dl_info found;
    if (PyLong_AsVoidPtr(address.ptr()) != of(probe).impl || dladdr(inside, &found) == 0) return {};
    void* library = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    const auto has = [&]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
      return function != nullptr;
    };
    TorchCalls calls{};
    if (library != nullptr &&
        (has(calls.view_with_flag, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb") ||
         has(calls.view_alone, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor")) &&
        has(calls.is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
        has(calls.is_inference, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
        has(calls.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
        has(calls.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv")) {
      return calls;
    }
    return {};
  }

  /// What the exchange API's view() calls. Throws for a tensor that DLPack cannot describe.
  void view(const Tensor& tensor, dlpack::Tensor* out) const {
    if (view_alone != nullptr) return view_alone(tensor, out);
    view_with_flag(tensor, out, false);
  }

  /// A version of PyTorch has one of these two.
  void (*view_alone)(const Tensor&, dlpack::Tensor*);
  void (*view_with_flag)(const Tensor&, dlpack::Tensor*, bool read_only);
  bool (*is_neg)(const Tensor&);
  bool (*is_inference)(const Tensor&);
  void (*bump_version)(const Tensor&);
  bool (*requires_grad)(const void* impl);
};

}  // namespace rabbet::python
