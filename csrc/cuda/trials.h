// Chooses among plans by timing them on the device, as torch.backends.cudnn.benchmark asks.
//
// A *trial* is the pass itself, less any update of the running statistics. It writes the pass's own
// results, which the real run then writes again, so it needs no memory but a workspace.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <optional>

#include "cuda/launches.h"
#include "cuda/plan/work.h"
#include "cuda/stopwatch.h"

namespace torchnorm::cuda {

// Each plan gets its shortest time. The first round may include loading a kernel.
inline constexpr int kTrialRounds = 3;
// A plan replaces the planner's own choice only if it takes at most this share of that one's time.
inline constexpr double kClearWin = 0.98;
// On one device. ResNet-50 has some 40 problems, and DenseNet-201 some 220. A program that has more
// is taken to have shapes that keep changing, for which a search would never pay.
inline constexpr size_t kMostSearches = 512;
// Writing this much pushes everything else out of any GPU's L2.
inline constexpr int64_t kEvictionBytes = 256 << 20;

// All that may change which plan is fastest.
struct Question {
  Problem problem;
  Strategy wanted;
  Epilogue epilogue = Epilogue::kNone;
  bool reduces = true, applies = true;

  auto operator<=>(const Question&) const = default;
};

// For the whole process.
class Winners {
 public:
  static std::optional<Plan> find(const Context& context, const Question& question) {
    const std::lock_guard lock(mutex_);
    const auto& plans = on(context);
    const auto known = plans.find(question);
    return known == plans.end() ? std::nullopt : std::optional(known->second);
  }

  static bool have_room(const Context& context) {
    const std::lock_guard lock(mutex_);
    return on(context).size() < kMostSearches;
  }

  // Returns the winner that is kept, which another thread may have found first.
  static Plan add(const Context& context, const Question& question, const Plan& plan) {
    const std::lock_guard lock(mutex_);
    return on(context).try_emplace(question, plan).first->second;
  }

 private:
  static std::map<Question, Plan>& on(const Context& context) {
    return by_device_[{context.index, context.device}];
  }

  static inline std::mutex mutex_;
  static inline std::map<std::pair<int, Device>, std::map<Question, Plan>> by_device_;
};

// The microseconds of each plan's trial; infinity if the device refuses it. With `cold`, each trial
// starts with none of its tensors in L2.
template <class Pass>
std::vector<double> time_trials(Pass pass, const std::vector<Plan>& plans, bool cold,
                                const Context& context, const Host& host) {
  if constexpr (!Pass::kBackward) {
    if (pass.measures()) pass.running = {};
  }
  int64_t most = 0;
  for (const Plan& plan : plans) most = larger(most, Workspace(pass, plan).bytes());
  void* workspace = most > 0 ? host.allocate(most) : nullptr;
  void* eviction = cold ? host.allocate(kEvictionBytes) : nullptr;

  std::vector<double> shortest(plans.size(), std::numeric_limits<double>::infinity());
  for (int round = 0; round < kTrialRounds; ++round) {
    Stopwatch stopwatch(context, plans.size());
    std::vector<size_t> queued;
    for (size_t i = 0; i < plans.size(); ++i) {
      if (cold) clear_memory(eviction, kEvictionBytes, context);
      stopwatch.start();
      if (!queue(pass, plans[i], workspace, context)) continue;
      stopwatch.stop();
      queued.push_back(i);
    }
    const std::vector<double> laps = stopwatch.laps();
    for (size_t lap = 0; lap < laps.size(); ++lap)
      shortest[queued[lap]] = smaller(shortest[queued[lap]], laps[lap]);
  }
  return shortest;
}

// The winner for this question, from a search if none is known and one may be made now.
template <class Pass>
std::optional<Plan> measured_plan(const Pass& pass, const Question& question,
                                  const Context& context, const Host& host) {
  if (const auto known = Winners::find(context, question)) return known;
  if constexpr (!Pass::kBackward) {
    if (pass.output == pass.input) return {};  // a trial would destroy the input
  }
  if (!Winners::have_room(context) || is_capturing(context)) return {};

  std::vector<Plan> plans = shortlist(question.problem, context.device, question.wanted,
                                      question.reduces && question.applies);
  // The trials' workspace and the winner's together take no more memory than the output does.
  const auto too_large = [&](const Plan& plan) {
    return 2 * Workspace(pass, plan).bytes() > pass.shape.elements() * element_bytes(pass.dtype);
  };
  if (too_large(plans.front())) return Winners::add(context, question, plans.front());
  std::erase_if(plans, too_large);
  if (plans.size() == 1) return Winners::add(context, question, plans.front());

  std::vector<double> times = time_trials(pass, plans, false, context, host);
  times.front() *= kClearWin;
  return Winners::add(context, question, plans[std::ranges::min_element(times) - times.begin()]);
}

// Times every plan that the planner would consider, for refitting its coefficients.
template <class Pass>
std::vector<PlanTiming> survey(const Pass& pass, const Question& question, const Context& context,
                               const Host& host) {
  const std::vector<Plan> plans = rank_plans(question.problem, context.device, question.wanted);
  const std::vector<double> times = time_trials(pass, plans, true, context, host);
  std::vector<PlanTiming> timings;
  for (size_t i = 0; i < plans.size(); ++i) {
    if (std::isinf(times[i])) continue;
    const auto work = as_numbers(work_of(plans[i], question.problem, context.device));
    timings.push_back({kStrategyNames[static_cast<int>(plans[i].strategy)],
                       {work.begin(), work.end()},
                       times[i]});
  }
  return timings;
}

}  // namespace torchnorm::cuda
