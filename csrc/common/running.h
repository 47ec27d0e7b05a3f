// BatchNorm's running statistics, and the rules by which a batch changes them.
#pragma once

#include "common/moments.h"

namespace torchnorm {

// With a momentum each channel is updated by itself, as its batch statistics become known.
//
// A cumulative average has one count for all channels, so it takes a batch in all or in none. The
// backend runs the pass without it. If it then accepts() every channel, it updates them all, and
// only after that counts the batch.
struct Running {
  PerChannel mean, variance;
  int64_t* batches = nullptr;
  double momentum = 0;
  bool cumulative = false;  // average over all batches, instead of by the momentum
  // Added to the batch's mean: the bias of a convolution, which was left out of the input.
  PerChannel offset = {};

  TN_INLINE double factor() const {
    return cumulative ? 1 / static_cast<double>(*batches + 1) : momentum;
  }

  TN_INLINE bool accepts(int64_t channel, const Moments& batch) const {
    return !mean.data || next(channel, batch, mean.load(channel), variance.load(channel)).sound;
  }

  // A channel whose new values would not be finite keeps its old ones.
  TN_INLINE void update(int64_t channel, const Moments& batch) const {
    if (mean.data) update(channel, batch, mean.load(channel), variance.load(channel));
  }

  TN_INLINE void update(int64_t channel, const Moments& batch, double old_mean,
                        double old_variance) const {
    const Next values = next(channel, batch, old_mean, old_variance);
    mean.store(channel, values.sound ? values.mean : old_mean);
    variance.store(channel, values.sound ? values.variance : old_variance);
  }

  TN_INLINE void count_batch(const Moments& batch) const {
    if (batches && batch.count >= 2) ++*batches;
  }

 private:
  struct Next {
    double mean, variance;
    bool sound;
  };

  TN_INLINE Next next(int64_t channel, const Moments& batch, double old_mean,
                      double old_variance) const {
    const double factor = this->factor();
    const double unbiased = batch.variance * (batch.count / (batch.count - 1));
    const double new_mean = old_mean * (1 - factor) + (batch.mean + offset.load(channel)) * factor;
    const double new_variance = old_variance * (1 - factor) + unbiased * factor;
    const bool sound = (batch.count >= 2) & mean.holds(new_mean) & variance.holds(new_variance);
    return {new_mean, new_variance, sound};
  }
};

}  // namespace torchnorm
