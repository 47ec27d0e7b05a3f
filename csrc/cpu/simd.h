// SIMD vectors for the instruction set that this file is compiled for: AVX-512, AVX2, or 16 bytes
// of whatever the compiler targets (SSE2, NEON). No other file uses intrinsics.
#pragma once

#include <cmath>
#include <utility>

#include "common/arithmetic.h"
#include "common/dtype.h"
#include "cpu/exponential.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace torchnorm::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// Whether this build serves only x86 processors too old for AVX2.
#if defined(__SSE2__) && !defined(__AVX2__)
inline constexpr bool kLastResort = true;
#else
inline constexpr bool kLastResort = false;
#endif

template <class S, int N>
struct VectorOf {
  typedef S type __attribute__((vector_size(N * sizeof(S))));
};

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(Wide<T>);

// Widened elements of T, and the result of comparing them.
template <class T>
using Vector = typename VectorOf<Wide<T>, kLanes<T>>::type;
template <class T>
using Mask = decltype(Vector<T>{} < Vector<T>{});

// The same elements as they lie in memory.
template <class T>
using Stored = typename VectorOf<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kLanes<T>>::type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = VectorOf<uint32_t, kLanes<float>>::type;
using Halves = Stored<Float16>;
using Shorts = VectorOf<uint16_t, 2 * kLanes<float>>::type;  // two of those

// Conversions

inline Words extend(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

template <class T>
Vector<T> widen_vector(Stored<T> stored) {
  if constexpr (std::is_floating_point_v<T>) {
    return stored;
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return _mm512_cvtph_ps((__m256i)stored);
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return _mm256_cvtph_ps((__m128i)stored);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // Loading into both halves is free, and one shuffle then does for extending and shifting.
    constexpr uint16_t kZero = 0xffff;
    constexpr Shorts kOrder{kZero, 0x0100, kZero, 0x0302, kZero, 0x0504, kZero, 0x0706,
                            kZero, 0x0908, kZero, 0x0b0a, kZero, 0x0d0c, kZero, 0x0f0e};
    return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)stored),
                                       (__m256i)kOrder);
#elif defined(__aarch64__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return (Floats)vcvt_f32_f16((float16x4_t)stored);
#endif
  } else {
    return T::template widen<Floats>(extend(stored));
  }
}

// Every word is below 2^16.
inline Halves shorten(Words words) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)words);
#elif defined(__AVX2__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

template <class T>
Stored<T> narrow_vector(Vector<T> v) {
  if constexpr (std::is_floating_point_v<T>) {
    return v;
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // BFloat16::narrow in five instructions, not eight. AVX512-BF16 has one that flushes
    // subnormals; with a test for those it is no faster.
    const __m512i bits = (__m512i)v;
    __m512i sum =
        _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000), _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q),
                              bits, _mm512_set1_epi32(0x7fff));
    sum = _mm512_mask_add_epi32(sum, _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000)), sum,
                                _mm512_set1_epi32(1));
    constexpr Halves kHighHalves{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return (Halves)_mm512_castsi512_si256(
        _mm512_permutexvar_epi16(_mm512_castsi256_si512((__m256i)kHighHalves), sum));
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return (Halves)vcvt_f16_f32((float32x4_t)v);
#endif
  } else {
    return shorten(T::template narrow<Words>(v));
  }
}

// narrow_vector() of two at once, for values that are not signalling NaNs. Only AVX2 gains from it.
#if defined(__AVX2__) && !defined(__AVX512F__)
inline constexpr bool kNarrowsTwo = true;

