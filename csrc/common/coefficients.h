// The numbers by which a channel's elements are transformed.
#pragma once

#include <cmath>

#include "common/moments.h"

namespace torchnorm {

template <class V>
struct Coefficients {
  V centre, unit;   // u = (x - centre) * unit
  V scale, shift;   // z = (x - centre) * scale + shift
  V slope, offset;  // grad_input = g * scale + u * slope + offset
};

// Only PReLU and a normalised residual need these.
template <class V>
struct ExtendedCoefficients : Coefficients<V> {
  V leak;                             // a piecewise activation's slope below zero
  V residual_centre, residual_scale;  // z += (residual - residual_centre) * residual_scale
};

// Calls f with the same member of each of the arguments, for every member that the first one has.
template <class F, class C, class... Others>
TN_KERNEL_INLINE void for_each_coefficient(F&& f, C& c, Others&... others) {
  f(c.centre, others.centre...);
  f(c.unit, others.unit...);
  f(c.scale, others.scale...);
  f(c.shift, others.shift...);
  f(c.slope, others.slope...);
  f(c.offset, others.offset...);
  if constexpr (requires { c.leak; }) {
    f(c.leak, others.leak...);
    f(c.residual_centre, others.residual_centre...);
    f(c.residual_scale, others.residual_scale...);
  }
}

// A norm's own parameters.
struct Affine {
  // With groups they may differ by sample. Both are then present, in float32 or float64.
  PerChannel weight, bias;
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

}  // namespace torchnorm
