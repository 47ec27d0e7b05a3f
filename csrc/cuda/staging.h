// Brings a tile's per-channel values into shared memory, ahead of its packs.
//
// The passes read them one after the other. From global memory each would wait behind the tile's
// copies, for a microsecond or more.
#pragma once

#include "common/passes.h"
#include "cuda/lanes.h"
#include "cuda/merge.h"
#include "cuda/plan.h"

namespace torchnorm::cuda {

// A channel is started and finished by the same thread.
template <class Pass>
class Staging {
 public:
  TN_KERNEL_INLINE Staging(const Pass& pass, const Plan& plan, int64_t first_channel)
      : pass_(pass), plan_(plan), first_channel_(first_channel) {}

  // Starts the copies for the tile's i-th channel, which is in `set`.
  TN_KERNEL_INLINE void start(int i, [[maybe_unused]] int64_t set) const {
    for_each_vector([&](int index, const PerChannel& vector, double) {
      if (!is_copied(vector)) return;
      start_copy(reinterpret_cast<uint32_t*>(values(index) + i),
                 static_cast<const uint32_t*>(vector.data) + (first_channel_ + i) * vector.stride);
    });
    if constexpr (Pass::kBackward) {
      TN_UNROLL
      for (unsigned word = 0; word < sizeof(Moments) / 4; ++word) {
        start_copy(reinterpret_cast<uint32_t*>(statistics() + i) + word,
                   reinterpret_cast<const uint32_t*>(pass_.statistics + set) + word);
      }
    }
  }

  // Once they have landed.
  TN_KERNEL_INLINE void finish(int i) const {
    for_each_vector([&](int index, const PerChannel& vector, double if_absent) {
      double* value = values(index) + i;
      *value = is_copied(vector) ? bits_as<Lanes<float, 2>>(*value).lane[0]
                                 : vector.load(first_channel_ + i, if_absent);
    });
  }

  // The pass, for reading only. Its weight, bias and statistics go by the tile's channel.
  TN_KERNEL_INLINE Pass staged() const {
    Pass pass = pass_;
    const auto vector = [&](int index) { return PerChannel{values(index), 1, DType::kFloat64}; };
    pass.weight = vector(0);
    pass.bias = vector(1);
    if constexpr (Pass::kBackward) {
      pass.statistics = statistics();
    } else {
      pass.running.mean = vector(2);
      pass.running.variance = vector(3);
    }
    return pass;
  }

 private:
  static TN_KERNEL_INLINE bool is_copied(const PerChannel& vector) {
    return vector.data && vector.dtype == DType::kFloat32;
  }

  template <class F>
  TN_KERNEL_INLINE void for_each_vector(F&& f) const {
    f(0, pass_.weight, 1);
    f(1, pass_.bias, 0);
    if constexpr (!Pass::kBackward) {
      f(2, pass_.running.mean, 0);
      f(3, pass_.running.variance, 0);
    }
  }

  TN_KERNEL_INLINE double* values(int index) const {
    return in_shared<double>(plan_.shared.staged) +
           index * static_cast<int>(plan_.tiling.slab_channels);
  }
  TN_KERNEL_INLINE Moments* statistics() const { return reinterpret_cast<Moments*>(values(2)); }

  const Pass& pass_;
  const Plan& plan_;
  const int64_t first_channel_;
};

}  // namespace torchnorm::cuda
