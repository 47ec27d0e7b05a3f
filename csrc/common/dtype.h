// The element types, and per-channel vectors whose type is known only at run time.
#pragma once

#include <cfloat>
#include <type_traits>

#include "common/portable.h"

namespace torchnorm {

enum class DType : int { kFloat32, kFloat64, kFloat16, kBFloat16 };

// The conversions take a float and a uint32_t, or SIMD vectors of them; the half is in the low
// 16 bits. They round to nearest even.
struct Float16 {
  uint16_t bits;

  template <class F, class U>
  static TN_INLINE F widen(U half) {
    const U magnitude = (half & 0x7fffu) << 13;
    const U subnormal = bits_as<U>(bits_as<F>(magnitude + (113u << 23)) - 0x1p-14f);
    const U normal = magnitude >= (31u << 23) ? magnitude + (224u << 23) : magnitude + (112u << 23);
    return bits_as<F>((magnitude < (1u << 23) ? subnormal : normal) | ((half & 0x8000u) << 16));
  }

  template <class U, class F>
  static TN_INLINE U narrow(F value) {
    const U bits = bits_as<U>(value);
    const U magnitude = bits & 0x7fffffffu;
    const U subnormal = bits_as<U>(bits_as<F>(magnitude) + 0.5f) - (126u << 23);
    const U normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
    const U finite = magnitude < (113u << 23) ? subnormal : normal;
    const U special = magnitude > (255u << 23) ? U{} + 0x7e00u : U{} + 0x7c00u;
    return (magnitude < (143u << 23) ? finite : special) | ((bits >> 16) & 0x8000u);
  }
};

struct BFloat16 {
  uint16_t bits;

  template <class F, class U>
  static TN_INLINE F widen(U half) {
    return bits_as<F>(half << 16);
  }

  template <class U, class F>
  static TN_INLINE U narrow(F value) {
    const U bits = bits_as<U>(value);
    return value == value ? (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16 : U{} + 0x7fc0u;
  }
};

// The type in which elements of T are computed.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
TN_INLINE Wide<T> widen(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return T::template widen<float>(uint32_t{value.bits});
  }
}

template <class T>
TN_INLINE T narrow(Wide<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return T{static_cast<uint16_t>(T::template narrow<uint32_t>(value))};
  }
}

TN_CALLS_EITHER_SIDE
template <class F>
TN_INLINE auto with_dtype(DType dtype, F&& f) {
  if (dtype == DType::kFloat32) return f(TypeTag<float>{});
  if (dtype == DType::kFloat64) return f(TypeTag<double>{});
  if (dtype == DType::kFloat16) return f(TypeTag<Float16>{});
  return f(TypeTag<BFloat16>{});
}

TN_INLINE int element_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kFloat64 ? 8 : 2;
}

// False for NaN too.
TN_INLINE bool within(double value, double limit) { return (value >= -limit) & (value <= limit); }

// A weight, bias, running statistic or parameter gradient; `data` is null when it is absent.
struct PerChannel {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;
  int64_t sample_stride = 0;  // zero if all samples share the vector

  // load() and store() see only the first sample's vector.
  TN_INLINE PerChannel of_sample(int64_t sample) const {
    const int64_t bytes = data ? sample * sample_stride * element_bytes(dtype) : 0;
    return {static_cast<char*>(data) + bytes, stride, dtype, sample_stride};
  }

  TN_INLINE double load(int64_t channel, double if_absent = 0) const {
    if (!data) return if_absent;
    return with_dtype(dtype, [&](auto tag) -> double {
      return widen(static_cast<const typename decltype(tag)::type*>(data)[channel * stride]);
    });
  }

  TN_INLINE void store(int64_t channel, double value) const {
    if (!data) return;
    with_dtype(dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      static_cast<T*>(data)[channel * stride] = narrow<T>(static_cast<Wide<T>>(value));
    });
  }

  // Whether `value` would be stored as a finite number.
  TN_INLINE bool holds(double value) const {
    return within(value, dtype == DType::kFloat32   ? FLT_MAX
                         : dtype == DType::kFloat64 ? DBL_MAX
                         : dtype == DType::kFloat16 ? 65504.0
                                                    : 0x1.fep127);
  }
};

}  // namespace torchnorm
