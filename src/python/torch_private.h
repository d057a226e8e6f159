// All that the C++ code knows of PyTorch's insides. rabbet/_torch/private.py is its counterpart.
//
// Through Python, and through DLPack's exchange API too, each question about a tensor copies its
// handle or retakes the GIL, which costs several times the answer. So the functions behind them are
// looked up by their mangled names, which spell out their arguments. This needs no header and ties
// the module to no version: where a name is missing or a probe fails, torch.cpp asks through
// Python. For long lists even those calls are most of the time, so TensorFields reads the answers
// from the tensors' memory.
#pragma once

#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <algorithm>
#include <optional>
#include <span>

#include "core/multi_tensor.h"
#include "python/dlpack.h"

namespace rabbet::python {

/// The memory that a tensor is a view of.
struct Storage {
  uintptr_t address;
  int64_t bytes;
};

/// An at::Tensor, which is one pointer: to a c10::TensorImpl, seen here as its words.
struct TensorWords {
  const uintptr_t* const* words = nullptr;

  TensorWords() = default;
  TensorWords(nb::handle tensor) : TensorWords(of(tensor)) {}

  /// The Python object's own, which is its first member. PyTorch's functions take it by reference.
  static const TensorWords& of(nb::handle tensor) {
    return *reinterpret_cast<const TensorWords*>(tensor.ptr() + 1);
  }

  explicit operator bool() const { return words != nullptr; }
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
    if (view_alone_ != nullptr) return view_alone_(TensorWords::of(tensor), out);
    view_with_flag_(TensorWords::of(tensor), out, false);
  }

  [[nodiscard]] bool is_neg(nb::handle tensor) const { return is_neg_(TensorWords::of(tensor)); }
  [[nodiscard]] bool requires_grad(nb::handle tensor) const {
    return requires_grad_(address_of(tensor));
  }

  /// Empty for a tensor that has none, such as a sparse one.
  static Storage storage(TensorWords tensor) {
    const uintptr_t* words = part_of(tensor, kStorageWord);
    if (words == nullptr) return {};
    return {words[kAddressWord], static_cast<int64_t>(words[kBytesWord])};
  }

  void bump_versions(std::span<const nb::handle> tensors) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (i + 24 < tensors.size()) __builtin_prefetch(&TensorWords::of(tensors[i + 24]));
      if (i + 16 < tensors.size()) {
        for (const int word : {kVersionWord, kLineWords[3]}) prefetch_word(tensors[i + 16], word);
      }
      if (i + 8 < tensors.size()) __builtin_prefetch(part_of(tensors[i + 8], kVersionWord));
      if (!is_inference_(TensorWords::of(tensors[i]))) bump_version_(TensorWords::of(tensors[i]));
    }
  }

  // Long lists are bound by chains of cache misses: on the Python object, on the C++ tensor, and on
  // what that points to. These hints let the misses of many tensors overlap. They must be inlined:
  // g++ drops a call of a function that does nothing but prefetch.

  [[gnu::always_inline]] static void prefetch_tensor(TensorWords tensor) {
    for (const int word : kLineWords) prefetch_word(tensor, word);
  }
  [[gnu::always_inline]] static void prefetch_storage(TensorWords tensor) {
    prefetch_part(tensor, kStorageWord, kAddressWord, kBytesWord + 1);
  }
  [[gnu::always_inline]] static void prefetch_autograd(TensorWords tensor) {
    prefetch_part(tensor, kAutogradWord, kGradWord, kGradWord);
  }

 private:
  friend class TensorFields;

  // Places in c10::TensorImpl, in words. Probes confirm the storage's and autograd's; a mistake in
  // another wastes a hint and no more.
  static constexpr int kLineWords[] = {2, 9, 16, 22};
  static constexpr int kStorageWord = 2;
  static constexpr int kAutogradWord = 3;
  static constexpr int kVersionWord = 5;
  // Places in c10::StorageImpl, which the probe confirms too.
  static constexpr int kAddressWord = 2;
  static constexpr int kBytesWord = 6;
  // The place of the gradient in torch::autograd::AutogradMeta.
  static constexpr int kGradWord = 5;

  static const void* address_of(TensorWords tensor) {
    return static_cast<const void*>(tensor.words);
  }
  static const uintptr_t* part_of(TensorWords tensor, int word) { return tensor.words[word]; }

  [[gnu::always_inline]] static void prefetch_word(TensorWords tensor, int word) {
    __builtin_prefetch(static_cast<const void*>(tensor.words + word));
  }
  [[gnu::always_inline]] static void prefetch_part(TensorWords tensor, int word, int first,
                                                   int last) {
    const uintptr_t* part = part_of(tensor, word);
    if (part == nullptr) return;
    __builtin_prefetch(part + first);
    __builtin_prefetch(part + last);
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
  void (*view_alone_)(const TensorWords&, dlpack::Tensor*) = nullptr;
  void (*view_with_flag_)(const TensorWords&, dlpack::Tensor*, bool read_only) = nullptr;
  bool (*is_neg_)(const TensorWords&) = nullptr;
  bool (*is_inference_)(const TensorWords&) = nullptr;
  void (*bump_version_)(const TensorWords&) = nullptr;
  bool (*requires_grad_)(const void* impl) = nullptr;
};

