// torchnorm._C: the entries to the kernels, loading backends, facts about the build, and plans.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/extras.h"
#include "bindings/passes.h"
#include "bindings/plans.h"
#include "cpu/pages.h"

using namespace pybind11::literals;

namespace torchnorm {
namespace {

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Refusal& refusal) {
    const py::object type = py::module_::import("torchnorm._C").attr("Refusal");
    const py::object error = type(std::string("torchnorm: ") + refusal.argument + " " +
                                  kReasonTexts[static_cast<int>(refusal.reason)]);
    error.attr("reason") = refusal.reason;
    error.attr("argument") = refusal.argument;
    py::set_error(type, error);
  } catch (const OutOfMemory& error) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  py::enum_<Reason>(m, "Reason", py::module_local())
      .value("TYPE", Reason::kType)
      .value("DEVICE", Reason::kDevice)
      .value("DTYPE", Reason::kDtype)
      .value("SHAPE", Reason::kShape)
      .value("LAYOUT", Reason::kLayout)
      .value("VALUE", Reason::kValue)
      .value("FREED", Reason::kFreed);
  py::exception<Refusal>(m, "Refusal", PyExc_RuntimeError);
  py::register_local_exception_translator(translate);

  py::dict piecewise;
  for (const CurveFacts& curve : kCurves) piecewise[curve.name] = curve.piecewise;
  m.attr("is_piecewise") = piecewise;
  m.attr("strategies") = std::vector<std::string>(kStrategyNames, std::end(kStrategyNames));
  m.attr("compiler") = __VERSION__;
  m.attr("cuda_architectures") = TN_CUDA_ARCHITECTURES;
  m.attr("spare_gate_bytes") = kSpareGateBytes;
  m.def("gates_per_byte", &gates_per_byte);

  m.def("forward", &forward);
  m.def("backward", &backward);
  m.def("extremes", &extremes);
  m.def("covariance", &covariance);
  m.def("project", &project);
  m.def("transpose_into", &transpose_into);
  m.def("serves_scalers", [] { return backend_for(false).extremes != nullptr; });
  m.def("ask_for_huge_pages", &cpu::ask_for_huge_pages, "address"_a, "bytes"_a);

  m.def("load_backend", &load_backend, "cuda"_a, "path"_a);
  m.def("obstacle", &obstacle, "cuda"_a, "device"_a);
  m.def("expect_collectives", &expect_collectives);
  m.def("plan", &plan);
  m.def("time_plans", &time_plans);
  m.def("estimate_plans", &estimate_plans);
  m.def("exchange_strategy", [](int strategy) {
    return static_cast<int>(exchange_strategy(static_cast<Strategy>(strategy)));
  });
}

}  // namespace torchnorm
