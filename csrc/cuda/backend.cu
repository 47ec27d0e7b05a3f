// The CUDA backend: its entries, and the choice of a plan.
#include <stdexcept>

#include "common/backend.h"
#include "cuda/diagnosis.h"
#include "cuda/launches.h"
#include "cuda/trials.h"

namespace torchnorm::cuda {
namespace {

template <class Pass>
void run(const Pass& pass, const Context& context, const Host& host) {
  const bool whole = pass.reduces() && pass.applies();
  const Question question{problem_of(pass), whole ? host.strategy : Strategy::kTwoPass,
                          narrowest_epilogue(pass), pass.reduces(), pass.applies()};
  const auto planned = [&](Strategy wanted) {
    return make_plan(question.problem, context.device, wanted);
  };
  const auto run_by = [&](const Plan& plan) {
    const int64_t bytes = Workspace(pass, plan).bytes();
    return queue(pass, plan, bytes > 0 ? host.allocate(bytes) : nullptr, context);
  };
  if (host.survey && whole) host.survey->push_back(survey(pass, question, context, host));
  const auto measured =
      host.benchmark ? measured_plan(pass, question, context, host) : std::nullopt;
  if (!run_by(measured ? *measured : planned(question.wanted))) run_by(planned(Strategy::kTwoPass));
}

void forward(const Forward& whole, const Host& host) {
  if (whole.has_second_branch() && whole.activation.smooth())
    throw std::invalid_argument("torchnorm: a normalised residual takes no smooth activation");
  const Context context = enter_device(host.device);
  const int64_t channels = whole.shape.channels;
  const bool cumulative = whole.measures() && whole.running.cumulative;
  Forward pass = whole;
  if (cumulative) pass.running = {};

  if (pass.measures() && pass.gathered) {
    const Merges sets = small_merges(channels, pass.ranks, context.device);
    launch(finalise_kernel<Forward>, sets.launch(), context, pass, sets, pass.gathered, nullptr);
  }
  if (pass.shape.elements() > 0) run(pass, context, host);
  if (cumulative) {
    const Launch one_block{1, smaller(kMaxThreads, context.device.max_threads)};
    launch(cumulative_kernel, one_block, context, whole.running, pass.totals, channels);
  }
}

void backward(const Backward& pass, const Host& host) {
  run(pass, enter_device(host.device), host);
}

PlanReport report_plan(const Call& call, bool backward, const Host& host) {
  const Context context = enter_device(host.device);
  const Epilogue unmasked = call.residual || call.gates ? Epilogue::kAddRelu : Epilogue::kNone;
  const Question question{problem_of(call, backward), host.strategy,
                          call.mask ? Epilogue::kAny : unmasked};
  const auto measured = host.benchmark ? Winners::find(context, question) : std::nullopt;
  const Plan plan =
      measured ? *measured : make_plan(question.problem, context.device, host.strategy);
  return {kStrategyNames[static_cast<int>(plan.strategy)],
          plan.tiling,
          plan.blocks,
          plan.coverage.threads,
          plan.shared.bytes,
          plan.strategy == Strategy::kTwoPass ? 0 : static_cast<double>(plan.held) / plan.depth};
}

std::string probe(int device) {
  try {
    return diagnose(examine_device(device));
  } catch (const std::exception& error) {
    return diagnose({.error = error.what()});
  }
}

constexpr Backend kBackend{.forward = forward,
                           .backward = backward,
                           .plan = report_plan,
                           .probe = probe,
                           .times_plans = true};

}  // namespace
}  // namespace torchnorm::cuda

const torchnorm::Backend* torchnorm_backend() { return &torchnorm::cuda::kBackend; }
