// Everything that the kernels and their launchers ask of CUDA.
//
// The tests put a second cuda/device.h ahead of this one, which runs the same kernels on the CPU.
// No other file here may use a CUDA built-in.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "common/dtype.h"
#include "cuda/launch.h"

#define TN_KERNEL(max_threads) __global__ __launch_bounds__(max_threads, 1)
#define TN_KERNEL_ARGUMENT const __grid_constant__

namespace torchnorm::cuda {

// Indices and barriers

TN_KERNEL_INLINE int thread_index() { return threadIdx.x; }
TN_KERNEL_INLINE int block_threads() { return blockDim.x; }
TN_KERNEL_INLINE int block_index() { return blockIdx.x; }
TN_KERNEL_INLINE int grid_blocks() { return gridDim.x; }

TN_KERNEL_INLINE void sync_block() { __syncthreads(); }
TN_KERNEL_INLINE bool sync_block_any(bool flag) { return __syncthreads_or(flag); }
TN_KERNEL_INLINE void sync_grid() { cooperative_groups::this_grid().sync(); }

TN_KERNEL_INLINE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#endif
}

// The compiler neither works this out again inside a loop, nor moves its uses ahead of one.
TN_KERNEL_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// All 32 lanes of the warp take part.
template <class S>
TN_KERNEL_INLINE S shuffle_xor(S value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}

// Memory

TN_KERNEL_INLINE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

TN_KERNEL_INLINE int shared_address(const void* shared) { return __cvta_generic_to_shared(shared); }

template <class S>
TN_KERNEL_INLINE S* at_shared_address(uint32_t address) {
  return static_cast<S*>(__cvta_shared_to_generic(address));
}

// The same place in the shared memory of the cluster's block `rank`.
template <class S>
TN_KERNEL_INLINE const S* in_cluster_block(const S* own, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  return cooperative_groups::this_cluster().map_shared_rank(own, rank);
#else
  return own;
#endif
}

TN_KERNEL_INLINE Pack load_pack(const Pack* shared) {
  const uint4 words = *reinterpret_cast<const uint4*>(shared);
  return {words.x, words.y, words.z, words.w};
}

TN_KERNEL_INLINE void keep_pack(Pack* shared, const Pack& pack) {
  *reinterpret_cast<uint4*>(shared) = bits_as<uint4>(pack);
}

TN_KERNEL_INLINE void store_pack(void* global, const Pack& pack) {
  __stwb(static_cast<uint4*>(global), bits_as<uint4>(pack));
}

// Copies from memory that no other thread of this launch writes. They go in batches, each closed by
// end_copies(). After wait_for_copies(n), all of the thread's batches but the last n have landed.
#if __CUDA_ARCH__ >= 800

// It must take no L2 cache hint. From sm_90 on, ptxas 13.0 can turn one into an illegal
// instruction, and PTX is assembled by whatever driver the user has.
TN_KERNEL_INLINE void start_copy(Pack* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

TN_KERNEL_INLINE void start_copy(uint32_t* shared, const uint32_t* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

TN_KERNEL_INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// The instruction takes a constant, so this may wait for more than it is asked to.
TN_KERNEL_INLINE void wait_for_copies(int pending) {
  asm volatile("cp.async.wait_group 7;" ::: "memory");
  if (pending >= 7) return;
  asm volatile("cp.async.wait_group 3;" ::: "memory");
  if (pending < 3) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending < 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
}

#else

TN_KERNEL_INLINE void start_copy(Pack* shared, const void* global) {
  *shared = bits_as<Pack>(__ldcg(static_cast<const uint4*>(global)));
}

TN_KERNEL_INLINE void start_copy(uint32_t* shared, const uint32_t* global) { *shared = *global; }
TN_KERNEL_INLINE void end_copies() {}
TN_KERNEL_INLINE void wait_for_copies(int) { asm volatile("" ::: "memory"); }

#endif

// A word for other blocks to see. It arrives whole, but in no order with any other write.
TN_KERNEL_INLINE void post(uint64_t* global, uint64_t word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(global)),
               "l"(word)
               : "memory");
}

TN_KERNEL_INLINE uint64_t wait_for_change(const uint64_t* global, uint64_t from) {
  uint64_t word;
  do {
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];"
                 : "=l"(word)
                 : "l"(__cvta_generic_to_global(global))
                 : "memory");
  } while (word == from);
  return word;
}

TN_KERNEL_INLINE int atomic_add(int* address, int value) { return atomicAdd(address, value); }
TN_KERNEL_INLINE void atomic_and(uint32_t* address, uint32_t value) { atomicAnd(address, value); }
TN_KERNEL_INLINE void atomic_or(uint32_t* address, uint32_t value) { atomicOr(address, value); }

// Arithmetic

TN_KERNEL_INLINE int bit_width(int value) { return 32 - __clz(value); }

TN_KERNEL_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TN_KERNEL_INLINE float quick_reciprocal(float x) { return __fdividef(1.0f, x); }

TN_KERNEL_INLINE void widen_pair(Float16, uint32_t word, float& low, float& high) {
  const float2 pair = __half22float2(bits_as<__half2_raw>(word));
  low = pair.x;
  high = pair.y;
}

TN_KERNEL_INLINE void widen_pair(BFloat16, uint32_t word, float& low, float& high) {
  low = __uint_as_float(word << 16);
  high = __uint_as_float(word & 0xffff0000u);
}

TN_KERNEL_INLINE uint32_t narrow_pair(Float16, float low, float high) {
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

TN_KERNEL_INLINE uint32_t narrow_pair(BFloat16, float low, float high) {
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Launching

// Returns false, having queued nothing, if the device cannot run the blocks together as asked.
// Throws on any other error.
bool launch_kernel(const void* kernel, const Launch& launch, const Context& context,
                   void** arguments);

template <class... Arguments>
bool launch(void (*kernel)(Arguments...), const Launch& launch, const Context& context,
            std::type_identity_t<Arguments>... arguments) {
  void* pointers[] = {&arguments...};
  return launch_kernel(reinterpret_cast<const void*>(kernel), launch, context, pointers);
}

}  // namespace torchnorm::cuda
