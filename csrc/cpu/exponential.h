// Exponentials in float32 for processors with no instruction that scales by a power of two.
//
// Both split 2^t into 2^n 2^r, with n the integer nearest t, and spell 2^n in a float's exponent
// bits. Those spell zero for n = -127, and infinity for n = 128.
#pragma once

#include "common/activation.h"

namespace torchnorm::cpu {

// Adding this rounds to n, and leaves n + 127 in the low bits.
inline constexpr float kRounder = 0x1.8p23f + 127;

// 2^r for r in [-1/2, 1/2]. The relative error is 2e-7.
template <class V>
V exp2_near_zero(const V& r) {
  return polynomial(r, 1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151286, 0.00132647271);
}

template <class V>
V exp2_by_bits(const V& unlimited) {
  const V t = Math<V>::clamp(unlimited, -127, 128);
  const V rounded = t + splat<V>(kRounder);
  const V r = t - (rounded - splat<V>(kRounder));
  return Math<V>::as_exponent(rounded) * exp2_near_zero(r);
}

// There is a division anyway, so 2^r is taken as the quotient (e + r) / (e - r), for a quadratic e
// fitted to a relative error of 4.4e-7. That takes fewer and shorter steps than a polynomial.
template <class V>
V sigmoid_by_bits(const V& unlimited) {
  const V z = Math<V>::clamp(unlimited, -128 / kLog2E, 127 / kLog2E);
  const V rounded = mad(z, splat<V>(-kLog2E), splat<V>(kRounder));
  const V r = mad(z, splat<V>(-kLog2E), splat<V>(kRounder) - rounded);
  const V e = polynomial(r * r, 2.88540813, 0.115236035);
  const V below = e - r;
  return below / mad(e + r, Math<V>::as_exponent(rounded), below);
}

}  // namespace torchnorm::cpu
