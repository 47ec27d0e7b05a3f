// What the schedule needs of the code that touches elements. That code is slow to compile, so it
// has a unit of its own.
#pragma once

#include <memory>

#include "common/backend.h"
#include "cpu/parameters.h"

namespace torchnorm::cpu {

// One thread's work on a tile.
template <class Pass>
class Worker {
 public:
  using Total = typename Pass::Total;
  virtual ~Worker() = default;
  // Writes the merged terms of each of the tile's sets, and adds each channel's to `parameters`.
  // `kept` is Keeping's, the same in both calls.
  virtual void reduce(const Tile& tile, Total* partials, ParameterSlots parameters,
                      float* kept) = 0;
  // Takes a Total for each of the tile's sets.
  virtual void apply(const Tile& tile, const Total* totals, float* kept) = 0;
};

// The pass's weight and bias are as channels.h wants them.
template <class T, class Pass>
struct Kernels {
  static std::unique_ptr<Worker<Pass>> make_worker(const Pass& pass, const Plan& plan);
  static void run_short_sets(const Pass& pass, const Plan& plan, const Host& host,
                             ParameterSums& parameters);
};

}  // namespace torchnorm::cpu
