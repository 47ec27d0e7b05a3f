// Exponentials in float32, for a vector or a Pair of them.
//
// They split 2^t into 2^n 2^r, with n the integer nearest t.
#pragma once

#include "common/activation.h"

namespace torchnorm::cpu {

// 2^r for r in [-1/2, 1/2]. The relative error is 2e-7.
template <class V>
V exp2_near_zero(const V& r) {
  return polynomial(r, 1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151286, 0.00132647271);
}

// The e for which 2^r is (e + r) / (e - r), to a relative error of 4.4e-7. A sigmoid has a division
// anyway, so this takes it fewer and shorter steps than the polynomial would.
template <class V>
V even_part(const V& r) {
  return polynomial(r * r, 2.88540813, 0.115236035);
}

#if defined(__AVX512F__)

template <class V>
V vector_exp2(const V& t) {
  const V r = Math<V>::past_integer(t);
  return Math<V>::times_exp2(exp2_near_zero(r), t - r);
}

template <class V>
V vector_sigmoid(const V& z) {
  const V t = z * splat<V>(-kLog2E), r = Math<V>::past_integer(t), e = even_part(r);
  const V below = e - r;
  return below / (Math<V>::times_exp2(e + r, t - r) + below);
}

#else

// With no instruction that scales by a power of two, 2^n is spelt in a float's exponent bits. Those
// spell zero for n = -127, and infinity for n = 128.

// Adding this rounds to n, and leaves n + 127 in the low bits.
inline constexpr float kRounder = 0x1.8p23f + 127;

template <class V>
V vector_exp2(const V& unlimited) {
  const V t = Math<V>::clamp(unlimited, -127, 128);
  const V rounded = t + splat<V>(kRounder);
  const V r = t - (rounded - splat<V>(kRounder));
  return Math<V>::as_exponent(rounded) * exp2_near_zero(r);
}

template <class V>
V vector_sigmoid(const V& unlimited) {
  const V z = Math<V>::clamp(unlimited, -128 / kLog2E, 127 / kLog2E);
  const V rounded = mad(z, splat<V>(-kLog2E), splat<V>(kRounder));
  const V r = mad(z, splat<V>(-kLog2E), splat<V>(kRounder) - rounded);
  const V e = even_part(r), below = e - r;
  return below / mad(e + r, Math<V>::as_exponent(rounded), below);
}

#endif

}  // namespace torchnorm::cpu
