// The forward and the backward pass: their arguments, and all that they do once per channel.
//
// Both are reduce, finalise, apply, and offer a backend the same members:
//   reduce    settle() turns the sums of a tile's channel into a Total
//   finalise  a set's term()s are merged and handed to conclude(); recall() stands in for this
//             when the totals are already known
//   apply     applying() gives a channel's coefficients from its set's Total
// The forward reduction starts from Samples, the backward one from normalising(). What the passes
// do once per element is in steps.h.
#pragma once

#include <cmath>

#include "common/activation.h"
#include "common/moments.h"

namespace torchnorm {

template <class V>
struct Coefficients {
  V centre, unit;   // u = (x - centre) * unit
  V scale, shift;   // z = (x - centre) * scale + shift
  V slope, offset;  // grad_input = g * scale + u * slope + offset
};

// What both passes take. Tensors of the input's shape share its dtype and layout.
struct Call {
  Shape shape;
  DType dtype = DType::kFloat32;
  const void* input = nullptr;
  const void* residual = nullptr;
  const bool* mask = nullptr;  // by position
  // One bit per element, set where a piecewise activation is closed. With them the backward pass
  // does without the residual. Their order is the backend's own business.
  uint8_t* gates = nullptr;
  // With groups they may differ by sample. Both are then present, in float32 or float64.
  PerChannel weight, bias;
  PerChannel slopes;  // PReLU's, of any sign; with stride 0 if there is only one
  Activation activation;
  double eps = 0;

  // The centre is the mean rounded to A; what the rounding lost is folded into the shift.
  template <class A>
  TN_INLINE Coefficients<A> normalising(int64_t channel, const Moments& moments) const {
    const double unit = 1 / sqrt(moments.variance + eps);
    const double scale = unit * weight.load(channel, 1);
    const A centre = static_cast<A>(moments.mean);
    const double shift = bias.load(channel) - (moments.mean - centre) * scale;
    return {centre, static_cast<A>(unit), static_cast<A>(scale), static_cast<A>(shift), 0, 0};
  }
};

// A byte for every 16 of the input, and a word to spare so that backends can use whole words.
inline int64_t gate_bytes(int64_t input_bytes) { return input_bytes / 16 + 8; }

struct Running {
  PerChannel mean, variance;
  int64_t* batches = nullptr;
  double momentum = 0;
  // Average over all batches. Every channel then reads `batches`, so the backend must not call
  // count_batch() until they are all done.
  bool cumulative = false;
  // Added to the batch's mean: the bias of a convolution, which was left out of the input.
  PerChannel offset = {};

  TN_INLINE double factor() const {
    return cumulative ? 1 / static_cast<double>(*batches + 1) : momentum;
  }

  // A channel whose new values would not be finite keeps its old ones.
  TN_INLINE void update(int64_t channel, const Moments& batch) const {
    if (mean.data) update(channel, batch, mean.load(channel), variance.load(channel));
  }

  TN_INLINE void update(int64_t channel, const Moments& batch, double old_mean,
                        double old_variance) const {
    const double factor = this->factor();
    const double unbiased = batch.variance * (batch.count / (batch.count - 1));
    const double new_mean = old_mean * (1 - factor) + batch.mean * factor;
    const double new_variance = old_variance * (1 - factor) + unbiased * factor;
    const bool sound = (batch.count >= 2) & mean.holds(new_mean) & variance.holds(new_variance);
    mean.store(channel, sound ? new_mean : old_mean);
    variance.store(channel, sound ? new_variance : old_variance);
  }

  TN_INLINE void count_batch(const Moments& batch) const {
    if (batches && batch.count >= 2) ++*batches;
  }
};

// A BatchNorm with known statistics, which the residual goes through before it is added.
struct ResidualNorm {
  const Moments* statistics = nullptr;  // by channel; null if the residual is added as it is
  PerChannel weight, bias;
  double eps = 0;
};

struct Forward : Call {
  using Total = Moments;
  static constexpr bool kBackward = false;

  void* output = nullptr;  // null: only measure
  // One per set, written for the backward pass. May be null without batch statistics.
  Moments* totals = nullptr;
  bool batch_statistics = true;  // else normalise by the running ones
  Running running;
  // The moments of all ranks, as [rank][channel], which replace the reduction.
  const Moments* gathered = nullptr;
  int64_t ranks = 0;
  // Only apply, from `totals` as an earlier pass left them. Gives that pass's output and gates
  // again, to the bit, and writes nothing else.
  bool totals_given = false;
  ResidualNorm residual_norm;  // only with gates, or with no activation

