// How long a plan takes, well enough to rank it among others for the same problem.
//
// The constants are a least-squares fit to the times of 16,000 plans on an H100. On those
// shapes, the plan that it ranks first is within 3% of the best, by geometric mean.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/drafter.h"

namespace torchnorm::cuda {

// In microseconds, less the launch. Rates are in bytes per microsecond and multiprocessor.
inline double estimate(const Plan& plan, const Problem& problem, const Device& device) {
  constexpr double kMemoryRate = 23e3, kOwnRate = 73e3, kCachedBytes = 63e3;
  const Coverage& coverage = plan.coverage;
  const Strategy strategy = plan.strategy;
  const bool two_pass = strategy == Strategy::kTwoPass, grid = strategy == Strategy::kGrid;
  const double multiprocessors = device.multiprocessors, threads = coverage.threads;
  const double tiles = plan.tiling.tiles(), parts = plan.parts;
  const double channels = plan.tiling.slab_channels;

  // Clusters of more than two leave some multiprocessors idle.
  const double usable = strategy == Strategy::kCluster && parts > 2 ? 0.9 : 1;
  const double room = usable * multiprocessors * blocks_per_multiprocessor(device, threads);
  const double at_once = grid ? plan.blocks : smaller(room, tiles);
  const double rounds = std::ceil(tiles / at_once), sharing = std::ceil(at_once / multiprocessors);

  // Moving the bytes: through memory, and through the busiest multiprocessor.
  const double bytes = problem.shape.elements() * problem.element_bytes;
  const double rereads = (1 + problem.backward) * (two_pass ? 1 : 1 - 1.0 * plan.held / plan.depth);
  const double cached = kCachedBytes * multiprocessors * (two_pass ? 1 : tiles / at_once);
  const double passes = problem.tensors + 1 + rereads;
  const double run = channels * problem.shape.inner * problem.element_bytes;
  const double waste = channels == problem.shape.channels ? 0
                       : run < 64                         ? 0.8
                       : run < 128                        ? 0.25
                                                          : 0;
  const double memory = (bytes * passes - smaller(bytes * rereads / 2, cached)) /
                        (kMemoryRate * multiprocessors) *
                        (1 + waste * (rounds > 1 || rereads > 0.2 ? 1 : 0.3));
  const double own_tiles = grid ? rounds * sharing : std::ceil(tiles / multiprocessors);
  const double ragged = coverage.aligned ? 1 : 3;
  const double own =
      own_tiles * plan.depth * threads * kPackBytes * passes / kOwnRate * ragged * (1 + waste / 2);
  const double moving = std::sqrt(std::hypot(memory * memory, own * own));

  // What a tile takes besides, which other tiles do not hide.
  const double merging = coverage.terms / std::clamp<double>(threads / channels, 1, kWarp);
  const double exchange = grid ? 2.2 * (1 + plan.relayed) + 0.5 * parts / threads
                               : 2.3 * (strategy == Strategy::kCluster);
  const double tile = 0.4 + exchange + 0.06 * merging + 0.067 * plan.depth * ragged +
                      sharing * (0.012 * channels + 0.0018 * threads);
  return moving + rounds * tile + 6.7 * two_pass + 1.1 * grid;
}

}  // namespace torchnorm::cuda
