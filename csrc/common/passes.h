// The forward and the backward pass: their arguments, and all that they do once per channel.
//
// Both are reduce, finalise, apply, and offer a backend the same members:
//   reduce    settle() turns the sums of a tile's channel into a Total
//   finalise  a set's term()s are merged and handed to conclude(); recall() stands in for this
//             when the totals are already known
//   apply     applying() gives a channel's coefficients from its set's Total, and extended() adds
//             those that only some epilogues need
// The forward reduction starts from Samples, the backward one from normalising(). What the passes
// do once per element is in steps.h.
#pragma once

#include "common/activation.h"
#include "common/coefficients.h"
#include "common/running.h"

namespace torchnorm {

// What both passes take. Tensors of the input's shape share its dtype and layout.
struct Call : Affine {
  Shape shape;
  DType dtype = DType::kFloat32;
  const void* input = nullptr;
  const void* residual = nullptr;
  const bool* mask = nullptr;  // by position
  // One bit per element, set where a piecewise activation is closed. With them the backward pass
  // does without the residual. Their order is the backend's own business.
  uint8_t* gates = nullptr;
  PerChannel slopes;  // PReLU's, of any sign; with stride 0 if there is only one
  Activation activation;

  TN_INLINE bool by_sample() const { return weight.sample_stride || bias.sample_stride; }
  TN_INLINE double leak(int64_t channel) const {
    return slopes.load(channel, activation.parameter);
  }
};

// A BatchNorm with known statistics, which the residual goes through before it is added.
struct ResidualNorm : Affine {
  const Moments* statistics = nullptr;  // by channel; null if the residual is added as it is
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
  TN_INLINE bool has_second_branch() const { return residual_norm.statistics != nullptr; }
  // Whether the pass comes by new statistics, which then go into the running ones.
  TN_INLINE bool measures() const { return batch_statistics && !totals_given; }
  TN_INLINE bool reduces() const { return measures() && !gathered; }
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
    if (batch_statistics || totals_given) return totals[set];
    const Moments stored{1, running.mean.load(set), running.variance.load(set)};
    if (commits && totals) totals[set] = stored;
    return stored;
  }

  template <class A>
  TN_INLINE Coefficients<A> applying(int64_t, int64_t channel, const Moments& total) const {
    return normalising<A>(channel, total);
  }

  template <class A>
  TN_INLINE ExtendedCoefficients<A> extended(int64_t channel, Coefficients<A> c) const {
    Coefficients<A> other{0, 1, 1, 0, 0, 0};
    if (has_second_branch()) {
      other = residual_norm.normalising<A>(channel, residual_norm.statistics[channel]);
      c.shift += other.shift;
    }
    return {c, static_cast<A>(leak(channel)), other.centre, other.scale};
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
  TN_INLINE bool has_second_branch() const { return other_grad_output != nullptr; }
  TN_INLINE bool by_sample() const {
    return Call::by_sample() || grad_weight.sample_stride || grad_bias.sample_stride;
  }
  TN_INLINE bool wants_parameters() const { return grad_weight.data || grad_bias.data; }
  TN_INLINE bool applies() const { return grad_input || grad_residual; }
  TN_INLINE bool reduces() const {
    return !totals_given &&
           (wants_parameters() || grad_slopes.data || totals || (batch_statistics && grad_input));
  }

  // The input is null when no result depends on it. The steps may still read it, for a sum that
  // nothing uses, so a backend puts this in its place.
  TN_INLINE const void* readable_input() const { return input ? input : grad_output; }

  // The pass in which the per-channel vectors are that sample's.
  TN_INLINE Backward of_sample(int64_t sample) const {
    Backward pass = *this;
    pass.weight = weight.of_sample(sample);
    pass.bias = bias.of_sample(sample);
    pass.grad_weight = grad_weight.of_sample(sample);
    pass.grad_bias = grad_bias.of_sample(sample);
    return pass;
  }

  // What is left to apply once grad_residual is written. Exact if the activation is ReLU or none.
  TN_INLINE Backward from_grad_residual() const {
    Backward pass = *this;
    pass.grad_output = grad_residual;
    pass.other_grad_output = pass.residual = pass.grad_residual = nullptr;
    pass.gates = nullptr;
    pass.rectified = false;
    pass.activation = {};
    return pass;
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

  template <class A>
  TN_INLINE ExtendedCoefficients<A> extended(int64_t channel, const Coefficients<A>& c) const {
    return {c, static_cast<A>(leak(channel)), 0, 1};
  }

 private:
  TN_INLINE Total weighted(int64_t channel, const Total& total) const {
    const double w = weight.load(channel, 1);
    return {total.first * w, total.second * w};
  }
};

}  // namespace torchnorm
