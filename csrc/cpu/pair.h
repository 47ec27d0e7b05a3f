// Two vectors that are worked on as one, or two such pairs.
//
// Their instructions alternate, which keeps the processor busy through a long formula, and they
// can share one rounding to bfloat16.
#pragma once

#include "cpu/simd.h"

namespace torchnorm::cpu {

template <class V>
struct Pair {
  V low, high;

#define TN_PAIRWISE(op)                                                      \
  friend auto operator op(const Pair& a, const Pair& b) {                    \
    return Pair<decltype(a.low op b.low)>{a.low op b.low, a.high op b.high}; \
  }
  TN_PAIRWISE(+)
  TN_PAIRWISE(-)
  TN_PAIRWISE(*)
  TN_PAIRWISE(/)
  TN_PAIRWISE(|)
  TN_PAIRWISE(<=)
  TN_PAIRWISE(>=)
#undef TN_PAIRWISE
};

// make(0) to make(kCount - 1) as one value, for a power of two.
template <int kCount, template <class> class Two = Pair, class F>
auto in_pairs(F&& make, int first = 0) {
  if constexpr (kCount == 1) {
    return make(first);
  } else {
    using Half = decltype(in_pairs<kCount / 2, Two>(make));
    return Two<Half>{in_pairs<kCount / 2, Two>(make, first),
                     in_pairs<kCount / 2, Two>(make, first + kCount / 2)};
  }
}

// The sum of the vectors in it.
template <class V>
auto folded(const V& v) {
  if constexpr (requires { v.low; }) {
    return folded(v.low + v.high);
  } else {
    return v;
  }
}

}  // namespace torchnorm::cpu

namespace torchnorm {

template <class Half>
struct Math<cpu::Pair<Half>> {
  using Scalar = ScalarOf<Half>;
  using V = cpu::Pair<Half>;
  using Each = Math<Half>;

  static V splat(Scalar value) { return {Each::splat(value), Each::splat(value)}; }
  static V select(const auto& mask, const V& yes, const V& no) {
    return {Each::select(mask.low, yes.low, no.low), Each::select(mask.high, yes.high, no.high)};
  }
  static V mad(const V& a, const V& b, const V& c) {
    return {Each::mad(a.low, b.low, c.low), Each::mad(a.high, b.high, c.high)};
  }
#if defined(__AVX512F__)
  static V past_integer(const V& t) {
    return {Each::past_integer(t.low), Each::past_integer(t.high)};
  }
  static V times_exp2(const V& v, const V& n) {
    return {Each::times_exp2(v.low, n.low), Each::times_exp2(v.high, n.high)};
  }
#else
  static V clamp(const V& v, float least, float most) {
    return {Each::clamp(v.low, least, most), Each::clamp(v.high, least, most)};
  }
  static V as_exponent(const V& v) { return {Each::as_exponent(v.low), Each::as_exponent(v.high)}; }
#endif
  static V reciprocal(const V& v) { return splat(1) / v; }
  static V exp2(const V& t) { return cpu::vector_exp2(t); }
  static V sigmoid(const V& z) { return cpu::vector_sigmoid(z); }
};

}  // namespace torchnorm
