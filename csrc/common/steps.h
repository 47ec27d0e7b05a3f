// All that the passes do once per element, for every device.
//
// A backend walks a tile and calls reduce() or apply() for each vector of elements, with the
// CoefficientsFor and SumsFor its epilogue. `at` is its view of that vector:
//   input(), residual(), grad_output()   load it, widened
//   store(tensor, v)                     round and store the lanes inside the tile
//   gates(), store_gates(mask)           the saved gates
//   counted(v)                           zero the lanes outside the tile or outside the mask
//   unmasked(v)                          zero the lanes outside the mask
// and, only if kAddsGradients:
//   other_grad_output()                  load it, widened
//   rounded(v)                           round to the tensors' type, and widen again
#pragma once

#include "common/epilogue.h"

namespace torchnorm {

// Calls f(curve) if the activation is piecewise, and returns whether it is.
template <Epilogue E, class C, class F>
TN_KERNEL_INLINE bool if_piecewise([[maybe_unused]] const Call& call, const C& c,
                                   [[maybe_unused]] F&& f) {
  using V = decltype(c.centre);
  if constexpr (E == Epilogue::kNone || kOnlySmooth<E>) {
    return false;
  } else {
    const Activation activation = activation_of<E>(call);
    if (!activation.piecewise()) return false;
    if constexpr (kHasSlopes<E>) {
      f(Piecewise<V>(activation, c.leak));
    } else if constexpr (E == Epilogue::kNormAdd || E == Epilogue::kTwoGradients) {
      f(Piecewise<V>({Curve::kRelu, 0}));
    } else {
      f(Piecewise<V>(activation));
    }
    return true;
  }
}

// The activation's argument. The backward pass recomputes it with this very function.
template <Epilogue E, class Pass, class At, class C>
TN_KERNEL_INLINE auto preactivation(const Pass& pass, const At& at, const C& c) {
  const auto z = mad(at.input() - c.centre, c.scale, c.shift);
  if constexpr (kNormalisesResidual<E> && !Pass::kBackward) {
    return pass.residual ? mad(at.residual() - c.residual_centre, c.residual_scale, z) : z;
  } else {
    return kAdds<E> && pass.residual ? z + at.residual() : z;
  }
}

template <Epilogue E, class At, class V>
TN_KERNEL_INLINE void reduce(const Forward&, const At& at, const Coefficients<V>& c,
                             Sums<V>& sums) {
  // The unit is a power of two, so only the difference rounds.
  const V u = at.counted(mad(at.input(), c.unit, V{} - c.centre * c.unit));
  sums = {sums.first + u, mad(u, u, sums.second)};
}

template <Epilogue E, class At, class C>
TN_KERNEL_INLINE void apply(const Forward& pass, const At& at, const C& c) {
  using V = decltype(c.centre);
  V z = preactivation<E>(pass, at, c);
  [[maybe_unused]] const bool done = if_piecewise<E>(pass, c, [&](const auto& curve) {
    if (kAdds<E> && pass.gates) at.store_gates(curve.closed(z));
    z = curve.value(z);
  });
  if constexpr (kSmoothCandidates<E> != 0) {
    const Activation activation = activation_of<E>(pass);
    if (!done && activation.curve != Curve::kIdentity)
      z = with_smooth<V, kSmoothCandidates<E>>(activation,
                                               [&](auto curve) { return curve.value(z); });
  }
  at.store(pass.output, at.unmasked(z));
}

// The gradient of the output. A sum of two is rounded, as autograd's own sum would be.
template <Epilogue E, class At>
TN_KERNEL_INLINE auto outer_gradient([[maybe_unused]] const Backward& pass, const At& at) {
  if constexpr (kAddsGradients<E>) {
    if (E == Epilogue::kTwoGradients || pass.other_grad_output)
      return at.rounded(at.grad_output() + at.other_grad_output());
  }
  return at.grad_output();
}

// The gradient before the activation, from `g` after it.
template <Epilogue E, class At, class C, class V>
TN_KERNEL_INLINE V inner_gradient(const Backward& pass, const At& at, const C& c, V g) {
  const auto z = [&] { return preactivation<E>(pass, at, c); };
  [[maybe_unused]] const bool done = if_piecewise<E>(pass, c, [&](const auto& curve) {
    if (kAdds<E> && pass.gates) {
      g = curve.gated(at.gates(), g);
    } else {
      g = curve.gated(curve.closed(kAdds<E> && pass.rectified ? at.residual() : z()), g);
    }
  });
  if constexpr (kSmoothCandidates<E> != 0) {
    const Activation activation = activation_of<E>(pass);
    if (!done && activation.curve != Curve::kIdentity) {
      const V argument = z();
      return g * with_smooth<V, kSmoothCandidates<E>>(
                     activation, [&](auto curve) { return curve.derivative(argument); });
    }
  }
  return g;
}

// Returns the gradient before the activation. A backend that keeps it may apply from that, with no
// epilogue.
template <Epilogue E, class At, class C, class S>
TN_KERNEL_INLINE auto reduce(const Backward& pass, const At& at, const C& c, S& sums) {
  using V = decltype(c.centre);
  const V outer = outer_gradient<E>(pass, at);
  const V g = at.counted(inner_gradient<E>(pass, at, c, outer));
  const V u = at.counted((at.input() - c.centre) * c.unit);
  sums.first = sums.first + g;
  sums.second = mad(g, u, sums.second);
  if constexpr (kHasSlopes<E>) {
    if (E == Epilogue::kPrelu || pass.grad_slopes.data) {
      const V z = preactivation<E>(pass, at, c);
      sums.third = sums.third + at.counted(select(z >= V{}, V{}, outer * z));
    }
  }
  return g;
}

template <Epilogue E, class At, class C>
TN_KERNEL_INLINE void apply(const Backward& pass, const At& at, const C& c) {
  using V = decltype(c.centre);
  const V g = inner_gradient<E>(pass, at, c, outer_gradient<E>(pass, at));
  if constexpr (kAdds<E>) {
    if (pass.grad_residual) at.store(pass.grad_residual, at.unmasked(g));
    if (!pass.grad_input) return;
  }
  V through_statistics{};
  if (pass.batch_statistics) {
    through_statistics = mad((at.input() - c.centre) * c.unit, c.slope, c.offset);
  }
  at.store(pass.grad_input, at.unmasked(mad(g, c.scale, through_statistics)));
}

}  // namespace torchnorm
