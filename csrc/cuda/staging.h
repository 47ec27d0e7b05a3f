// Brings a tile's per-channel values into shared memory, ahead of its packs.
//
// The passes read them one after the other. From global memory each would wait behind the tile's
// copies, for a microsecond or more.
#pragma once

#include "common/passes.h"
#include "cuda/job.h"
#include "cuda/lanes.h"

namespace torchnorm::cuda {

// A channel is started and finished by the same thread.
template <bool kExtends, class Pass>
class Staging {
 public:
  TN_KERNEL_INLINE Staging(const Pass& pass, const Job<Pass>& job, const Tile& tile)
      : pass_(pass),
        job_(job),
        plan_(job.plan),
        sample_(tile.sample),
        first_channel_(tile.channel) {}

  // Starts the copies for the tile's i-th channel, which is in `set`.
  TN_KERNEL_INLINE void start(int i, int64_t set) const {
    for_each_vector([&](Staged row, const PerChannel& vector, double) {
      if (!is_copied(vector)) return;
      start_copy(reinterpret_cast<uint32_t*>(values(row) + i),
                 static_cast<const uint32_t*>(vector.data) + (first_channel_ + i) * vector.stride);
    });
    if constexpr (Pass::kBackward) {
      start_moments(moments(Staged::kStatistics) + i, pass_.statistics + set);
    } else if (kExtends && pass_.has_second_branch()) {
      start_moments(moments(Staged::kResidualStatistics) + i, pass_.residual_norm.statistics + set);
    }
  }

  // Once they have landed.
  TN_KERNEL_INLINE void finish(int i) const {
    for_each_vector([&](Staged row, const PerChannel& vector, double if_absent) {
      double* value = values(row) + i;
      *value = is_copied(vector) ? bits_as<Lanes<float, 2>>(*value).lane[0]
                                 : vector.load(first_channel_ + i, if_absent);
    });
  }

  // The pass, for reading only. Its vectors and statistics go by the tile's channel.
  TN_KERNEL_INLINE Pass staged() const {
    Pass pass = pass_;
    const auto vector = [&](Staged row) { return PerChannel{values(row), 1, DType::kFloat64}; };
    pass.weight = vector(Staged::kWeight);
    pass.bias = vector(Staged::kBias);
    pass.slopes = vector(Staged::kSlopes);
    if constexpr (Pass::kBackward) {
      pass.statistics = moments(Staged::kStatistics);
    } else {
      pass.running.mean = vector(Staged::kRunningMean);
      pass.running.variance = vector(Staged::kRunningVariance);
      pass.running.offset = vector(Staged::kRunningOffset);
      pass.residual_norm.weight = vector(Staged::kResidualWeight);
      pass.residual_norm.bias = vector(Staged::kResidualBias);
      if (pass.has_second_branch())
        pass.residual_norm.statistics = moments(Staged::kResidualStatistics);
    }
    return pass;
  }

 private:
  static TN_KERNEL_INLINE bool is_copied(const PerChannel& vector) {
    return vector.data && vector.dtype == DType::kFloat32;
  }

  static TN_KERNEL_INLINE void start_moments(Moments* shared, const Moments* global) {
    TN_UNROLL
    for (unsigned word = 0; word < sizeof(Moments) / 4; ++word) {
      start_copy(reinterpret_cast<uint32_t*>(shared) + word,
                 reinterpret_cast<const uint32_t*>(global) + word);
    }
  }

  // Calls f(row, vector, its value if it is absent).
  template <class F>
  TN_KERNEL_INLINE void for_each_vector(F&& f) const {
    f(Staged::kWeight, pass_.weight.of_sample(sample_), 1);
    f(Staged::kBias, pass_.bias.of_sample(sample_), 0);
    if constexpr (!Pass::kBackward) {
      if (!job_.follows) {  // else other blocks may be updating them
        f(Staged::kRunningMean, pass_.running.mean, 0);
        f(Staged::kRunningVariance, pass_.running.variance, 0);
        f(Staged::kRunningOffset, pass_.running.offset, 0);
      }
    }
    if (!kExtends || !plan_.extended) return;
    f(Staged::kSlopes, pass_.slopes, pass_.activation.parameter);
    if constexpr (!Pass::kBackward) {
      f(Staged::kResidualWeight, pass_.residual_norm.weight, 1);
      f(Staged::kResidualBias, pass_.residual_norm.bias, 0);
    }
  }

  TN_KERNEL_INLINE double* values(Staged row) const {
    return in_shared<double>(plan_.shared.staged) +
           static_cast<int>(row) * static_cast<int>(plan_.tiling.slab_channels);
  }
  TN_KERNEL_INLINE Moments* moments(Staged row) const {
    return reinterpret_cast<Moments*>(values(row));
  }

  const Pass& pass_;
  const Job<Pass>& job_;
  const Plan& plan_;
  const int64_t sample_, first_channel_;
};

}  // namespace torchnorm::cuda