/// Reads tensors from their fields, without a call.
///
/// Two words of a tensor hold its dtype, device, layout and every flag that changes what its memory
/// means. They are never decoded here. The first tensor of each kind, which is each value of the
/// two words, is read through PyTorch, and the answers that follow from the kind are kept. The
/// address, the sizes and the storage's length are read anew from every tensor.
class TensorFields {
  using Internals = TorchInternals;

 public:
  /// `samples` are those of rabbet._torch.private.samples(). Each field that is used is compared
  /// with what PyTorch says of them.
  static std::optional<TensorFields> find(const Internals& internals, nb::handle samples) {
    if (samples.is_none()) return {};
    const auto sample = [&](const char* name) -> nb::object { return samples[name]; };
    const nb::object view = sample("view");
    dlpack::Tensor seen;
    internals.view(view, &seen);
    TensorFields fields;
    fields.sizes_word_ = seen.shape - reinterpret_cast<const int64_t*>(TensorWords(view).words);
    // The fields before the sizes differ by a word or so between versions.
    if (fields.sizes_word_ < 8 || fields.sizes_word_ > 10) return {};

    const auto differs = [&](const char* name) {
      return fields.kind_of(sample(name)) != fields.kind_of(view);
    };
    const int64_t* sizes = fields.sizes_of(view);
    const uintptr_t* autograd = Internals::part_of(sample("with_grad"), Internals::kAutogradWord);
    const nb::object grad = sample("with_grad").attr("grad");
    const bool as_expected =
        sizes[kAxes] == seen.ndim && sizes + kStrides == seen.strides &&
        sizes[kOffset] == nb::cast<int64_t>(view.attr("storage_offset")()) &&
        sizes[kPythonObject] == reinterpret_cast<intptr_t>(view.ptr()) && differs("other_dtype") &&
        differs("negated") && has_plain_storage(view) && !has_plain_storage(sample("lazy_clone")) &&
        autograd != nullptr &&
        autograd[Internals::kGradWord] == reinterpret_cast<uintptr_t>(Internals::address_of(grad));
    return as_expected ? std::optional(fields) : std::nullopt;
  }

  /// Returns false for a tensor of a new kind, and for one that PyTorch must see or that is wrong.
  [[gnu::always_inline]] bool read(TensorWords tensor, detail::TensorRef& ref) const {
    const Learned& learned = learned_[place_of(kind_of(tensor))];
    const int64_t* sizes = sizes_of(tensor);
    if (learned.element_bytes == 0 || sizes[kAxes] > kStrides || !has_plain_storage(tensor)) {
      return false;
    }
    int64_t last = sizes[kOffset];
    for (int axis = 0; axis < sizes[kAxes]; ++axis) {
      last += (sizes[axis] - 1) * sizes[kStrides + axis];
    }
    const Storage storage = Internals::storage(tensor);
    if (storage.address == 0 || (last + 1) * learned.element_bytes > storage.bytes) return false;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a storage's address is kept as a number
    auto* start = reinterpret_cast<char*>(storage.address);
    // Assigned as a whole, the ref would pass through the stack in pieces that stall the loads.
    ref.data = start + sizes[kOffset] * learned.element_bytes;
    ref.shape = sizes;
    ref.strides = sizes + kStrides;
    ref.device = learned.device;
    ref.ndim = static_cast<int>(sizes[kAxes]);
    ref.dtype = learned.dtype;
    return true;
  }

