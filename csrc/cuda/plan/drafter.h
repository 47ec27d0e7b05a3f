// Works a choice of slabs, parts and threads out into a whole plan.
#pragma once

#include <optional>

#include "cuda/plan/coverage.h"
#include "cuda/tuning.h"

namespace torchnorm::cuda {

// As the registers allow.
inline int blocks_per_multiprocessor(const Device& device, int threads) {
  return smaller(kMaxThreads, device.max_threads) / threads;
}

class Drafter {
 public:
  Drafter(const Problem& problem, const Device& device)
      : problem_(problem), shape_(problem.shape), device_(device), lanes_(problem.lanes()) {}

  // Slabs of `channels` in at most `parts` tiles, with nothing held. Empty if a block cannot span
  // them.
  std::optional<Plan> cover(Order order, int64_t channels, int64_t parts, int threads) const {
    const auto covered = (order == Order::kPlanes ? cover_planes : cover_columns)(
        problem_, channels, parts, threads);
    if (!covered) return {};
    Plan plan{};
    plan.tiling = covered->tiling;
    Coverage& coverage = plan.coverage = covered->coverage;
    coverage.run_step = coverage.team / coverage.run_packs;
    coverage.pack_step = coverage.team % coverage.run_packs;
    const int64_t run = coverage.fold * shape_.row_length();
    const int64_t step = coverage.run_step * run + coverage.pack_step * lanes_;
    const int64_t wrap = run - coverage.run_packs * lanes_;
    coverage.in_elements = {run, step, wrap};
    coverage.in_packs = {run / lanes_, step / lanes_, wrap / lanes_};
    coverage.aligned &= shape_.elements() / lanes_ <= UINT32_MAX;
    plan.slabs = plan.tiling.slabs;
    plan.parts = plan.tiling.parts;
    plan.group = shape_.group;
    plan.groups = shape_.channels / shape_.group;
    plan.tiles = plan.blocks = plan.tiling.tiles();
    plan.sets = shape_.sets();
    plan.depth = smaller(covered->depth, INT32_MAX);
    plan.extended = problem_.extended;
    plan.tensors = problem_.tensors;
    plan.slot_bytes = threads * (problem_.tensors * kPackBytes + problem_.gated * 4);
    return plan;
  }

  // Holds as much of a tile as leaves room for the other blocks of the multiprocessor.
  std::optional<Plan> hold(std::optional<Plan> plan, Strategy strategy) const {
    if (!plan || plan->depth > kMaxDepth) return {};
    const int sharing = blocks_per_multiprocessor(device_, plan->coverage.threads);
    const int budget =
        smaller(device_.shared_per_block,
                device_.shared_per_multiprocessor / sharing - device_.shared_reserved);
    plan->strategy = strategy;
    const int64_t terms = plan->tiling.slab_channels / shape_.group * plan->parts;
    plan->relayed =
        strategy == Strategy::kGrid && 3 * terms > kWordsPerThread * plan->coverage.threads;
    const int held = smaller(plan->depth, (budget - lay_out(*plan, 0).bytes) / plan->slot_bytes);
    if (held < 1) return {};
    plan->held = held;
    plan->ahead = smaller(held, kSlotsAhead);
    plan->shared = lay_out(*plan, held);
    return plan;
  }

 private:
  SharedLayout lay_out(const Plan& plan, int held) const {
    const int channels = plan.tiling.slab_channels, sets = channels / shape_.group;
    const int wide = larger(problem_.element_bytes, 4);
    const int total = problem_.backward ? sizeof(Backward::Total) : sizeof(Forward::Total);
    const bool exchanges = plan.strategy == Strategy::kCluster || plan.strategy == Strategy::kGrid;
    const int received =
        exchanges * plan.parts * (plan.relayed ? ceil_div(sets, plan.parts) : sets);
    int bytes = held * plan.slot_bytes;
    const auto take = [&](int size) {
      const int offset = bytes;
      bytes += round_up(size, kPackBytes);
      return offset;
    };
    SharedLayout layout;
    layout.partials = take(channels * total);
    layout.totals = shape_.set_per_channel() ? layout.partials : take(sets * total);
    layout.coefficients = take(channels * sizeof(Coefficients<char>) * wide);
    layout.extensions = take(problem_.extended * channels * sizeof(Extension<char>) * wide);
    const int terms = plan.coverage.first_term(channels, lanes_);
    layout.terms = take(larger(terms * 2 * wide, received * total));
    layout.slope_terms = take(problem_.extended * problem_.backward * terms * wide);
    layout.count = take(sizeof(int));
    const Staged end = !problem_.extended  ? Staged::kSlopes
                       : problem_.backward ? Staged::kResidualWeight
                                           : Staged::kEnd;
    layout.staged = take(channels * static_cast<int>(end) * sizeof(double));
    layout.bytes = bytes;
    return layout;
  }

  const Problem& problem_;
  const Shape& shape_;
  const Device& device_;
  const int64_t lanes_;
};

}  // namespace torchnorm::cuda
