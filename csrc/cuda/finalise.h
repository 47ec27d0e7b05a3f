// Turns partials in global memory into each set's total: the step between two passes.
#pragma once

#include "cuda/job.h"
#include "cuda/mail.h"

namespace torchnorm::cuda {

// Called once for each set, with its merged terms.
template <class Pass, class Total>
TN_KERNEL_INLINE void count_batch(const Pass& pass, int64_t set, const Total& merged) {
  if constexpr (!Pass::kBackward) {
    if (set == 0) pass.running.count_batch(merged);
  }
}

// Concludes one share of the sets, from their channels' `partials` as [part][sample][channel].
// Sends each total to `mail`, unless that is null.
template <class Pass, class Total>
TN_KERNEL_INLINE void finalise(const Pass& pass, const Merges& sets, int share,
                               const Total* partials, Total* mail) {
  const Shape& shape = pass.shape;
  const int group = shape.group;
  sets.run(
      share,
      [&](int64_t set, int term) {
        const int part = group == 1 ? term : term / group;
        const int64_t index = set * group + (term - part * group);
        const Total partial = partials[part * shape.samples * shape.channels + index];
        if constexpr (Pass::kBackward) {
          const int64_t sample = shape.samples == 1 ? 0 : index / shape.channels;
          return pass.of_sample(sample).term(index - sample * shape.channels, partial);
        } else {
          return partial;
        }
      },
      [&](int64_t set, const Total& merged) {
        const Total total = pass.conclude(set, merged, true);
        if (mail) send(mail + set, total);
        count_batch(pass, set, merged);
      });
}

// The blocks of the second pass take shares until none is left. A block then waits only for shares
// that running blocks have taken, so it does not matter which blocks the GPU starts first.
template <class Pass>
TN_KERNEL_INLINE void finalise_in_turns(const Pass& pass, const Job<Pass>& job) {
  int* taken = in_shared<int>(job.plan.shared.count);
  TN_KEEP_ROLLED
  while (true) {
    bool any_left = false;
    if (thread_index() == 0) any_left = (*taken = atomic_add(job.next_share, 1)) < job.sets.shares;
    // By the barrier's answer, so that the compiler knows that all threads leave together.
    if (!sync_block_any(any_left)) return;
    finalise(pass, job.sets, *taken, job.partials, job.mail);
    sync_block();  // the share has been read, before the next is taken
  }
}

}  // namespace torchnorm::cuda
