// The planner: a plan is a pure function of the problem and the device's properties.
// Nothing in this folder runs on the GPU.
#pragma once

#include <vector>

#include "cuda/plan.h"

namespace torchnorm::cuda {

struct Problem {
  Shape shape;
  int element_bytes;
  int tensors;  // that are read
  bool backward, gated, masked;
  bool extended;  // as in Plan

  int64_t lanes() const { return kPackBytes / element_bytes; }
  bool streams_residual() const { return !backward && tensors > 1; }
  auto operator<=>(const Problem&) const = default;
};

inline Problem problem_of(const Call& call, bool backward) {
  return {.shape = call.shape,
          .element_bytes = element_bytes(call.dtype),
          .tensors = 1 + backward + (call.residual != nullptr),
          .backward = backward,
          .gated = backward && call.gates,
          .masked = call.mask != nullptr,
          .extended = call.activation.curve == Curve::kPrelu};
}

template <class Pass>
Problem problem_of(const Pass& pass) {
  Problem problem = problem_of(pass, Pass::kBackward);
  problem.tensors += Pass::kBackward && pass.has_second_branch();
  problem.extended |= !Pass::kBackward && pass.has_second_branch();
  return problem;
}

// Every plan that is worth considering, from the lowest estimate to the highest. There is at least
// one. A forced strategy is used wherever it can run at all. Two passes serve any problem, and
// their plan also serves a pass that only reduces or only applies.
std::vector<Plan> rank_plans(const Problem& problem, const Device& device, Strategy wanted);

// The first of those, remembered.
Plan make_plan(const Problem& problem, const Device& device, Strategy wanted);

// The few that are worth timing, with that one first. `whole`: the pass reduces and applies.
std::vector<Plan> shortlist(const Problem& problem, const Device& device, Strategy wanted,
                            bool whole);

}  // namespace torchnorm::cuda
