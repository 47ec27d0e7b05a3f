// torchnorm._C: loading backends, facts about the build, launch plans, and the short way to the
// operators. Importing it registers them with the dispatcher.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "bindings/borrowed.h"
#include "bindings/operators.h"
#include "cpu/pages.h"

namespace py = pybind11;
using namespace py::literals;

namespace torchnorm {
namespace {

template <size_t N>
std::vector<std::string> strings(const char* const (&names)[N]) {
  return {names, names + N};
}

py::dict plan(bool cuda, int device, const std::vector<int64_t>& sizes,
              const std::vector<int64_t>& strides, int element, int64_t channel_dim, int64_t groups,
              bool masked, bool backward) {
  static constexpr bool kSomeMask = true;
  Call call;
  call.shape = shape_of(sizes, strides, channel_dim, groups);
  if (call.shape.elements() == 0) throw py::value_error("an empty input has no plan");
  call.dtype = element == 8 ? DType::kFloat64 : element == 4 ? DType::kFloat32 : DType::kFloat16;
  call.mask = masked ? &kSomeMask : nullptr;
  const PlanReport report = backend_for(cuda).plan(call, backward, make_host(device));
  return py::dict("strategy"_a = report.strategy, "slabs"_a = report.tiling.slabs,
                  "slab_channels"_a = report.tiling.slab_channels, "parts"_a = report.tiling.parts,
                  "workers"_a = report.workers, "block_threads"_a = report.block_threads,
                  "shared_bytes"_a = report.shared_bytes, "on_chip"_a = report.on_chip);
}

// Defines `name` to run the operator and return True, or to return False if the call must go
// through the dispatcher: a mode or the profiler is watching, or a tensor cannot be borrowed.
template <class Result, class... Arguments>
void define_shortcut(py::module_& m, const char* name, Result (*function)(Arguments...)) {
  const py::object torch = py::module_::import("torch").attr("_C");
  const std::array<py::object, 3> watchers{torch.attr("_len_torch_dispatch_stack"),
                                           torch.attr("_is_torch_function_mode_enabled"),
                                           torch.attr("_autograd").attr("_profiler_enabled")};
  m.def(name, [function, watchers](Arguments... arguments) {
    for (const py::object& watching : watchers) {
      if (py::bool_(watching())) return false;
    }
    try {
      const py::gil_scoped_release unlocked;
      if constexpr (std::is_void_v<Result>) {
        function(arguments...);
        return true;
      } else {
        return function(arguments...);
      }
    } catch (const OutOfMemory&) {
      return false;  // nothing has changed, and the other way raises torch's type of error
    }
  });
  m.def(name, [](const py::args&) { return false; });
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  std::vector<std::string> activations;
  for (const CurveFacts& curve : kCurves) activations.emplace_back(curve.name);
  m.attr("activations") = activations;
  m.attr("strategies") = strings(kStrategyNames);
  m.attr("compiler") = __VERSION__;
  m.attr("cuda_architectures") = TN_CUDA_ARCHITECTURES;
  m.def("load_backend", &load_backend, "cuda"_a, "path"_a);
  m.def("ask_for_huge_pages", &cpu::ask_for_huge_pages, "address"_a, "bytes"_a);
  m.def("serves_scalers", [] { return backend_for(false).extremes != nullptr; });
  define_shortcut(m, "forward_into", &forward_into<Borrowed>);
  define_shortcut(m, "backward_into", &backward_into<Borrowed>);
  define_shortcut(m, "transpose_into", &transpose_into<Borrowed>);
  m.def("expect_collectives", &expect_collectives);
  m.def("plan", &plan);
  m.def("exchange_strategy", [](int strategy) {
    return static_cast<int>(exchange_strategy(static_cast<Strategy>(strategy)));
  });
}

}  // namespace torchnorm
