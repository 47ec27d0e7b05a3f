// Arithmetic on a vector V of lanes: a SIMD register on the CPU, one thread's pack on the GPU.
//
// V has + - * and the comparisons <= and >=, whose masks have |. Each device specialises Math<V>
// for the rest. The build never fuses a multiply and an add by itself, so an expression gives the
// same bits wherever it is inlined; write mad() where a fused one is wanted.
#pragma once

#include "common/portable.h"

namespace torchnorm {

template <class V>
struct Math;

template <class V>
using ScalarOf = typename Math<V>::Scalar;

// Whether Math<V> has a quicker sigmoid() than exp2() and reciprocal() would make.
template <class V>
inline constexpr bool kHasOwnSigmoid = requires(const V& z) { Math<V>::sigmoid(z); };

template <class V, class S>
TN_KERNEL_INLINE V splat(S value) {
  return Math<V>::splat(static_cast<ScalarOf<V>>(value));
}

// a * b + c
template <class V>
TN_KERNEL_INLINE V mad(const V& a, const V& b, const V& c) {
  return Math<V>::mad(a, b, c);
}

template <class Mask, class V>
TN_KERNEL_INLINE V select(const Mask& mask, const V& yes, const V& no) {
  return Math<V>::select(mask, yes, no);
}

// Coefficients from the constant term up.
template <class V, class... Higher>
TN_KERNEL_INLINE V polynomial(const V& x, double constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(constant);
  } else {
    return mad(polynomial(x, higher...), x, splat<V>(constant));
  }
}

}  // namespace torchnorm
