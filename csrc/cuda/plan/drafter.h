// Works a choice of slabs, parts and threads out into a whole plan.
#pragma once

#include <algorithm>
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
    plan.tensors = problem_.tensors - problem_.streams_residual();
    plan.tensor_bytes = threads * kPackBytes;
    plan.slot_bytes = plan.tensors * plan.tensor_bytes + problem_.gated * threads * 4;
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
    if (problem_.streams_residual()) plan->residual_slots = residual_slots(*plan, budget);
    const int held = slots_within(*plan, budget);
    if (held < 1) return {};
    plan->held = held;
    plan->ahead = smaller(held, kSlotsAhead);
    plan->shared = lay_out(*plan, held);
    return plan;
  }

 private:
  int slots_within(const Plan& plan, int budget) const {
    return smaller(plan.depth, (budget - lay_out(plan, 0).bytes) / plan.slot_bytes);
  }

  int residual_slots(Plan plan, int budget) const {
    const auto held_beside = [&](int slots) {
      plan.residual_slots = slots;
      return slots_within(plan, budget);
    };
    int slots = std::bit_ceil(static_cast<unsigned>(smaller(plan.depth, kSlotsAhead)));
    for (; slots > 1; slots /= 2) {
      const int held = held_beside(slots);
      const bool keeps_up =
          held >= smaller(slots, plan.depth);  // the input is fetched as far ahead
      const bool crowds = plan.strategy != Strategy::kTwoPass && slots > kEnoughResidualSlots &&
                          held_beside(slots / 2) > held;
      if (keeps_up && !crowds) break;
    }
    return slots;
  }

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
    const int streamed = plan.residual_slots * plan.slot_bytes;
    layout.terms = take(std::max({terms * 2 * wide, received * total, streamed}));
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
