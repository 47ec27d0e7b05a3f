// The kernel that touches every element. backend.cu decides what each launch of it does.
#pragma once

#include "cuda/block.h"
#include "cuda/exchange.h"
#include "cuda/tuning.h"

namespace torchnorm::cuda {

// Reduces its tiles, applies them, or both. To do both, all the parts of a slab run at once: in one
// block, in a cluster, or in a cooperative grid. Only a grid's blocks take more than one tile.
template <class T, Epilogue E, bool kAligned, class Pass>
TN_KERNEL(kMaxThreads)
void tile_kernel(TN_KERNEL_ARGUMENT Pass pass, TN_KERNEL_ARGUMENT Job<Pass> job) {
  const Plan& plan = job.plan;
  const uint32_t tiles = plan.slabs * plan.parts;
  const bool together = job.reduces && job.applies;
  const Exchange<Pass> exchange(pass, job);
  if (job.mail) exchange.empty_mailboxes();

  TN_KEEP_ROLLED
  for (uint32_t index = block_index(); index < tiles; index += grid_blocks()) {
    // Apart, neighbouring blocks take neighbouring slabs, so together they read whole rows, and
    // applying starts where reducing ended, which is still in L2.
    const int number = job.applies ? index : tiles - 1 - index;
    const Divisor& faster = together ? plan.parts : plan.slabs;
    const int quotient = faster.divide(number), remainder = number - quotient * faster;
    const int slab = together ? quotient : remainder, part = together ? remainder : quotient;

    const Block<T, E, kAligned, Pass> block(pass, job, plan.tiling.tile(pass.shape, slab, part));
    block.start_fetching();
    if (job.reduces) block.reduce_tile(part);
    if (!job.applies) return;
    if (together && plan.parts > 1)
      exchange.merge_parts(block.totals(), block.first_set(), block.sets(), part);
    block.apply_tile();
  }
}

template <class Pass>
using Kernel = void (*)(Pass, Job<Pass>);

// `aligned`: there is no mask, and every pack is whole. Instantiated in instances.cu, which is
// compiled once for each T.
template <class T, class Pass>
Kernel<Pass> kernel_for(const Pass& pass, bool aligned);

}  // namespace torchnorm::cuda
