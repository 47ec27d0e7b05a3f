// The kernel that touches every element. launches.h decides what each launch of it does.
#pragma once

#include "cuda/block.h"
#include "cuda/exchange.h"
#include "cuda/tuning.h"

namespace torchnorm::cuda {

// Reduces its tiles, applies them, or both. To do both, all the parts of a slab run at once: in one
// block, in a cluster, or in a cooperative grid. Only a grid's blocks take more than one tile.
template <class T, class Variant, class Pass>
TN_KERNEL(kMaxThreads)
void tile_kernel(TN_KERNEL_ARGUMENT Pass pass, TN_KERNEL_ARGUMENT Job<Pass> job) {
  const Plan& plan = job.plan;
  const bool together = job.reduces && job.applies;
  if (job.mail && job.reduces) {
    empty_mailboxes(job.mail, job.mailboxes);
    if (job.next_share && block_index() == 0 && thread_index() == 0) *job.next_share = 0;
    if (together) sync_grid();  // no mail is sent before the boxes are empty
  } else if (job.next_share) {
    finalise_in_turns(pass, job);
  }

  TN_KEEP_ROLLED
  for (uint32_t index = block_index(); index < plan.tiles; index += grid_blocks()) {
    // Apart, neighbouring blocks take neighbouring slabs, so together they read whole rows, and
    // applying starts where reducing ended, which is still in L2.
    const int number = job.applies ? index : plan.tiles - 1 - index;
    const int quotient = job.faster.divide(number), remainder = number - quotient * job.faster;
    const int slab = together ? quotient : remainder, part = together ? remainder : quotient;

    const Block<T, Variant, Pass> block(pass, job, plan.tiling.tile(pass.shape, slab, part));
    block.start_fetching();
    if (job.follows) block.receive_totals();
    if (job.reduces) block.reduce_tile(part);
    if (!job.applies) return;
    if (together && plan.parts > 1)
      merge_parts(job, block.totals(), block.first_set(), block.sets(), part);
    block.apply_tile();
  }
}

template <class Pass>
using Kernel = void (*)(Pass, Job<Pass>);

// A GPU's float64 is for checking gradients more than for speed.
template <class T>
inline constexpr bool kHasAlignedKernels = !std::is_same_v<T, double>;

// Instantiated in instances.cu, which is compiled once for each T.
template <class T, class Pass>
Kernel<Pass> kernel_for(bool aligned, bool extended);

}  // namespace torchnorm::cuda