  /// `ref` is what PyTorch says of a tensor whose memory means just that.
  void learn(nb::handle tensor, const detail::TensorRef& ref) {
    const Kind kind = kind_of(tensor);
    const auto gpu = static_cast<int8_t>(kind.first >> kDeviceIndexBit);
    if (ref.shape != sizes_of(tensor) || (ref.device.is_cuda() && gpu != ref.device.index) ||
        learned_[place_of(kind)].element_bytes != 0) {
      return;
    }
    // Half of the table stays empty, so that every search in it ends soon.
    if (++learned_count_ > kPlaces / 2) {
      std::ranges::fill(learned_, Learned{});
      learned_count_ = 1;
    }
    Learned& learned = learned_[place_of(kind)];
    learned = {kind, ref.device, ref.dtype, static_cast<uint8_t>(size_of(ref.dtype))};
    detail::TensorRef again;
    if (!read(tensor, again) || again.data != ref.data || again.strides != ref.strides) {
      learned = {};
      --learned_count_;
    }
  }

  /// The C++ tensor that is `tensor.grad`, or null. Without a gradient it may also be a placeholder
  /// that has no Python object.
  [[gnu::always_inline]] static const void* grad_of(TensorWords tensor) {
    const uintptr_t* autograd = Internals::part_of(tensor, Internals::kAutogradWord);
    if (autograd == nullptr) return nullptr;
    return reinterpret_cast<const void* const*>(autograd)[Internals::kGradWord];
  }

  /// Where a C++ tensor keeps its Python object. That is null until Python first asks for it, and
  /// from then on lives as long as anything else holds the tensor.
  [[nodiscard]] PyObject* const* python_object_of(const void* impl) const {
    return static_cast<PyObject* const*>(impl) + sizes_word_ + kPythonObject;
  }

 private:
  // Places in c10::TensorImpl, in words from the first size. Up to five sizes are kept there.
  static constexpr int kPythonObject = -2;
  static constexpr int kAxes = -1;
  static constexpr int kStrides = 5;
  static constexpr int kOffset = 10;
  static constexpr int kKind = 12;
  static constexpr int kDeviceIndexBit = 24;

  static constexpr int kPlaceBits = 7;
  static constexpr int kPlaces = 1 << kPlaceBits;

  using Kind = std::pair<uint64_t, uint64_t>;

  struct Learned {
    Kind kind;
    Device device;
    DType dtype = DType::kFloat32;
    uint8_t element_bytes = 0;  ///< It is 0 in an empty place.
  };

  [[nodiscard]] const int64_t* sizes_of(TensorWords tensor) const {
    return reinterpret_cast<const int64_t*>(tensor.words) + sizes_word_;
  }

  [[nodiscard]] Kind kind_of(TensorWords tensor) const {
    return {sizes_of(tensor)[kKind], sizes_of(tensor)[kKind + 1]};
  }

  /// The kind's place in the table, or else the empty one that it would take.
  [[nodiscard]] size_t place_of(Kind kind) const {
    size_t place = (kind.first ^ kind.second) * detail::kGoldenRatio >> (64 - kPlaceBits);
    while (learned_[place].kind != kind && learned_[place].element_bytes != 0) {
      place = (place + 1) % kPlaces;
    }
    return place;
  }

  /// Seven flags follow a storage's length. The second says that it can be resized. Any other asks
  /// for something before its address is used, such as the copy that a lazy clone has put off.
  static bool has_plain_storage(TensorWords tensor) {
    const uintptr_t* storage = Internals::part_of(tensor, Internals::kStorageWord);
    return storage != nullptr && (storage[Internals::kBytesWord + 1] & 0x00ffffffffff00ff) == 0;
  }

  ptrdiff_t sizes_word_ = 0;
  int learned_count_ = 0;
  Learned learned_[kPlaces];
};

}  // namespace rabbet::python
