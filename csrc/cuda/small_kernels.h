// The kernels that run between and after the tile kernel's launches, on per-channel values alone.
#pragma once

#include <bit>

#include "cuda/block.h"
#include "cuda/tuning.h"

namespace torchnorm::cuda {

// Partials that a thread asks for at once.
inline constexpr int kTermsInFlight = 4;

// Merges `terms` values for each of `results`, which take up to a warp each.
struct Merges {
  int64_t results;
  int terms, per_block;
  Launch launch;

  Merges(int64_t results, int64_t terms, const Device& device) : results(results), terms(terms) {
    const int threads = smaller(kMaxThreads / 2, device.max_threads);
    per_block = threads / std::bit_ceil(static_cast<unsigned>(smaller(terms, kWarp)));
    launch = {ceil_div(results, per_block), threads};
  }

  // As merge_each(), for this block's share of the results.
  template <class Term, class Done>
  TN_KERNEL_INLINE void run(Term&& term, Done&& done) const {
    const int64_t first = int64_t{block_index()} * per_block;
    merge_each<kTermsInFlight>(
        smaller(per_block, results - first), terms,
        [&](int i, int index) { return term(first + i, index); },
        [&](int i, const auto& merged) { done(first + i, merged); });
  }
};

// Concludes each set, from its channels' `partials` as [part][sample][channel].
template <class Pass, class Total = typename Pass::Total>
TN_KERNEL(kMaxThreads)
void finalise_kernel(TN_KERNEL_ARGUMENT Pass pass, Merges sets, const Total* partials,
                     Total* totals) {
  const Shape& shape = pass.shape;
  const int group = shape.group;
  sets.run(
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
        totals[set] = pass.conclude(set, merged, true);
        count_batch(pass, set, merged);
      });
}

// Adds up the gradients of the weight and bias: over parts, and over samples if they share them.
static TN_KERNEL(kMaxThreads) void parameters_kernel(TN_KERNEL_ARGUMENT Backward pass,
                                                     Merges parameters,
                                                     const Sums<double>* partials) {
  parameters.run(
      [&](int64_t index, int term) { return partials[term * parameters.results + index]; },
      [&](int64_t index, const Sums<double>& total) {
        const int64_t sample = index / pass.shape.channels;
        pass.of_sample(sample).store_parameters(index - sample * pass.shape.channels, total);
      });
}

static TN_KERNEL(kMaxThreads) void slopes_kernel(PerChannel grad_slopes, Merges channels,
                                                 const double* partials) {
  channels.run(
      [&](int64_t channel, int term) {
        return Sums<double>{partials[term * channels.results + channel], 0};
      },
      [&](int64_t channel, const Sums<double>& sum) { grad_slopes.store(channel, sum.first); });
}

// One block takes the batch into a cumulative average, in all channels or in none.
static TN_KERNEL(kMaxThreads) void cumulative_kernel(TN_KERNEL_ARGUMENT Running running,
                                                     const Moments* totals, int64_t channels) {
  bool refused = false;
  for (int64_t i = thread_index(); i < channels; i += block_threads())
    refused |= !running.accepts(i, totals[i]);
  if (sync_block_any(refused)) return;
  for (int64_t i = thread_index(); i < channels; i += block_threads()) running.update(i, totals[i]);
  sync_block();  // every channel has read the count before it changes
  if (thread_index() == 0) running.count_batch(*totals);
}

}  // namespace torchnorm::cuda
