// The kernels that run between and after the tile kernel's launches, on per-channel values alone.
#pragma once

#include "cuda/finalise.h"
#include "cuda/tuning.h"

namespace torchnorm::cuda {

inline Merges small_merges(int64_t results, int64_t terms, const Device& device) {
  return {results, terms, smaller(kMaxThreads / 2, device.max_threads)};
}

// Where no second pass finalises.
template <class Pass, class Total = typename Pass::Total>
TN_KERNEL(kMaxThreads)
void finalise_kernel(TN_KERNEL_ARGUMENT Pass pass, Merges sets, const Total* partials,
                     Total* mail) {
  finalise(pass, sets, block_index(), partials, mail);
}

// Adds up the gradients of the weight and bias: over parts, and over samples if they share them.
static TN_KERNEL(kMaxThreads) void parameters_kernel(TN_KERNEL_ARGUMENT Backward pass,
                                                     Merges parameters,
                                                     const Sums<double>* partials) {
  parameters.run(
      block_index(),
      [&](int64_t index, int term) { return partials[term * parameters.results + index]; },
      [&](int64_t index, const Sums<double>& total) {
        const int64_t sample = index / pass.shape.channels;
        pass.of_sample(sample).store_parameters(index - sample * pass.shape.channels, total);
      });
}

static TN_KERNEL(kMaxThreads) void slopes_kernel(PerChannel grad_slopes, Merges channels,
                                                 const double* partials) {
  channels.run(
      block_index(),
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
