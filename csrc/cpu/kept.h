// The memory behind Keeping: each thread's gradients before a smooth activation, in float32.
#pragma once

#include <vector>

#include "cpu/walker.h"

namespace torchnorm::cpu {

class KeptGradients {
 public:
  KeptGradients(const Forward&, const Plan&) {}

  // With several parts to a slab, a thread reduces all its tiles before it applies any.
  KeptGradients(const Backward& pass, const Plan& plan) {
    const Tiling& tiling = plan.tiling;
    per_tile_ = tiling.slab_channels * tiling.part_rows * tiling.piece_length + kLanes<float>;
    tiles_ = tiling.parts > 1 ? ceil_div(tiling.tiles(), plan.threads) : 1;
    const bool alone = is_costly(pass.activation.curve) && !pass.mask && !pass.has_residual();
    const bool fits = tiles_ * per_tile_ * int64_t{sizeof(float)} <= kMaxKeptBytes;
    if (alone && fits && pass.reduces() && pass.applies()) by_thread_.resize(plan.threads);
  }

  // For the thread's `index`-th tile. Null if the pass keeps nothing.
  float* of(int64_t thread, int64_t index) {
    if (by_thread_.empty()) return nullptr;
    return by_thread_[thread].reserve(tiles_ * per_tile_) + index % tiles_ * per_tile_;
  }

 private:
  int64_t per_tile_ = 0, tiles_ = 0;
  std::vector<Scratch<float>> by_thread_;
};

}  // namespace torchnorm::cpu