inline Shorts narrow_two(BFloat16, Floats a, Floats b) {
  // The floats' upper and lower halves go into a vector each.
  constexpr Shorts kApart{0x0100, 0x0504, 0x0908, 0x0d0c, 0x0302, 0x0706, 0x0b0a, 0x0f0e,
                          0x0100, 0x0504, 0x0908, 0x0d0c, 0x0302, 0x0706, 0x0b0a, 0x0f0e};
  const __m256i first = _mm256_shuffle_epi8((__m256i)a, (__m256i)kApart);
  const __m256i second = _mm256_shuffle_epi8((__m256i)b, (__m256i)kApart);
  const __m256i lower = _mm256_unpacklo_epi64(first, second);
  const __m256i upper = _mm256_unpackhi_epi64(first, second);
  // The average's top bit is the carry of lower + 0x7fff + the last bit of upper.
  const __m256i tie = (__m256i)(((Shorts)upper & 1) | 0x7ffe);
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(lower, tie), 15);
  // The saturation and the maximum keep a NaN of either sign from wrapping round.
  const __m256i rounded = _mm256_max_epi16(_mm256_adds_epu16(upper, carry), upper);
  return (Shorts)_mm256_permute4x64_epi64(rounded, _MM_SHUFFLE(3, 1, 2, 0));
}
#else
inline constexpr bool kNarrowsTwo = false;
#endif

// Memory

template <class S>
S load_whole(const void* from) {
  S stored;
  memcpy(&stored, from, sizeof(S));
  return stored;
}

// Copies fewer than kBytes bytes, in pieces whose sizes the compiler knows.
template <int kBytes, int kLeast>
void copy_short(char* to, const char* from, int bytes) {
  if constexpr (kBytes > kLeast) {
    constexpr int kHalf = kBytes / 2;
    const int copied = bytes & kHalf;
    if (copied) memcpy(to, from, kHalf);
    copy_short<kHalf, kLeast>(to + copied, from + copied, bytes);
  }
}

// The first `count` lanes; the others are unspecified. With `slack` a whole vector is readable.
template <class S>
S load_first(const void* from, int count, [[maybe_unused]] bool slack) {
  constexpr int kElement = sizeof(S{}[0]);
#if defined(__AVX512F__)
  const unsigned first = (1u << count) - 1;
  if constexpr (kElement == 8) return (S)_mm512_maskz_loadu_pd(first, from);
  if constexpr (kElement == 4 && sizeof(S) == 64) return (S)_mm512_maskz_loadu_ps(first, from);
  if constexpr (kElement == 4 && sizeof(S) == 32) return (S)_mm256_maskz_loadu_ps(first, from);
  if constexpr (kElement == 2) return (S)_mm256_maskz_loadu_epi16(first, from);
#else
  if (slack) return load_whole<S>(from);
  S stored{};
  copy_short<sizeof(S), kElement>(reinterpret_cast<char*>(&stored), static_cast<const char*>(from),
                                  count * kElement);
  return stored;
#endif
}

template <class S>
void store_first(void* to, S stored, int count) {
  constexpr int kElement = sizeof(S{}[0]);
#if defined(__AVX512F__)
  const unsigned first = (1u << count) - 1;
  if constexpr (kElement == 8) _mm512_mask_storeu_pd(to, first, stored);
  if constexpr (kElement == 4) _mm512_mask_storeu_ps(to, first, stored);
  if constexpr (kElement == 2) _mm256_mask_storeu_epi16(to, first, (__m256i)stored);
#else
  copy_short<sizeof(S), kElement>(static_cast<char*>(to), reinterpret_cast<const char*>(&stored),
                                  count * kElement);
#endif
}

// Stores past the caches, to an address aligned to the vector. End with finish_streaming().
template <class S>
void store_streaming(void* to, S stored) {
#if defined(__AVX512F__)
  if constexpr (sizeof(S) == 64) return _mm512_stream_si512((__m512i*)to, (__m512i)stored);
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(S) == 32) return _mm256_stream_si256((__m256i*)to, (__m256i)stored);
#endif
#if defined(__SSE2__)
  if constexpr (sizeof(S) == 16) return _mm_stream_si128((__m128i*)to, (__m128i)stored);
#endif
  memcpy(to, &stored, sizeof(S));
}

