// An *epilogue* is what a kernel is compiled for beyond the norm itself: an activation, a residual,
// a mask. All that it leaves open is decided at run time. Each backend picks the ones it compiles.
#pragma once

#include "common/passes.h"

namespace torchnorm {

enum class Epilogue : int {
  kNone,
  kAddRelu,  // ReLU, with a residual or gates or both
  kAny,      // any residual and mask, and any activation but PReLU
  // One for each Curve from here on; see only(). nvcc needs a name for those that it compiles.
  kRelu,
  kPrelu = kAny + static_cast<int>(Curve::kPrelu),
  kNormAdd = kAny + std::size(kCurves),  // forward: a normalised residual, then ReLU or nothing
  kTwoGradients,                         // backward: the sum of two, through ReLU or nothing
  kEvery,                                // whatever a pass can ask for
};

// One activation, with no residual, gates or mask.
constexpr Epilogue only(Curve curve) {
  return Epilogue{static_cast<int>(Epilogue::kAny) + static_cast<int>(curve)};
}

template <Epilogue E>
using EpilogueTag = std::integral_constant<Epilogue, E>;

// Whether there may be a mask, and the activation is not known.
template <Epilogue E>
inline constexpr bool kGeneral = E == Epilogue::kAny || E == Epilogue::kEvery;

// The one activation of only(), else the identity.
template <Epilogue E>
inline constexpr Curve kOnlyCurve =
    E > Epilogue::kAny&& E < Epilogue::kNormAdd
        ? Curve{static_cast<int>(E) - static_cast<int>(Epilogue::kAny)}
        : Curve::kIdentity;

template <Epilogue E>
inline constexpr bool kOnlySmooth = Activation{kOnlyCurve<E>}.smooth();

// A bit for each smooth Curve that the activation may be.
template <Epilogue E>
inline constexpr uint32_t kSmoothCandidates =
    kGeneral<E> ? kSmoothCurves : kSmoothCurves & 1u << static_cast<int>(kOnlyCurve<E>);

// Whether there may be a residual, or gates.
template <Epilogue E>
inline constexpr bool kAdds = E != Epilogue::kNone && kOnlyCurve<E> == Curve::kIdentity;

// Whether there may be each of the features that kAny leaves out.
template <Epilogue E>
inline constexpr bool kHasSlopes = E == Epilogue::kPrelu || E == Epilogue::kEvery;
template <Epilogue E>
inline constexpr bool kNormalisesResidual = E == Epilogue::kNormAdd || E == Epilogue::kEvery;
template <Epilogue E>
inline constexpr bool kAddsGradients = E == Epilogue::kTwoGradients || E == Epilogue::kEvery;

// What the steps take. Only the epilogues that need more pay for it.
template <Epilogue E>
inline constexpr bool kExtended = kHasSlopes<E> || kNormalisesResidual<E>;
template <Epilogue E, class V>
using CoefficientsFor = std::conditional_t<kExtended<E>, ExtendedCoefficients<V>, Coefficients<V>>;
template <Epilogue E, class Pass, class V>
using SumsFor = std::conditional_t<Pass::kBackward && kHasSlopes<E>, SlopeSums<V>, Sums<V>>;

// The forward statistics depend on the mask alone.
template <Epilogue E, class Pass>
inline constexpr Epilogue kReducingEpilogue = Pass::kBackward ? E
                                              : kGeneral<E>   ? Epilogue::kAny
                                                              : Epilogue::kNone;

template <class Pass>
bool has_epilogue(const Pass& pass) {
  return pass.mask || pass.has_residual() || pass.activation.curve != Curve::kIdentity;
}

// kAny if that serves the pass, else kEvery.
template <class Pass>
Epilogue general_epilogue(const Pass& pass) {
  const bool beyond = pass.activation.curve == Curve::kPrelu || pass.has_second_branch();
  return beyond ? Epilogue::kEvery : Epilogue::kAny;
}

// The epilogue that serves the pass and leaves least to run time.
template <class Pass>
Epilogue narrowest_epilogue(const Pass& pass) {
  const Curve curve = pass.activation.curve;
  if (!has_epilogue(pass)) return Epilogue::kNone;
  if (pass.mask) return general_epilogue(pass);
  if (!pass.has_residual()) return only(curve);
  if (pass.has_second_branch() && curve <= Curve::kRelu)
    return Pass::kBackward ? Epilogue::kTwoGradients : Epilogue::kNormAdd;
  return curve == Curve::kRelu ? Epilogue::kAddRelu : general_epilogue(pass);
}

// As much of it as E makes known to the compiler.
template <Epilogue E>
TN_KERNEL_INLINE Activation activation_of(const Call& call) {
  if (E == Epilogue::kAddRelu) return {Curve::kRelu, 0};
  if (kAdds<E>) return call.activation;
  return {kOnlyCurve<E>, call.activation.parameter};
}

}  // namespace torchnorm
