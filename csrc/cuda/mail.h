// How blocks that run at the same time send each other totals, through global memory.
//
// Each word of a mailbox is empty until its one sender fills it, so it needs no flag and no fence.
#pragma once

#include "cuda/merge.h"

namespace torchnorm::cuda {

// A NaN. So is the word after it, which is sent in its place.
inline constexpr uint64_t kNoMail = 0x7ff4'dead'beef'0000;

template <class Total>
inline constexpr int kWordsOf = sizeof(Total) / sizeof(uint64_t);

// The whole grid calls this. Nothing may be sent until all of it has returned.
template <class Total>
TN_KERNEL_INLINE void empty_mailboxes(Total* boxes, int64_t count) {
  const int64_t threads = int64_t{grid_blocks()} * block_threads();
  TN_KEEP_ROLLED
  for (int64_t i = int64_t{block_index()} * block_threads() + thread_index();
       i < count * kWordsOf<Total>; i += threads) {
    reinterpret_cast<uint64_t*>(boxes)[i] = kNoMail;
  }
}

template <class Total>
TN_KERNEL_INLINE void send(Total* box, const Total& total) {
  struct Words {
    uint64_t word[kWordsOf<Total>];
  };
  const Words words = bits_as<Words>(total);
  TN_UNROLL
  for (int i = 0; i < kWordsOf<Total>; ++i)
    post(reinterpret_cast<uint64_t*>(box) + i, words.word[i] + (words.word[i] == kNoMail));
}

// The whole block calls this. Ends with a barrier.
template <class Total>
TN_KERNEL_INLINE void receive(Total* into, const Total* boxes, int count) {
  share_out(count * kWordsOf<Total>, [&](int i) {
    const uint64_t word = wait_for_change(reinterpret_cast<const uint64_t*>(boxes) + i, kNoMail);
    reinterpret_cast<double*>(into)[i] = bits_as<double>(word);
  });
  sync_block();  // all mail is in
}

}  // namespace torchnorm::cuda
