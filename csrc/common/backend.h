// The boundary between the operators and the kernels.
//
// Each backend is a shared library of its own that knows nothing of tensors: one per CPU
// instruction set, so that the linker cannot mix their code, one for CUDA, and the tests' emulator.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/passes.h"

namespace torchnorm {

// How a CUDA kernel keeps a slab between reduce and apply. The first two leave it to the planner,
// kDefault without kGrid.
enum class Strategy : int { kDefault, kAny, kTwoPass, kBlock, kCluster, kGrid };

inline constexpr const char* kStrategyNames[] = {"default", "any",     "two_pass",
                                                 "block",   "cluster", "grid"};

// How long one CUDA plan took over a pass.
struct PlanTiming {
  std::string strategy;
  std::vector<double> work;  // the members of cuda/plan/cost.h's Work
  double microseconds;
};

// For each pass, the timings of all its plans.
using Survey = std::vector<std::vector<PlanTiming>>;

// What torch lends to a backend for one call.
struct Host {
  int device = 0;
  int threads = 1;
  Strategy strategy = Strategy::kDefault;
  // Runs task(0) to task(count - 1) on torch's threads.
  std::function<void(int64_t count, const std::function<void(int64_t)>& task)> parallel;
  // Uninitialised device memory that lasts as long as the work queued by this call.
  std::function<void*(int64_t bytes)> allocate;
  // Only for a backend that `times_plans`:
  bool benchmark = false;    // use the plan that is fastest on the device, timing some if need be
  Survey* survey = nullptr;  // if not null, a pass that reduces and applies adds itself
};

// What a backend would do, for people to read.
struct PlanReport {
  std::string strategy;
  Tiling tiling;
  int64_t workers = 0;  // CPU threads, or CUDA blocks
  int64_t block_threads = 0, shared_bytes = 0;
  double on_chip = 0;  // the share of a tile that is read only once
};

template <class V>
struct Range {
  V low, high;
};

// Row-major, one after the other.
struct Matrices {
  const void* data;
  DType dtype;
  int64_t count, rows, columns;
};

// A table of float32 or float64, with any strides.
struct Rows {
  const void* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride;
};

// To be read as (x - centre) * gain by column.
struct Standardised : Rows {
  const double *centre, *gain;
};

// output = (x - centre) * transpose(matrix) + shift. The output is row-major, of the table's dtype.
struct Projection : Rows {
  const double *centre, *matrix, *shift;
  void* output;
  int64_t outputs;
  // float32 products are added up in runs of this many, which bounds their error. With 0 the
  // arithmetic is float64.
  int64_t float32_run;
};

struct Backend {
  void (*forward)(const Forward&, const Host&);
  void (*backward)(const Backward&, const Host&);
  // For a pass with batch statistics.
  PlanReport (*plan)(const Call&, bool backward, const Host&);
  // Only the CPU has these three. The first writes a Range for each channel.
  void (*extremes)(const Call&, Range<double>*, const Host&) = nullptr;
  void (*covariance)(const Standardised&, double* mean, double* matrix, const Host&) = nullptr;
  void (*transpose)(const Matrices&, void* to, const Host&) = nullptr;
  // Empty if the kernels can run on the device, else the cause and its remedy, as a phrase for
  // users. Never throws. The CPU has none.
  std::string (*probe)(int device) = nullptr;
  bool times_plans = false;
  // Gates take a bit for each element. Otherwise they take a byte for every 16 of the input.
  bool packs_gates = false;
  void (*project)(const Projection&, const Host&) = nullptr;  // only on the CPU
};

}  // namespace torchnorm

extern "C" __attribute__((visibility("default"))) const torchnorm::Backend* torchnorm_backend();
