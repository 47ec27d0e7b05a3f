// What Python can learn about plans: the one that a call would get, and their times.
#pragma once

#include <pybind11/stl.h>

#include "bindings/extras.h"
#include "bindings/passes.h"
#include "cuda/plan/cost.h"

namespace torchnorm {

// `reads_another` tensor of the input's size, such as a residual.
inline py::dict plan(bool cuda, int device, const std::vector<int64_t>& sizes,
                     const std::vector<int64_t>& strides, int element, int64_t channel_dim,
                     std::optional<int64_t> groups, bool masked, bool backward, bool reads_another,
                     bool gated) {
  using namespace pybind11::literals;
  static constexpr bool kSome = true;  // a plan only asks which tensors there are
  static uint8_t some_gates;
  Call call;
  call.shape = shape_of(sizes, strides, channel_dim, groups);
  if (call.shape.elements() == 0) throw py::value_error("an empty input has no plan");
  call.dtype = element == 8 ? DType::kFloat64 : element == 4 ? DType::kFloat32 : DType::kFloat16;
  call.mask = masked ? &kSome : nullptr;
  call.residual = reads_another ? &kSome : nullptr;
  call.gates = gated ? &some_gates : nullptr;
  const PlanReport report =
      backend_for(cuda).plan(call, backward, make_host(cuda ? device : 0, wants_benchmark(cuda)));
  return py::dict("strategy"_a = report.strategy, "slabs"_a = report.tiling.slabs,
                  "slab_channels"_a = report.tiling.slab_channels, "parts"_a = report.tiling.parts,
                  "workers"_a = report.workers, "block_threads"_a = report.block_threads,
                  "shared_bytes"_a = report.shared_bytes, "on_chip"_a = report.on_chip);
}

// For each pass that `step` runs, a dict for each of its plans.
inline py::list time_plans(const py::function& step) {
  using namespace pybind11::literals;
  py::list passes;
  for (const auto& timings : survey([&] { step(); })) {
    py::list plans;
    for (const PlanTiming& timing : timings) {
      plans.append(py::dict("strategy"_a = timing.strategy, "work"_a = timing.work,
                            "microseconds"_a = timing.microseconds));
    }
    passes.append(plans);
  }
  return passes;
}

// The cost model's microseconds for each row of `works`. It needs no GPU.
inline std::vector<double> estimate_plans(py::object works,
                                          const cuda::Numbers<cuda::CostCoefficients>& values) {
  using Row = cuda::Numbers<cuda::Work>;
  const Borrowed table(works, "works");
  table.check(table.rank() == 2, Reason::kShape);
  std::vector<double> times(table.sizes()[0]);
  const double* numbers = as_doubles(table, times.size() * Row().size());
  const auto coefficients = std::bit_cast<cuda::CostCoefficients>(values);
  for (size_t i = 0; i < times.size(); ++i) {
    cuda::Work work;
    std::memcpy(&work, numbers + i * Row().size(), sizeof(work));
    times[i] = cuda::estimate(work, coefficients);
  }
  return times;
}

}  // namespace torchnorm
