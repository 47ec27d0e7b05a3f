// What one launch of the tile kernel is asked to do.
#pragma once

#include "cuda/epilogues.h"
#include "cuda/merge.h"
#include "cuda/plan.h"

namespace torchnorm::cuda {

template <class Pass>
struct Job {
  using Total = typename Pass::Total;

  Plan plan;
  bool reduces, applies;
  bool follows;  // it is the second of two passes, whose totals come by mail
  // What changes from a tile to the next: the plan's parts if it reduces and applies, else its
  // slabs.
  Divisor faster;
  Epilogue reducing, applying;
  // Going backward: reducing writes grad_residual, and applying takes that for its gradient.
  bool keeps_gradient;
  // Packs that start before this offset can be accessed whole: all of them but one that would cross
  // the tensor's end, or none if some tensor does not start on 16 bytes.
  int64_t whole_below;
  // In global memory, and null where they are not needed:
  Total* partials;            // [part][sample][channel]
  Total* mail;                // between two passes [set]; in a grid [set][part], then [set]
  PerChannel slope_partials;  // of grad_slopes: [part][sample][channel]
  int* next_share;            // of `sets`, if the second of two passes finalises them

  int64_t mailboxes;
  Merges sets;
};

}  // namespace torchnorm::cuda