inline void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Masks

template <class T>
Mask<T> lane_numbers() {
  Mask<T> numbers;
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class T>
Mask<T> mask_from_bits(uint32_t bits) {
  const Mask<T> own = (Mask<T>{} + 1) << lane_numbers<T>();
  return (own & static_cast<int32_t>(bits)) != 0;
}

template <class T>
uint32_t bits_from_mask(Mask<T> mask) {
  if constexpr (sizeof(T) <= 4) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#elif defined(__SSE2__)
    return _mm_movemask_ps((__m128)mask);
#endif
  }
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= mask[lane] & (1u << lane);
  return bits;
}

// Bit i is flags[i], for the first `count`.
inline uint32_t bits_from_flags(const bool* flags, int count) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm_maskz_loadu_epi8((1u << count) - 1, flags);
  return _mm_test_epi8_mask(bytes, bytes);
#else
  uint64_t bytes = 0;
  copy_short<16, 1>(reinterpret_cast<char*>(&bytes), reinterpret_cast<const char*>(flags),
                    count & 15);
  return (bytes * 0x0102040810204080) >> 56;  // gathers bit 0 of each byte into the top one
#endif
}

template <size_t... I, class V>
auto add_halves(V v, std::index_sequence<I...>) {
  using Half = typename VectorOf<std::remove_reference_t<decltype(v[0])>, sizeof...(I)>::type;
  return Half{v[I]...} + Half{v[I + sizeof...(I)]...};
}

template <class V>
auto sum_lanes(V v) {
  constexpr int kCount = sizeof(V) / sizeof(v[0]);
  if constexpr (kCount == 2) {
    return v[0] + v[1];
  } else {
    return sum_lanes(add_halves(v, std::make_index_sequence<kCount / 2>{}));
  }
}

// Arithmetic

// a * b + c, rounded once or twice, whichever is faster.
inline Doubles mad_quickly(Doubles a, Doubles b, Doubles c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return (Doubles)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#else
  return a * b + c;
#endif
}

template <class S>
struct VectorMath {
  using Scalar = S;
  using V = Vector<S>;

  static V splat(S value) { return value - V{}; }
  static V select(Mask<S> mask, V yes, V no) { return mask ? yes : no; }
  static V reciprocal(V v) { return 1 / v; }

  template <class F>
  static V each(V v, F f) {
    for (int lane = 0; lane < kLanes<S>; ++lane) v[lane] = f(v[lane]);
    return v;
  }
};

}  // namespace torchnorm::cpu

namespace torchnorm {

template <>
struct Math<cpu::Doubles> : cpu::VectorMath<double> {
  static V mad(V a, V b, V c) { return a * b + c; }
  static V exp2(V v) {
    return each(v, [](double x) { return std::exp2(x); });
  }
  static V erfc(V v) {
    return each(v, [](double x) { return std::erfc(x); });
  }
};

template <>
struct Math<cpu::Floats> : cpu::VectorMath<float> {
  static V mad(V a, V b, V c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (V)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
  }

  static V exp2(V t) { return cpu::vector_exp2(t); }
  static V sigmoid(V z) { return cpu::vector_sigmoid(z); }

#if defined(__AVX512F__)
  // Less the nearest integer. Zero for an infinity.
  static V past_integer(V t) {
    return _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }
  static V times_exp2(V v, V n) { return _mm512_scalef_ps(v, n); }
#else
  // The float whose exponent bits are the low bits of `v`.
  static V as_exponent(V v) { return bits_as<V>(bits_as<cpu::Words>(v) << 23); }

  // Passes NaN through.
  static V clamp(V v, float least, float most) {
#if defined(__AVX2__)
    return _mm256_min_ps(splat(most), _mm256_max_ps(splat(least), v));
#else
    v = v < least ? splat(least) : v;
    return v > most ? splat(most) : v;
#endif
  }
#endif
};

}  // namespace torchnorm
