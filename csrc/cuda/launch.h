// The plain values that describe a device and a launch on it.
#pragma once

#include <compare>

#include "common/portable.h"

namespace torchnorm::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kPackBytes = 16;

// What a thread moves in one access.
struct alignas(kPackBytes) Pack {
  uint32_t words[4];
};

struct Device {
  int multiprocessors;
  int max_threads;  // per block
  int shared_per_block, shared_per_multiprocessor;
  int shared_reserved;  // what the driver takes for each block
  int max_cluster;      // 1 where there are no clusters
  bool cooperative;

  auto operator<=>(const Device&) const = default;
};

struct Context {
  int index;
  Device device;
  void* stream;
};

// Makes the device current, and takes torch's current stream on it.
Context enter_device(int index);

struct Launch {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
};

}  // namespace torchnorm::cuda
