// Many reductions at once, each by some threads of one warp, in a fixed order.
#pragma once

#include <bit>

#include "common/moments.h"
#include "cuda/device.h"

namespace torchnorm::cuda {

template <class S>
TN_KERNEL_INLINE S* in_shared(int offset) {
  return reinterpret_cast<S*>(shared_memory() + offset);
}

// Calls f(0) to f(count - 1), each in one of the block's threads.
template <class F>
TN_KERNEL_INLINE void share_out(int count, F&& f) {
  TN_KEEP_ROLLED
  for (int i = thread_index(); i < count; i += block_threads()) f(i);
}

template <class S>
TN_KERNEL_INLINE Sums<S> from_thread(const Sums<S>& sums, int distance) {
  return {shuffle_xor(sums.first, distance), shuffle_xor(sums.second, distance)};
}

TN_KERNEL_INLINE Moments from_thread(const Moments& moments, int distance) {
  return {shuffle_xor(moments.count, distance), shuffle_xor(moments.mean, distance),
          shuffle_xor(moments.variance, distance)};
}

// For each result r in [0, results), merges term(r, 0) to term(r, terms - 1) and calls
// done(r, merged) in one thread. The whole block calls this together; it contains no barrier.
// A thread asks for kBatch terms before it merges the first.
template <int kBatch = 1, class Term, class Done>
TN_KERNEL_INLINE void merge_each(int results, int terms, Term&& term, Done&& done) {
  using Value = decltype(term(0, 0));
  // Opaque, or what follows from them is worked out once and held in registers through every tile.
  const int thread = opaque(thread_index()), threads = opaque(block_threads());
  const int room = larger(bit_width(threads) - 1 - bit_width(larger(results, 1) - 1), 0);
  // `width` neighbouring threads share a result.
  const int log_width = smaller(bit_width(smaller(opaque(terms), kWarp) - 1), room);
  const int width = 1 << log_width, place = thread & (width - 1);

  // Warps with no result leave the arithmetic units to those that have one.
  TN_KEEP_ROLLED
  for (int first = thread / kWarp * kWarp >> log_width; first < results;
       first += threads >> log_width) {
    const int result = first + (thread % kWarp >> log_width);
    Value merged{};
    TN_KEEP_ROLLED
    for (int i = place; i < terms && result < results; i += kBatch * width) {
      Value batch[kBatch];
      TN_UNROLL
      for (int k = 0; k < kBatch; ++k)
        batch[k] = i + k * width < terms ? term(result, i + k * width) : Value{};
      TN_UNROLL
      for (int k = 0; k < kBatch; ++k) merged = merge(merged, batch[k]);
    }
    TN_KEEP_ROLLED
    for (int distance = 1; distance < width; distance *= 2)
      merged = merge(merged, from_thread(merged, distance));
    if (result < results && place == 0) done(result, merged);
  }
}

// Merges `terms` values in global memory for each of `results`, which take up to a warp each. A
// *share* is the results that one block takes at once.
struct Merges {
  int64_t results = 0, shares = 0;
  int terms = 0, threads = 0, per_share = 0;

  Merges() = default;
  Merges(int64_t results, int64_t terms, int threads)
      : results(results), terms(terms), threads(threads) {
    per_share = threads / std::bit_ceil(static_cast<unsigned>(smaller(terms, kWarp)));
    shares = ceil_div(results, per_share);
  }

  // With a block for each share.
  Launch launch() const { return {shares, threads}; }

  // As merge_each(), for one share of the results.
  template <class Term, class Done>
  TN_KERNEL_INLINE void run(int share, Term&& term, Done&& done) const {
    constexpr int kTermsInFlight = 4;
    const int64_t first = int64_t{share} * per_share;
    merge_each<kTermsInFlight>(
        smaller(per_share, results - first), terms,
        [&](int i, int index) { return term(first + i, index); },
        [&](int i, const auto& merged) { done(first + i, merged); });
  }
};

}  // namespace torchnorm::cuda
