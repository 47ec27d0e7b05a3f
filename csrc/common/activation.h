// The activations, each defined once for every device. All of them pass NaN through.
//
// To add a smooth one: a struct with value() and derivative(), an enumerator with its row of
// kCurves, and a line in smooth_curve().
#pragma once

#include <iterator>

#include "common/arithmetic.h"

namespace torchnorm {

enum class Curve : int {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kRelu6,
  kSilu,
  kGelu,
  kGeluTanh,
  kHardswish,
  kSigmoid,
  kMish,
  kElu,
  kPrelu,
};

struct CurveFacts {
  const char* name;
  bool piecewise;  // two straight pieces, or three of which the outer ones are flat
};

// Indexed by Curve.
inline constexpr CurveFacts kCurves[] = {
    {"identity", false}, {"relu", true},  {"leaky_relu", true}, {"relu6", true},
    {"silu", false},     {"gelu", false}, {"gelu_tanh", false}, {"hardswish", false},
    {"sigmoid", false},  {"mish", false}, {"elu", false},       {"prelu", true},
};

// A bit for each Curve, since a GPU cannot read the table.
inline constexpr uint32_t kPiecewiseCurves = [] {
  uint32_t bits = 0, bit = 1;
  for (const CurveFacts& curve : kCurves) {
    if (curve.piecewise) bits |= bit;
    bit <<= 1;
  }
  return bits;
}();
inline constexpr uint32_t kSmoothCurves = ((1u << std::size(kCurves)) - 2) & ~kPiecewiseCurves;

struct Activation {
  Curve curve = Curve::kIdentity;
  double parameter = 0;  // LeakyReLU's slope, or ELU's alpha

  TN_INLINE constexpr bool piecewise() const {
    return kPiecewiseCurves >> static_cast<int>(curve) & 1;
  }
  TN_INLINE constexpr bool smooth() const { return curve != Curve::kIdentity && !piecewise(); }
};

inline constexpr double kLog2E = 1.44269504088896340736;

// ReLU, LeakyReLU, ReLU6 and PReLU. One bit, the gate, tells the derivative.
template <class V>
struct Piecewise {
  V slope;
  bool leaks, capped;

  TN_KERNEL_INLINE explicit Piecewise(const Activation& activation)
      : slope(splat<V>(activation.parameter)),
        leaks(activation.curve == Curve::kLeakyRelu),
        capped(activation.curve == Curve::kRelu6) {}

  // With a slope for each lane, as PReLU needs.
  TN_KERNEL_INLINE Piecewise(const Activation& activation, const V& slopes)
      : slope(slopes),
        leaks(activation.curve == Curve::kLeakyRelu || activation.curve == Curve::kPrelu),
        capped(activation.curve == Curve::kRelu6) {}

  TN_KERNEL_INLINE auto closed(const V& z) const {
    const auto negative = z <= V{};
    return capped ? negative | (z >= splat<V>(6)) : negative;
  }

  TN_KERNEL_INLINE V value(const V& z) const {
    const V rectified = gated(z <= V{}, z);
    return capped ? select(z >= splat<V>(6), splat<V>(6), rectified) : rectified;
  }

  // A closed gate selects zero; multiplying by zero would turn an infinity into NaN.
  template <class Mask>
  TN_KERNEL_INLINE V gated(const Mask& closed, const V& v) const {
    return leaks ? select(closed, v * slope, v) : select(closed, V{}, v);
  }
};

template <class V>
struct Sigmoid {
  static TN_KERNEL_INLINE V value(const V& z) {
    if constexpr (kHasOwnSigmoid<V>) {
      return Math<V>::sigmoid(z);
    } else {
      return Math<V>::reciprocal(splat<V>(1) + Math<V>::exp2(z * splat<V>(-kLog2E)));
    }
  }
  static TN_KERNEL_INLINE V derivative(const V& z) {
    const V s = value(z);
    return s * (splat<V>(1) - s);
  }
};

template <class V>
struct Silu {
  static TN_KERNEL_INLINE V value(const V& z) { return z * Sigmoid<V>::value(z); }
  static TN_KERNEL_INLINE V derivative(const V& z) {
    const V s = Sigmoid<V>::value(z);
    return mad(z * s, splat<V>(1) - s, s);
  }
};

template <class V>
struct Gelu {
  static constexpr double kRootHalf = 0.70710678118654752440;
  static constexpr double kDensityAtZero = 0.39894228040143267794;

  static TN_KERNEL_INLINE V bell(const V& z) {
    return Math<V>::exp2(z * z * splat<V>(-0.5 * kLog2E));
  }

  // The normal distribution function.
  static TN_KERNEL_INLINE V cumulative(const V& z) {
    if constexpr (sizeof(ScalarOf<V>) == 8) {
      return splat<V>(0.5) * Math<V>::erfc(z * splat<V>(-kRootHalf));
    } else {
      // Abramowitz and Stegun 26.2.17, within 7.5e-8.
      const V t = Math<V>::reciprocal(polynomial(select(z <= V{}, V{} - z, z), 1, 0.2316419));
      const V series =
          polynomial(t, 0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429);
      const V tail = bell(z) * (t * splat<V>(kDensityAtZero)) * series;
      return select(z <= V{}, tail, splat<V>(1) - tail);
    }
  }

