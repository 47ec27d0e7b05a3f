// How a pass is divided among threads: a pure function of the problem and the thread count.
#pragma once

#include <numeric>

#include "common/passes.h"
#include "cpu/simd.h"
#include "cpu/tuning.h"

namespace torchnorm::cpu {

// With one part to a slab, a thread reduces a slab and applies it while it is still in its cache.
// With more, all tiles are reduced, then all are applied.
struct Plan {
  Tiling tiling;
  int64_t threads;
  bool runs;  // walk with runs.h, else with columns.h
  bool streams;
  bool short_sets;  // instead of all the above, threads share out the sets; see short_sets.h
};

// Slabs of about `wanted` channels, a multiple of `step`, as even as can be. With `threads` above
// one, their number is a multiple of that if possible.
inline int64_t even_slab_channels(const Shape& shape, int64_t wanted, int64_t step,
                                  int64_t threads) {
  const int64_t steps = ceil_div(shape.channels, step);
  const int64_t per_sample = ceil_div(steps, larger(wanted / step, 1));
  const int64_t multiple =
      shape.samples >= 8 * threads ? 1 : threads / std::gcd(threads, shape.samples);
  return smaller(ceil_div(steps, round_up(per_sample, multiple)) * step, shape.channels);
}

inline Plan make_plan(const Call& call, int tensors_read, int64_t max_threads) {
  const Shape& shape = call.shape;
  const int64_t element = element_bytes(call.dtype);
  const int64_t bytes = shape.elements() * element;
  const int64_t channel_bytes = shape.positions() * element * tensors_read;
  const int64_t line = 64 / element;

  Plan plan;
  const int64_t work = bytes + shape.samples * shape.channels * kBytesPerChannel;
  plan.threads = larger(smaller(max_threads, work / kBytesPerThread), 1);
  const int64_t shortest = shape.outer <= kMaxFewRows ? kMinRunLengthInFewRows : kMinRunLength;
  plan.runs = shape.inner >= shortest || (call.mask && shape.inner > 1);
  plan.streams = bytes * (tensors_read + 1) >= kStreamingBytes;

  const bool few_rows = shape.outer <= kMaxShortRows && shape.group >= kMinShortRun;
  const bool beats_runs = shape.samples >= kMinShortSamplesOverRuns &&
                          (shape.group > 1 || shape.channels < kMinSampleChannels);
  const bool table_pays = plan.runs ? beats_runs : shape.samples >= larger(shape.outer, 2);
  plan.short_sets = !call.mask && !call.by_sample() && table_pays &&
                    shape.positions() < kMinRunLength && (shape.outer == 1 || few_rows);

  int64_t slab_channels;
  if (plan.runs) {
    const int64_t wanted = smaller(kSlabBytes / channel_bytes, kMaxSlabChannels);
    slab_channels = even_slab_channels(shape, wanted, shape.group, plan.threads);
  } else {
    // Slabs start on cache lines. Narrow ones waste the hardware's prefetching, so a slab that
    // would not stay in the cache anyway is as wide as its coefficients allow.
    const int64_t step = std::lcm(shape.group, line / std::gcd(line, shape.inner));
    const int64_t widest = kMaxColumns / shape.inner;
    const int64_t narrowest = smaller(ceil_div(kMinSlabRowBytes, shape.inner * element), widest);
    const bool cached = narrowest * channel_bytes <= kMaxOwnedBytes;
    const int64_t wanted =
        cached ? smaller(larger(kSlabBytes / channel_bytes, narrowest), widest) : widest;
    const bool divides = cached && shape.channels >= plan.threads * narrowest;
    slab_channels = even_slab_channels(shape, wanted, step, divides ? plan.threads : 1);
  }

  // The fewest parts that leave threads idle for no more than an eighth of the time, else the best.
  double busiest = 0;
  for (int64_t parts = 1; parts <= 2 * plan.threads && busiest < 0.875; ++parts) {
    const Tiling tiling = make_tiling(shape, slab_channels, parts, 1, plan.runs ? line : 0);
    const double longest =
        tiling.part_rows * tiling.piece_length * ceil_div(tiling.tiles(), plan.threads);
    const double busy = tiling.slabs * shape.positions() / (longest * plan.threads);
    if (busy <= busiest) continue;
    busiest = busy;
    plan.tiling = tiling;
  }
  plan.threads = smaller(plan.threads, plan.tiling.tiles());
  return plan;
}

}  // namespace torchnorm::cpu
