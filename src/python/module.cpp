// rabbet._C: private to the package, whose functions give it defaults, types and documentation.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <sstream>

#include "core/backend.h"
#include "core/interrupt.h"
#include "cpu/isa.h"
#include "cuda/device.h"
#include "product/portable_plan.h"
#include "python/call.h"
#include "rabbet/runtime.h"

namespace rabbet::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

/// Runs Python's signal handlers, which only the main thread does. The others stay away from the
/// GIL: a daemon thread that asks for it while the interpreter exits is killed where it stands.
void install_signal_check() {
  static const auto kMainThread =
      nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  detail::set_interrupt_check([] {
    if (PyThread_get_thread_ident() != kMainThread) return;
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

nb::list describe_devices() {
  nb::list described;
  for (const DeviceInfo& info : devices()) {
    std::ostringstream device;
    device << info.device;
    described.append(nb::make_tuple(device.str(), info.name, info.path));
  }
  return described;
}

nb::object choose_threads(Any n) {
  set_num_threads(Call("rabbet.set_num_threads").integer("n", n));
  return nb::none();
}

/// The handle of the stream that work on this array would go to, or 0 off the GPU. It is None when
/// the work would be recorded instead, in a CUDA graph or by one of PyTorch's tracers.
nb::object stream_of(Any object) {
  Framework framework = Framework::kTorch;
  Device device;
  if (!is_tensor(object)) {
    TensorView view;
    framework = read_array("rabbet", "the array", object, view).framework;
    device = view.device;
  } else if (const auto found = device_of_tensor(object)) {
    device = *found;
  } else {
    return nb::none();
  }
  void* stream = device.is_cuda() ? current_stream(framework, device) : nullptr;
  // The default stream cannot be captured.
  if (stream != nullptr) {
    const detail::gpu::DeviceGuard guard(device);
    if (detail::gpu::is_capturing(stream)) return nb::none();
  }
  return nb::int_(reinterpret_cast<uintptr_t>(stream));
}

nb::object shape_of(Any object) {
  return as_tuple(Call("rabbet").input("the array", object).shape);
}

bool is_capturing(Any object) { return stream_of(object).is_none(); }

void force_tiles(const std::optional<std::tuple<int, int, int, int, int, int>>& given) {
  if (!given) return detail::force_hopper_tiles(nullptr);
  const auto [warpgroups, columns, down, across, budget, splits] = *given;
  const detail::HopperTiles tiles{warpgroups, columns, down, across, budget, splits};
  detail::force_hopper_tiles(&tiles);
}

/// Every call asks this first, so it is a plain C function, without nanobind's dispatch.
void bind_torch_needs(nb::module_& module) {
  constexpr auto kCall = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      return PyLong_FromLong(torch_needs(std::span(arguments, count)));
    } catch (nb::python_error& error) {
      error.restore();
      return nullptr;
    }
  };
  // Python's own way to store a function of another signature than PyCFunction's.
  static PyMethodDef method{"torch_needs",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kCall)),
                            METH_FASTCALL, nullptr};
  module.attr("torch_needs") = nb::steal(PyCFunction_New(&method, nullptr));
  module.attr("NEEDS_DISPATCHER") = kNeedsDispatcher;
  module.attr("NEEDS_GRADIENT") = kNeedsGradient;
  module.attr("NEEDS_TANGENTS") = kNeedsTangents;
  module.attr("NEEDS_TRANSFORM") = kNeedsTransform;
}

void bind_runtime(nb::module_& module) {
  nb::register_exception_translator(translate);
  install_signal_check();
  nb::list names;
  for (int code = 0; code < detail::kDTypeCount; ++code)
    names.append(name_of(static_cast<DType>(code)));
  module.attr("DTYPE_NAMES") = nb::tuple(names);

  nb::list isas;
  for (const char* name : detail::cpu::isa_names()) isas.append(name);
  module.attr("ISA_NAMES") = nb::tuple(isas);
  nb::list main_isas;
  for (const char* name : detail::cpu::main_isa_names()) main_isas.append(name);
  module.attr("MAIN_ISA_NAMES") = nb::tuple(main_isas);

  module.def("version", version);
  module.def("cpu_isa", cpu_isa);
  module.def("num_threads", num_threads);
  module.def("gpu_problem", gpu_problem);
  module.def("cuda_built", cuda_built);
  module.def("devices", describe_devices);
  define(module, "set_num_threads", choose_threads);
  module.def("register_arrays", register_arrays);
  module.def("register_torch", register_torch);
  module.def("use_torch_internals", use_torch_internals);
  bind_torch_needs(module);
  module.def("shape_of", shape_of);
  module.def("stream_of", stream_of);
  module.def("is_capturing", is_capturing);
  module.def("limit_paths", detail::limit_paths);
  module.def("force_hopper_tiles", force_tiles, nb::arg().none());
  module.def("force_portable_tile", detail::force_portable_tile);
}

}  // namespace
}  // namespace rabbet::python

NB_MODULE(_C, module) {  // NOLINT(performance-unnecessary-value-param): the macro's signature
  using namespace rabbet::python;
  bind_runtime(module);
  bind_bits(module);
  bind_foreach(module);
  bind_mhc(module);
  bind_optim(module);
  bind_quant(module);
  bind_search(module);
  bind_sparse(module);
}
