// What one launch of the tile kernel is asked to do.
#pragma once

#include "cuda/plan.h"

namespace torchnorm::cuda {

template <class Pass>
struct Job {
  using Total = typename Pass::Total;

  Plan plan;
  bool reduces, applies;
  // Packs that start before this offset can be accessed whole: all of them but one that would cross
  // the tensor's end, or none if some tensor does not start on 16 bytes.
  int64_t whole_below;
  // In global memory, and null where they are not needed:
  Total* partials;  // [part][sample][channel]
  Total* totals;    // [set], for a launch that only applies
  Total* mail;      // [set][part], then [set]; see exchange.h
};

}  // namespace torchnorm::cuda