  TN_INLINE bool has_residual() const { return residual || gates; }
  TN_INLINE bool reduces() const { return batch_statistics && !gathered; }
  TN_INLINE bool applies() const { return output != nullptr; }

  template <class A>
  TN_INLINE bool settle(int64_t, const Sums<double>& sums, double count, A& centre, A& unit,
                        Moments& total) const {
    return settle_moments(sums, count, centre, unit, total);
  }

  TN_INLINE Moments term(int64_t, const Moments& partial) const { return partial; }

  // Of the callers that conclude one set, exactly one `commits`.
  TN_INLINE Moments conclude(int64_t set, Moments merged, bool commits) const {
    if (commits) {
      totals[set] = {merged.count, merged.mean, merged.variance};  // by member, to vectorise
      running.update(set, merged);
    }
    return merged;
  }

  TN_INLINE Moments recall(int64_t set, bool commits) const {
    if (batch_statistics) return totals[set];
    const Moments stored{1, running.mean.load(set), running.variance.load(set)};
    if (commits && totals) totals[set] = stored;
    return stored;
  }

  template <class A>
  TN_INLINE Coefficients<A> applying(int64_t, int64_t channel, const Moments& total) const {
    return normalising<A>(channel, total);
  }
};

// g is the gradient before the activation. A channel's Total holds its sums of g and of g times the
// standardised input; a set's holds the same, each channel multiplied by its weight.
struct Backward : Call {
  using Total = Sums<double>;
  static constexpr bool kBackward = true;

  const void* grad_output = nullptr;
  const void* other_grad_output = nullptr;  // added to the first; only with grad_residual
  const Moments* statistics = nullptr;      // as the forward pass left them
  bool batch_statistics = true;
  // `residual` is the output of a ReLU instead, which tells where that was closed.
  bool rectified = false;
  // Each gradient is computed only if it has somewhere to go.
  void* grad_input = nullptr;
  void* grad_residual = nullptr;
  PerChannel grad_weight, grad_bias;  // by sample if the weight is
  PerChannel grad_slopes;             // by channel, even for one slope; needs a pass without gates
  // One per set, or null. Written, unless `totals_given`: then they replace the reduction.
  Total* totals = nullptr;
  bool totals_given = false;

  TN_INLINE bool has_residual() const { return residual || grad_residual || gates; }
  TN_INLINE bool wants_parameters() const { return grad_weight.data || grad_bias.data; }
  TN_INLINE bool applies() const { return grad_input || grad_residual; }
  TN_INLINE bool reduces() const {
    return !totals_given && (wants_parameters() || totals || (batch_statistics && grad_input));
  }

  // With several sets to a channel, the backend adds up each channel's Totals and calls
  // store_parameters(). Otherwise conclude() does it.
  TN_INLINE bool sums_parameters_apart() const {
    return wants_parameters() && !shape.set_per_channel();
  }

  TN_INLINE void store_parameters(int64_t channel, const Total& total) const {
    grad_bias.store(channel, total.first);
    grad_weight.store(channel, total.second);
  }

  template <class A>
  TN_INLINE bool settle(int64_t set, const Sums<double>& sums, double, A centre, A unit,
                        Total& total) const {
    total = {sums.first, sums.second - sums.first * (statistics[set].mean - centre) * unit};
    return true;
  }

  TN_INLINE Total term(int64_t channel, const Total& partial) const {
    return shape.set_per_channel() ? partial : weighted(channel, partial);
  }

  TN_INLINE Total conclude(int64_t set, Total merged, bool commits) const {
    if (shape.set_per_channel()) {
      if (commits) store_parameters(set, merged);
      merged = weighted(set, merged);
    }
    if (commits && totals) totals[set] = merged;
    return merged;
  }

  TN_INLINE Total recall(int64_t set, bool) const { return totals ? totals[set] : Total{}; }

  template <class A>
  TN_INLINE Coefficients<A> applying(int64_t set, int64_t channel, const Total& total) const {
    const Moments moments = statistics[set];
    Coefficients<A> c = normalising<A>(channel, moments);
    // A lone value is its own mean: the terms of its gradient cancel, so they are left out.
    const double kept = moments.count < 2.0 * batch_statistics ? 0 : 1;
    c.scale *= static_cast<A>(kept);
    const double share = kept * c.unit / larger(moments.count, 1.0);
    const double slope = -total.second * share;
    c.slope = static_cast<A>(slope);
    c.offset = static_cast<A>(-total.first * share - slope * (moments.mean - c.centre) * c.unit);
    return c;
  }

 private:
  TN_INLINE Total weighted(int64_t channel, const Total& total) const {
    const double w = weight.load(channel, 1);
    return {total.first * w, total.second * w};
  }
};

}  // namespace torchnorm