  static TN_KERNEL_INLINE V value(const V& z) { return z * cumulative(z); }
  static TN_KERNEL_INLINE V derivative(const V& z) {
    return mad(z * splat<V>(kDensityAtZero), bell(z), cumulative(z));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class V>
struct GeluTanh {
  static constexpr double kLinear = 1.59576912160573071176;  // 2 sqrt(2 / pi)
  static constexpr double kCubic = 0.044715 * kLinear;

  static TN_KERNEL_INLINE V cumulative(const V& z) {
    return Sigmoid<V>::value(z * polynomial(z * z, kLinear, kCubic));
  }
  static TN_KERNEL_INLINE V value(const V& z) { return z * cumulative(z); }
  static TN_KERNEL_INLINE V derivative(const V& z) {
    const V s = cumulative(z);
    return mad(z * s * (splat<V>(1) - s), polynomial(z * z, kLinear, 3 * kCubic), s);
  }
};

template <class V>
struct Hardswish {
  // 0 up to -3, 1 from 3, and 1/2 + slope z between.
  static TN_KERNEL_INLINE V ramp(const V& z, double slope) {
    const V rising = select(z >= splat<V>(3), splat<V>(1), polynomial(z, 0.5, slope));
    return select(z <= splat<V>(-3), V{}, rising);
  }
  static TN_KERNEL_INLINE V value(const V& z) { return z * ramp(z, 1.0 / 6); }
  static TN_KERNEL_INLINE V derivative(const V& z) { return ramp(z, 1.0 / 3); }
};

// z tanh(log(1 + e)) for e = exp(z). The tanh is n / (n + 2) for n = e (e + 2).
template <class V>
struct Mish {
  // From here on the tanh is 1 even in float64, and n does not yet overflow float32.
  static constexpr double kSaturated = 21;

  static TN_KERNEL_INLINE V limited(const V& z) {
    return select(z >= splat<V>(kSaturated), splat<V>(kSaturated), z);
  }
  static TN_KERNEL_INLINE V value(const V& z) {
    const V e = Math<V>::exp2(limited(z) * splat<V>(kLog2E));
    const V n = e * (e + splat<V>(2));
    return z * (n * Math<V>::reciprocal(n + splat<V>(2)));
  }
  static TN_KERNEL_INLINE V derivative(const V& unlimited) {
    const V z = limited(unlimited);
    const V e = Math<V>::exp2(z * splat<V>(kLog2E));
    const V n = e * (e + splat<V>(2));
    const V r = Math<V>::reciprocal(n + splat<V>(2));
    return mad(z * (e * r), polynomial(e, 4, 4), n) * r;
  }
};

template <class V>
struct Elu {
  // Above this, exp(z) - 1 would cancel, and five terms of its series are enough.
  static constexpr double kNearZero = sizeof(ScalarOf<V>) == 8 ? -0x1p-10 : -0x1p-3;
  ScalarOf<V> alpha;

  TN_KERNEL_INLINE V value(const V& z) const {
    const V series = z * polynomial(z, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120);
    const V difference = Math<V>::exp2(z * splat<V>(kLog2E)) - splat<V>(1);
    const V below = select(z >= splat<V>(kNearZero), series, difference);
    return select(z <= V{}, splat<V>(alpha) * below, z);
  }
  TN_KERNEL_INLINE V derivative(const V& z) const {
    const V above = select(z >= V{}, splat<V>(1), z);  // which keeps NaN
    return select(z <= V{}, splat<V>(alpha) * Math<V>::exp2(z * splat<V>(kLog2E)), above);
  }
};

template <Curve kCurve, class V>
TN_KERNEL_INLINE auto smooth_curve([[maybe_unused]] const Activation& activation) {
  if constexpr (kCurve == Curve::kSilu) return Silu<V>{};
  if constexpr (kCurve == Curve::kGelu) return Gelu<V>{};
  if constexpr (kCurve == Curve::kGeluTanh) return GeluTanh<V>{};
  if constexpr (kCurve == Curve::kHardswish) return Hardswish<V>{};
  if constexpr (kCurve == Curve::kSigmoid) return Sigmoid<V>{};
  if constexpr (kCurve == Curve::kMish) return Mish<V>{};
  if constexpr (kCurve == Curve::kElu)
    return Elu<V>{static_cast<ScalarOf<V>>(activation.parameter)};
}

// Returns f(curve) for a smooth activation. kCandidates has a bit for each Curve that it may be.
template <class V, uint32_t kCandidates, int kFirst = 0, class F>
TN_KERNEL_INLINE V with_smooth(const Activation& activation, F&& f) {
  constexpr uint32_t kLeft = kCandidates >> kFirst;
  if constexpr (kLeft == 1) {
    return f(smooth_curve<Curve{kFirst}, V>(activation));
  } else {
    if constexpr (kLeft & 1) {
      if (activation.curve == Curve{kFirst}) return f(smooth_curve<Curve{kFirst}, V>(activation));
    }
    return with_smooth<V, kCandidates, kFirst + 1>(activation, f);
  }
}

}  // namespace torchnorm
