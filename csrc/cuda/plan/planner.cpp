// Drafts a few dozen plans, and ranks them by their estimates.
#include "cuda/plan/planner.h"

#include <map>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "cuda/memo.h"
#include "cuda/plan/work.h"

namespace torchnorm::cuda {
namespace {

// How many plans are timed, and how many times the lowest estimate theirs may be.
constexpr size_t kShortlisted = 6;
constexpr double kOutOfTheRunning = 2;

using Ranking = std::multimap<double, Plan>;  // by estimate

class Search {
 public:
  Search(const Problem& problem, const Device& device)
      : problem_(problem), shape_(problem.shape), device_(device), drafter_(problem, device) {}

  void try_strategy(Strategy strategy) {
    const int most = smaller(kMaxThreads, device_.max_threads);
    for (const Order order : {Order::kPlanes, Order::kColumns}) {
      if (!serves(order, problem_)) continue;
      try_widths(strategy, order, most / 2);
      try_widths(strategy, order, most);
    }
  }

  const Ranking& ranking() const { return ranking_; }

 private:
  // From the narrowest sensible slab, for as long as its runs are short or its threads idle.
  void try_widths(Strategy strategy, Order order, int threads) {
    const int64_t group = strategy == Strategy::kTwoPass ? 1 : shape_.group;
    const int64_t plane_bytes = shape_.inner * problem_.element_bytes;
    const auto cover = [&](int64_t channels) {
      return drafter_.cover(order, smaller(channels, shape_.channels), 1, threads);
    };
    // Columns start on a pack if a block can span that, and short runs on a sector.
    const int64_t unit = plane_bytes < kSectorBytes ? kSectorBytes : kPackBytes;
    int64_t channels =
        order == Order::kPlanes ? group : std::lcm(group, unit / std::gcd(unit, plane_bytes));
    if (!cover(channels)) channels = group;
    for (; const auto whole = cover(channels); channels *= 2) {
      try_parts(strategy, *whole);
      const bool ample = channels * plane_bytes >= kLongRunBytes && whole->depth >= 2 * kSlotsAhead;
      if (ample || channels >= shape_.channels) break;
    }
  }

  // `whole` has one part to a slab.
  void try_parts(Strategy strategy, const Plan& whole) {
    const Coverage& coverage = whole.coverage;
    const int64_t slabs = whole.tiling.slabs, depth = whole.depth;
    const int64_t room =
        device_.multiprocessors * blocks_per_multiprocessor(device_, coverage.threads);
    const auto cover = [&](int64_t parts) {
      return drafter_.cover(coverage.order, whole.tiling.slab_channels, parts, coverage.threads);
    };
    const auto draft = [&](int64_t parts) { return drafter_.hold(cover(parts), strategy); };

    if (strategy == Strategy::kBlock) {
      consider(drafter_.hold(whole, strategy));
    } else if (strategy == Strategy::kCluster) {
      for (int size = 2; size <= device_.max_cluster; size *= 2) {
        if (const auto plan = draft(size); plan && plan->parts > 1) consider(plan);
      }
    } else if (strategy == Strategy::kTwoPass) {
      for (const int64_t least_depth : {1, kSlotsAhead}) {
        int64_t parts =
            larger(smaller(room / slabs, depth / least_depth), ceil_div(depth, kMaxDepth));
        while (cover(parts)->depth > kMaxDepth) parts += ceil_div(parts, 8);
        consider(draft(parts));
      }
    } else if (device_.cooperative) {
      // In the fewest rounds that hold everything, and in fewer, which read some of it again.
      const auto finest = draft(smaller(room, ceil_div(depth, kMaxDepth / 2)));
      const int64_t held = finest ? finest->held.value : kSlotsAhead;
      const int64_t enough = ceil_div(slabs, larger(room / ceil_div(depth, held), 1));
      int64_t previous = 0;
      for (const int64_t rounds : {int64_t{1}, enough / 2, 3 * enough / 4, enough, enough + 1}) {
        const int64_t parts = room / smaller(ceil_div(slabs, larger(rounds, 1)), room);
        if (std::exchange(previous, parts) == parts) continue;
        auto plan = draft(parts);
        if (!plan) continue;
        plan->blocks = ceil_div(slabs, ceil_div(slabs, room / plan->parts)) * plan->parts;
        consider(plan);
      }
    }
  }

  void consider(const std::optional<Plan>& plan) {
    if (!plan) return;
    const Choices choices{plan->strategy, plan->coverage.order, plan->coverage.threads,
                          plan->tiling.slab_channels, plan->tiling.parts};
    if (seen_.insert(choices).second)
      ranking_.emplace(estimate(work_of(*plan, problem_, device_)), *plan);
  }

  using Choices = std::tuple<Strategy, Order, int, int64_t, int64_t>;  // that make a plan

  const Problem& problem_;
  const Shape& shape_;
  const Device& device_;
  const Drafter drafter_;
  std::set<Choices> seen_;
  Ranking ranking_;
};

Ranking rank(const Problem& problem, const Device& device, Strategy wanted) {
  const bool free = wanted == Strategy::kDefault || wanted == Strategy::kAny;
  Search search(problem, device);
  for (const Strategy strategy : {Strategy::kBlock, Strategy::kCluster, Strategy::kGrid}) {
    const bool allowed = strategy != Strategy::kGrid || wanted == Strategy::kAny;
    if (wanted == strategy || (free && allowed)) search.try_strategy(strategy);
  }
  if (free || search.ranking().empty()) search.try_strategy(Strategy::kTwoPass);
  if (!search.ranking().empty()) return search.ranking();

  // Shared memory is short: a block of half the size gets a multiprocessor to itself.
  Device unshared = device;
  unshared.shared_per_multiprocessor *= 2;
  Search last(problem, unshared);
  last.try_strategy(Strategy::kTwoPass);
  if (last.ranking().empty()) throw std::logic_error("torchnorm: no plan fits this device");
  return last.ranking();
}

}  // namespace

std::vector<Plan> rank_plans(const Problem& problem, const Device& device, Strategy wanted) {
  std::vector<Plan> plans;
  for (const auto& [cost, plan] : rank(problem, device, wanted)) plans.push_back(plan);
  return plans;
}

Plan make_plan(const Problem& problem, const Device& device, Strategy wanted) {
  static Memo<std::tuple<Problem, Device, Strategy>, Plan> plans;
  return plans.get({problem, device, wanted},
                   [&] { return rank(problem, device, wanted).begin()->second; });
}

std::vector<Plan> shortlist(const Problem& problem, const Device& device, Strategy wanted,
                            bool whole) {
  Ranking ranking = rank(problem, device, wanted);
  ranking.erase(ranking.upper_bound(kOutOfTheRunning * ranking.begin()->first), ranking.end());

  // The best of each strategy comes first: between strategies the estimates are least sure.
  std::vector<Plan> plans, others;
  std::set<Strategy> strategies;
  for (const auto& [cost, plan] : ranking)
    (strategies.insert(plan.strategy).second ? plans : others).push_back(plan);
  plans.insert(plans.end(), others.begin(), others.end());
  plans.resize(smaller(plans.size(), kShortlisted));

  // Only the hardware can tell whether a third launch beats waiting for mail.
  const auto two_pass = std::ranges::find(plans, Strategy::kTwoPass, &Plan::strategy);
  if (whole && two_pass != plans.end()) plans.emplace_back(Plan(*two_pass)).finalises_apart = true;
  return plans;
}

}  // namespace torchnorm::cuda
