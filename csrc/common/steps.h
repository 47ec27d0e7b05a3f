// All that the passes do once per element, for every device.
//
// A backend walks a tile and calls reduce() or apply() for each vector of elements. `at` is its
// view of that vector:
//   input(), residual(), grad_output()   load it, widened
//   store(tensor, v)                     round and store the lanes inside the tile
//   gates(), store_gates(mask)           the saved gates
//   counted(v)                           zero the lanes outside the tile or outside the mask
//   unmasked(v)                          zero the lanes outside the mask
#pragma once

#include "common/passes.h"

namespace torchnorm {

// What a kernel is compiled for; all else is decided at run time. Each backend picks its cases.
enum class Epilogue : int {
  kNone,
  kAddRelu,  // a residual, then ReLU
  kAny,      // any activation, residual and mask
  kRelu,     // the first of the cases below; nvcc needs it to have a name
};

// The cases after kAny: one activation, with no residual.
constexpr Epilogue only(Curve curve) {
  return Epilogue{static_cast<int>(Epilogue::kAny) + static_cast<int>(curve)};
}

template <Epilogue E>
using EpilogueTag = std::integral_constant<Epilogue, E>;

// Whether there may be a residual, and so gates.
template <Epilogue E>
inline constexpr bool kAdds = E == Epilogue::kAddRelu || E == Epilogue::kAny;

// The forward statistics depend on the mask alone.
template <Epilogue E, class Pass>
inline constexpr Epilogue kReducingEpilogue =
    Pass::kBackward || E == Epilogue::kAny ? E : Epilogue::kNone;

template <class Pass>
bool has_epilogue(const Pass& pass) {
  return pass.mask || pass.has_residual() || pass.activation.curve != Curve::kIdentity;
}

// As much of it as E makes known to the compiler.
template <Epilogue E>
TN_KERNEL_INLINE Activation activation_of(const Call& call) {
  if (E == Epilogue::kAny) return call.activation;
  if (E == Epilogue::kAddRelu) return {Curve::kRelu, 0};
  const int curve =
      E == Epilogue::kNone ? 0 : static_cast<int>(E) - static_cast<int>(Epilogue::kAny);
  return {Curve{curve}, call.activation.parameter};
}

// The backward pass recomputes the activation's argument with this very function.
template <Epilogue E, class At, class V>
TN_KERNEL_INLINE V preactivation(const Call& call, const At& at, const V& centred,
                                 const Coefficients<V>& c) {
  const V z = mad(centred, c.scale, c.shift);
  return kAdds<E> && call.residual ? z + at.residual() : z;
}

template <Epilogue E, class At, class V>
TN_KERNEL_INLINE void reduce(const Forward&, const At& at, const Coefficients<V>& c,
                             Sums<V>& sums) {
  // The unit is a power of two, so only the difference rounds.
  const V u = at.counted(mad(at.input(), c.unit, V{} - c.centre * c.unit));
  sums = {sums.first + u, mad(u, u, sums.second)};
}

template <Epilogue E, class At, class V>
TN_KERNEL_INLINE void apply(const Forward& pass, const At& at, const Coefficients<V>& c) {
  V z = preactivation<E>(pass, at, at.input() - c.centre, c);
  const Activation activation = activation_of<E>(pass);
  if (activation.piecewise()) {
    const Piecewise<V> curve(activation);
    if (kAdds<E> && pass.gates) at.store_gates(curve.closed(z));
    z = curve.value(z);
  } else if constexpr (E >= Epilogue::kAny) {
    if (activation.smooth()) {
      z = with_smooth<V>(activation, [&](auto curve) { return curve.value(z); });
    }
  }
  at.store(pass.output, at.unmasked(z));
}

// The gradient before the activation.
template <Epilogue E, class At, class V>
TN_KERNEL_INLINE V inner_gradient(const Backward& pass, const At& at, const Coefficients<V>& c) {
  const V g = at.grad_output();
  const auto z = [&] { return preactivation<E>(pass, at, at.input() - c.centre, c); };
  const Activation activation = activation_of<E>(pass);
  if (activation.piecewise()) {
    const Piecewise<V> curve(activation);
    if (kAdds<E> && pass.gates) return curve.gated(at.gates(), g);
    return curve.gated(curve.closed(kAdds<E> && pass.rectified ? at.residual() : z()), g);
  } else if constexpr (E >= Epilogue::kAny) {
    if (activation.smooth()) {
      const V argument = z();
      return g * with_smooth<V>(activation, [&](auto curve) { return curve.derivative(argument); });
    }
  }
  return g;
}

template <Epilogue E, class At, class V>
TN_KERNEL_INLINE void reduce(const Backward& pass, const At& at, const Coefficients<V>& c,
                             Sums<V>& sums) {
  const V g = at.counted(inner_gradient<E>(pass, at, c));
  const V u = at.counted((at.input() - c.centre) * c.unit);
  sums = {sums.first + g, mad(g, u, sums.second)};
}

template <Epilogue E, class At, class V>
TN_KERNEL_INLINE void apply(const Backward& pass, const At& at, const Coefficients<V>& c) {
  const V g = inner_gradient<E>(pass, at, c);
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
