// How long a plan takes, well enough to rank it among others for the same problem.
//
// The constants are a least-squares fit to the times of 16,000 plans on an H100. On those
// shapes, the plan that it ranks first is within 3% of the best, by geometric mean.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/plan/drafter.h"

namespace torchnorm::cuda {

namespace fitted {

// In bytes per microsecond and multiprocessor: through memory, and through one that has no rival.
inline constexpr double kMemoryRate = 23e3, kOwnRate = 73e3;
inline constexpr double kCachedBytes = 63e3;  // that L2 spares a second reading, per multiprocessor

// Clusters of more than two leave some multiprocessors idle.
inline constexpr double kUsableByClusters = 0.9;
// What runs under two sectors, and under four, add to the traffic. L2 hides most of it from a
// kernel of one round that reads little again.
inline constexpr double kWasteOfTwoSectors = 0.8, kWasteOfFourSectors = 0.25;
inline constexpr double kWasteLeftByL2 = 0.3, kFewRereads = 0.2;
inline constexpr double kRaggedSlowdown = 3;

// In microseconds: for a tile, and for each of what it has.
inline constexpr double kTile = 0.4, kMergeStep = 0.06, kStop = 0.067;
inline constexpr double kChannel = 0.012, kThread = 0.0018;
inline constexpr double kMailDelivery = 2.2, kMailPerThread = 0.5, kClusterExchange = 2.3;
inline constexpr double kTwoMoreLaunches = 6.7, kCooperativeLaunch = 1.1;

}  // namespace fitted

// In microseconds, less the launch.
inline double estimate(const Plan& plan, const Problem& problem, const Device& device) {
  using namespace fitted;
  const Coverage& coverage = plan.coverage;
  const Strategy strategy = plan.strategy;
  const bool two_pass = strategy == Strategy::kTwoPass, grid = strategy == Strategy::kGrid;
  const double multiprocessors = device.multiprocessors, threads = coverage.threads;
  const double tiles = plan.tiling.tiles(), parts = plan.parts;
  const double channels = plan.tiling.slab_channels;

  const double usable = strategy == Strategy::kCluster && parts > 2 ? kUsableByClusters : 1;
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
                       : run < 2 * kSectorBytes           ? kWasteOfTwoSectors
                       : run < 4 * kSectorBytes           ? kWasteOfFourSectors
                                                          : 0;
  const double memory = (bytes * passes - smaller(bytes * rereads / 2, cached)) /
                        (kMemoryRate * multiprocessors) *
                        (1 + waste * (rounds > 1 || rereads > kFewRereads ? 1 : kWasteLeftByL2));
  const double own_tiles = grid ? rounds * sharing : std::ceil(tiles / multiprocessors);
  const double ragged = coverage.aligned ? 1 : kRaggedSlowdown;
  const double own =
      own_tiles * plan.depth * threads * kPackBytes * passes / kOwnRate * ragged * (1 + waste / 2);
  const double moving = std::sqrt(std::hypot(memory * memory, own * own));

  // What a tile takes besides, which other tiles do not hide.
  const double merging = coverage.terms / std::clamp<double>(threads / channels, 1, kWarp);
  const double exchange =
      grid ? kMailDelivery * (1 + plan.relayed) + kMailPerThread * parts / threads
           : kClusterExchange * (strategy == Strategy::kCluster);
  const double tile = kTile + exchange + kMergeStep * merging + kStop * plan.depth * ragged +
                      sharing * (kChannel * channels + kThread * threads);
  return moving + rounds * tile + kTwoMoreLaunches * two_pass + kCooperativeLaunch * grid;
}

}  // namespace torchnorm::cuda
