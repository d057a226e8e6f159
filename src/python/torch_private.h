// All that the C++ code knows of PyTorch's insides. rabbet/_torch/private.py is its counterpart.
//
// Through Python, and through DLPack's exchange API too, each question about a tensor copies its
// handle or retakes the GIL, which costs several times the answer. So the functions behind them are
// looked up by their mangled names, which spell out their arguments. This needs no header and ties
// the module to no version: where a name is missing or a probe fails, torch.cpp asks through
// Python.
#pragma once

#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <span>

#include "python/dlpack.h"

namespace rabbet::python {

/// The memory that a tensor is a view of.
struct Storage {
  uintptr_t address;
  int64_t bytes;
};

class TorchInternals {
 public:
  /// `inside` is any address in PyTorch's Python library, and `probe` a tensor with some memory.
  static std::optional<TorchInternals> find(const void* inside, nb::handle probe) {
    Dl_info found;
    if (!has_expected_layout(probe) || dladdr(inside, &found) == 0) return {};
    void* library = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    const auto has = [&]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
      return function != nullptr;
    };
    TorchInternals calls;
    if (library != nullptr &&
        (has(calls.view_with_flag_, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb") ||
         has(calls.view_alone_, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor")) &&
        has(calls.is_neg_, "_ZN2at6native6is_negERKNS_6TensorE") &&
        has(calls.is_inference_, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
        has(calls.bump_version_, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
        has(calls.requires_grad_, "_ZNK3c1010TensorImpl13requires_gradEv")) {
      return calls;
    }
    return {};
  }

  /// What the exchange API's view() calls. Throws for a tensor that DLPack cannot describe.
  void view(nb::handle tensor, dlpack::Tensor* out) const {
    if (view_alone_ != nullptr) return view_alone_(of(tensor), out);
    view_with_flag_(of(tensor), out, false);
  }

  [[nodiscard]] bool is_neg(nb::handle tensor) const { return is_neg_(of(tensor)); }
  [[nodiscard]] bool requires_grad(nb::handle tensor) const {
    return requires_grad_(address_of(tensor));
  }

  /// Empty for a tensor that has none, such as a sparse one.
  static Storage storage(nb::handle tensor) {
    const uintptr_t* words = part_of(tensor, kStorageWord);
    if (words == nullptr) return {};
    return {words[kAddressWord], static_cast<int64_t>(words[kBytesWord])};
  }

  void bump_versions(std::span<const nb::object> tensors) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (i + 24 < tensors.size()) __builtin_prefetch(&of(tensors[i + 24]));
      if (i + 16 < tensors.size()) {
        for (const int word : {kVersionWord, kLineWords[3]}) prefetch_word(tensors[i + 16], word);
      }
      if (i + 8 < tensors.size()) __builtin_prefetch(part_of(tensors[i + 8], kVersionWord));
      if (!is_inference_(of(tensors[i]))) bump_version_(of(tensors[i]));
    }
  }

  // Long lists are bound by chains of cache misses: on the Python object, on the C++ tensor, and on
  // what that points to. These hints let the misses of many tensors overlap. They must be inlined:
  // g++ drops a call of a function that does nothing but prefetch.

  [[gnu::always_inline]] static void prefetch_tensor(nb::handle tensor) {
    for (const int word : kLineWords) prefetch_word(tensor, word);
  }
  [[gnu::always_inline]] static void prefetch_storage(nb::handle tensor) {
    prefetch_part(tensor, kStorageWord);
  }
  [[gnu::always_inline]] static void prefetch_autograd(nb::handle tensor) {
    prefetch_part(tensor, kAutogradWord);
  }

 private:
  /// at::Tensor, which is the first member of the Python object.
  struct Tensor {
    const uintptr_t* const* impl;
  };

  // Places in c10::TensorImpl, in words. Only the storage's is relied on, and a probe confirms it;
  // a mistake in another wastes a hint and no more.
  static constexpr int kLineWords[] = {0, 8, 16, 22};
  static constexpr int kStorageWord = 2;
  static constexpr int kAutogradWord = 3;
  static constexpr int kVersionWord = 5;
  // Places in c10::StorageImpl, which the probe confirms too.
  static constexpr int kAddressWord = 2;
  static constexpr int kBytesWord = 6;

  static const Tensor& of(nb::handle tensor) {
    return *reinterpret_cast<const Tensor*>(tensor.ptr() + 1);
  }
  static const void* address_of(nb::handle tensor) {
    return static_cast<const void*>(of(tensor).impl);
  }
  static const uintptr_t* part_of(nb::handle tensor, int word) { return of(tensor).impl[word]; }

  [[gnu::always_inline]] static void prefetch_word(nb::handle tensor, int word) {
    __builtin_prefetch(static_cast<const void*>(of(tensor).impl + word));
  }
  [[gnu::always_inline]] static void prefetch_part(nb::handle tensor, int word) {
    const uintptr_t* part = part_of(tensor, word);
    if (part == nullptr) return;
    __builtin_prefetch(part + 2);
    __builtin_prefetch(part + 7);
  }

  /// Each pointer is compared with what Python says of it before it is followed.
  static bool has_expected_layout(nb::handle probe) {
    const auto reported = [](nb::handle object) {
      return PyLong_AsVoidPtr(nb::getattr(object, "_cdata", nb::int_(0)).ptr());
    };
    const nb::object memory = probe.attr("untyped_storage")();
    return reported(probe) == address_of(probe) &&
           reported(memory) == part_of(probe, kStorageWord) &&
           storage(probe).address == nb::cast<uintptr_t>(memory.attr("data_ptr")()) &&
           storage(probe).bytes == nb::cast<int64_t>(memory.attr("nbytes")());
  }

  /// A version of PyTorch has one of these two.
  void (*view_alone_)(const Tensor&, dlpack::Tensor*) = nullptr;
  void (*view_with_flag_)(const Tensor&, dlpack::Tensor*, bool read_only) = nullptr;
  bool (*is_neg_)(const Tensor&) = nullptr;
  bool (*is_inference_)(const Tensor&) = nullptr;
  void (*bump_version_)(const Tensor&) = nullptr;
  bool (*requires_grad_)(const void* impl) = nullptr;
};

}  // namespace rabbet::python
