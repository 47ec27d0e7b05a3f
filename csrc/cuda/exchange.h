// How the blocks that hold the parts of a slab learn its totals.
//
// A cluster's blocks read each other's shared memory. A grid's send mail through global memory:
// each word of a mailbox is empty until its one sender fills it, so it needs no flag and no fence,
// and a block waits only for those that share its slab.
#pragma once

#include "cuda/job.h"
#include "cuda/merge.h"

namespace torchnorm::cuda {

// A NaN. So is the word after it, which is sent in its place.
inline constexpr uint64_t kNoMail = 0x7ff4'dead'beef'0000;

template <class Pass>
class Exchange {
  using Total = typename Pass::Total;
  static constexpr int kWords = sizeof(Total) / sizeof(uint64_t);
  struct Words {
    uint64_t word[kWords];
  };

 public:
  TN_KERNEL_INLINE explicit Exchange(const Job<Pass>& job) : job_(job), parts_(job.plan.parts) {}

  // The whole grid calls this before anything is sent.
  TN_KERNEL_INLINE void empty_mailboxes() const {
    uint64_t* words = reinterpret_cast<uint64_t*>(job_.mail);
    const int64_t count = job_.plan.sets * (parts_ + 1) * kWords;
    TN_KEEP_ROLLED
    for (int64_t i = block_index() * block_threads() + thread_index(); i < count;
         i += grid_blocks() * block_threads()) {
      words[i] = kNoMail;
    }
    sync_grid();  // no mail is sent before the boxes are empty
  }

  // Turns this part's `totals` into the slab's, the same bits in every part. Ends with a barrier.
  TN_KERNEL_INLINE void merge_parts(Total* totals, int64_t first_set, int sets, int part) const {
    const Plan& plan = job_.plan;
    Total* received = in_shared<Total>(plan.shared.terms);  // [set][part]
    const int share = plan.relayed ? plan.parts.divide(sets + parts_ - 1) : sets;
    const int skipped = plan.relayed ? smaller(part * share, sets) : 0;
    const int own = smaller(share, sets - skipped);

    if (plan.strategy == Strategy::kCluster) {
      sync_cluster();  // all parts' totals are in their shared memory
      for_each(sets * parts_, [&](int i) {
        const int set = plan.parts.divide(i);
        received[i] = in_cluster_block(totals, i - set * parts_)[set];
      });
      sync_cluster();  // and have been read, before they change
    } else {
      Total* boxes = job_.mail + first_set * parts_;
      for_each(sets, [&](int set) { send(boxes + set * parts_ + part, totals[set]); });
      receive(received, boxes + skipped * parts_, own * parts_);
    }

    Total* relay = job_.mail + (plan.relayed ? plan.sets * parts_ + first_set : 0);
    merge_each(
        own, parts_, [&](int set, int other) { return received[set * parts_ + other]; },
        [&](int set, const Total& merged) {
          if (plan.relayed) return send(relay + skipped + set, merged);
          totals[set] = merged;
        });
    receive(totals, relay, plan.relayed ? sets : 0);
  }

 private:
  template <class F>
  static TN_KERNEL_INLINE void for_each(int count, F&& f) {
    TN_KEEP_ROLLED
    for (int i = thread_index(); i < count; i += block_threads()) f(i);
  }

  static TN_KERNEL_INLINE void send(Total* box, const Total& total) {
    const Words words = bits_as<Words>(total);
    TN_UNROLL
    for (int i = 0; i < kWords; ++i)
      post(reinterpret_cast<uint64_t*>(box) + i, words.word[i] + (words.word[i] == kNoMail));
  }

  // Ends with a barrier.
  static TN_KERNEL_INLINE void receive(Total* into, const Total* boxes, int count) {
    for_each(count * kWords, [&](int i) {
      const uint64_t word = wait_for_change(reinterpret_cast<const uint64_t*>(boxes) + i, kNoMail);
      reinterpret_cast<double*>(into)[i] = bits_as<double>(word);
    });
    sync_block();  // all mail is in
  }

  const Job<Pass>& job_;
  const int parts_;
};

}  // namespace torchnorm::cuda
