// Stands in for csrc/cuda/device.h, so that the kernels run on the CPU with a fiber per thread.
#pragma once

#include <bit>
#include <cmath>
#include <functional>
#include <utility>

#include "common/dtype.h"
#include "cuda/launch.h"

#define TN_KERNEL(max_threads)
#define TN_KERNEL_ARGUMENT const

namespace torchnorm::cuda {

int thread_index();
int block_threads();
int block_index();
int grid_blocks();

bool sync_block_any(bool flag);
inline void sync_block() { sync_block_any(false); }
void sync_cluster();
void sync_grid();

inline int opaque(int value) { return value; }

double exchange_in_warp(double value, int distance);

template <class S>
S shuffle_xor(S value, int distance) {
  return static_cast<S>(exchange_in_warp(value, distance));
}

char* shared_memory();
inline int shared_address(const void* shared) {
  return static_cast<const char*>(shared) - shared_memory();
}

template <class S>
S* at_shared_address(uint32_t address) {
  return reinterpret_cast<S*>(shared_memory() + address);
}

const char* cluster_shared_memory(int rank);

template <class S>
const S* in_cluster_block(const S* own, int rank) {
  const auto offset = reinterpret_cast<const char*>(own) - shared_memory();
  return reinterpret_cast<const S*>(cluster_shared_memory(rank) + offset);
}

inline Pack load_pack(const Pack* shared) { return *shared; }
inline void keep_pack(Pack* shared, const Pack& pack) { *shared = pack; }
void store_pack(void* global, const Pack& pack);

void start_copy(Pack* shared, const void* global);
void start_copy(uint32_t* shared, const uint32_t* global);
void end_copies();
void wait_for_copies(int pending);

void post(uint64_t* global, uint64_t word);
uint64_t wait_for_change(const uint64_t* global, uint64_t from);

// Fibers switch only where they wait.
inline int atomic_add(int* address, int value) { return std::exchange(*address, *address + value); }
inline void atomic_and(uint32_t* address, uint32_t value) { *address &= value; }
inline void atomic_or(uint32_t* address, uint32_t value) { *address |= value; }

inline int bit_width(int value) { return std::bit_width(static_cast<unsigned>(value)); }
inline float quick_exp2(float x) { return std::exp2(x); }
inline float quick_reciprocal(float x) { return 1 / x; }

template <class T>
void widen_pair(T, uint32_t word, float& low, float& high) {
  low = T::template widen<float>(word & 0xffffu);
  high = T::template widen<float>(word >> 16);
}

template <class T>
uint32_t narrow_pair(T, float low, float high) {
  return T::template narrow<uint32_t>(low) | T::template narrow<uint32_t>(high) << 16;
}

// `epilogue` is the one that a tile kernel applies, else -1.
bool emulate(const void* address, int epilogue, const Launch& launch,
             const std::function<void()>& kernel);

template <class... Arguments>
bool launch(void (*kernel)(Arguments...), const Launch& launch, const Context&,
            std::type_identity_t<Arguments>... arguments) {
  int epilogue = -1;
  const auto look_at = [&](const auto& job) {
    if constexpr (requires { job.applying; }) {
      if (job.applies) epilogue = static_cast<int>(job.applying);
    }
  };
  (look_at(arguments), ...);
  return emulate(reinterpret_cast<const void*>(kernel), epilogue, launch,
                 [&] { kernel(arguments...); });
}

}  // namespace torchnorm::cuda
