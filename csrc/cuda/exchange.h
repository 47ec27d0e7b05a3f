// How the blocks that hold the parts of a slab learn its totals.
//
// A cluster's blocks read each other's shared memory. A grid's send mail, and a block waits only
// for those that share its slab.
#pragma once

#include "cuda/job.h"
#include "cuda/mail.h"

namespace torchnorm::cuda {

// Turns this part's `totals` into the slab's, the same bits in every part. Ends with a barrier.
template <class Pass, class Total>
TN_KERNEL_INLINE void merge_parts(const Job<Pass>& job, Total* totals, int64_t first_set, int sets,
                                  int part) {
  const Plan& plan = job.plan;
  const int parts = plan.parts;
  Total* received = in_shared<Total>(plan.shared.terms);  // [set][part]
  const int share = plan.relayed ? plan.parts.divide(sets + parts - 1) : sets;
  const int skipped = plan.relayed ? smaller(part * share, sets) : 0;
  const int own = smaller(share, sets - skipped);

  if (plan.strategy == Strategy::kCluster) {
    sync_cluster();  // all parts' totals are in their shared memory
    share_out(sets * parts, [&](int i) {
      const int set = plan.parts.divide(i);
      received[i] = in_cluster_block(totals, i - set * parts)[set];
    });
    sync_cluster();  // and have been read, before they change
  } else {
    Total* boxes = job.mail + first_set * parts;
    share_out(sets, [&](int set) { send(boxes + set * parts + part, totals[set]); });
    receive(received, boxes + skipped * parts, own * parts);
  }

  Total* relay = job.mail + (plan.relayed ? plan.sets * parts + first_set : 0);
  merge_each(
      own, parts, [&](int set, int other) { return received[set * parts + other]; },
      [&](int set, const Total& merged) {
        if (plan.relayed) return send(relay + skipped + set, merged);
        totals[set] = merged;
      });
  receive(totals, relay, plan.relayed ? sets : 0);
}

}  // namespace torchnorm::cuda
