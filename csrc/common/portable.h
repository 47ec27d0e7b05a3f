// What lets one source compile for the CPU and the GPU, and a few integer helpers.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TN_INLINE __host__ __device__ __forceinline__
#define TN_KERNEL_INLINE __device__ __forceinline__
#define TN_UNROLL _Pragma("unroll")
#define TN_KEEP_ROLLED _Pragma("unroll 1")
// For a TN_INLINE template that may be handed a lambda of the host's.
#define TN_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define TN_INLINE inline
#define TN_KERNEL_INLINE inline
#define TN_UNROLL
#define TN_KEEP_ROLLED
#define TN_CALLS_EITHER_SIDE
#endif

namespace torchnorm {

// Carries a compile-time choice into a generic lambda.
template <class T>
struct TypeTag {
  using type = T;
};

template <class To, class From>
TN_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, class B>
TN_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
TN_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class A, class B>
TN_INLINE constexpr auto smaller(A a, B b) {
  return a < b ? a : b;
}

template <class A, class B>
TN_INLINE constexpr auto larger(A a, B b) {
  return a < b ? b : a;
}

}  // namespace torchnorm
