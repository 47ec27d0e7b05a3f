// Counts what a plan asks of a device, for cost.h.
#pragma once

#include <algorithm>

#include "cuda/plan/cost.h"
#include "cuda/plan/drafter.h"

namespace torchnorm::cuda {

inline Work work_of(const Plan& plan, const Problem& problem, const Device& device) {
  const Coverage& coverage = plan.coverage;
  const bool two_pass = plan.strategy == Strategy::kTwoPass;
  const bool cluster = plan.strategy == Strategy::kCluster, grid = plan.strategy == Strategy::kGrid;
  const double multiprocessors = device.multiprocessors, threads = coverage.threads;
  const double tiles = plan.tiling.tiles(), parts = plan.parts;
  const double channels = plan.tiling.slab_channels;

  const double usable = cluster && parts > 2 ? kUsableByClusters : 1;
  const double room = usable * multiprocessors * blocks_per_multiprocessor(device, threads);
  const double at_once = grid ? plan.blocks : smaller(room, tiles);
  const double rounds = std::ceil(tiles / at_once), sharing = std::ceil(at_once / multiprocessors);
  const double own_tiles = grid ? rounds * sharing : std::ceil(tiles / multiprocessors);

  // In tensors of the input's size.
  const double reread = (1 + problem.backward) * (two_pass ? 1 : 1 - 1.0 * plan.held / plan.depth);
  const double moved = problem.tensors + 1 + reread;
  const double tensor_bytes = problem.shape.elements() * problem.element_bytes;

  const bool whole_rows = channels == problem.shape.channels;
  const double sectors = channels * problem.shape.inner * problem.element_bytes / kSectorBytes;
  const auto yes_if = [](bool condition) -> double { return condition; };
  return {.multiprocessors = multiprocessors,
          .bytes = tensor_bytes * moved,
          .reread = tensor_bytes * reread,
          .l2_fillings = two_pass ? 1 : tiles / at_once,
          .own_bytes = own_tiles * plan.depth * threads * kPackBytes * moved,
          .under_two_sectors = yes_if(!whole_rows && sectors < 2),
          .under_four_sectors = yes_if(!whole_rows && sectors >= 2 && sectors < 4),
          .l2_hides_waste = yes_if(rounds == 1 && reread <= kFewRereads),
          .ragged = yes_if(!coverage.aligned),
          .rounds = rounds,
          .merge_steps = coverage.terms / std::clamp<double>(threads / channels, 1, kWarp),
          .stops = static_cast<double>(plan.depth),
          .channels = sharing * channels,
          .threads = sharing * threads,
          .mail_deliveries = yes_if(grid) + yes_if(plan.relayed),
          .mail_per_thread = grid ? parts / threads : 0,
          .cluster_exchanges = yes_if(cluster),
          .two_passes = yes_if(two_pass),
          .cooperative = yes_if(grid)};
}

}  // namespace torchnorm::cuda
