// The CUDA backend: the launches that make up a pass.
#include <stdexcept>
#include <utility>

#include "common/backend.h"
#include "cuda/diagnosis.h"
#include "cuda/kernels.h"
#include "cuda/plan/planner.h"
#include "cuda/small_kernels.h"

namespace torchnorm::cuda {
namespace {

template <class Pass>
int64_t whole_below(const Pass& pass) {
  const auto address = [](const void* tensor) { return reinterpret_cast<uintptr_t>(tensor); };
  uintptr_t all = address(pass.input) | address(pass.residual);
  if constexpr (Pass::kBackward) {
    all |= address(pass.grad_output) | address(pass.other_grad_output) | address(pass.grad_input) |
           address(pass.grad_residual);
  } else {
    all |= address(pass.output);
  }
  const int lanes = kPackBytes / element_bytes(pass.dtype);
  return all % kPackBytes == 0 ? pass.shape.elements() / lanes * lanes : 0;
}

// The tile kernel, and what it is to do, for the whole of a pass.
template <class Pass>
std::pair<Kernel<Pass>, Job<Pass>> assign(const Pass& pass, const Plan& plan) {
  Job<Pass> job{};
  job.plan = plan;
  job.reduces = pass.reduces();
  job.applies = pass.applies();
  job.faster = plan.strategy == Strategy::kTwoPass ? plan.slabs : plan.parts;
  job.whole_below = whole_below(pass);
  const Epilogue narrowest = narrowest_epilogue(pass);
  const Epilogue general = plan.extended ? Epilogue::kEvery : Epilogue::kAny;
  const Epilogue if_aligned = Aligned<Pass>::Applying::has(narrowest) ? narrowest : general;
  const Epilogue if_ragged = has_epilogue(pass) ? general : Epilogue::kNone;
  bool aligned = plan.coverage.aligned && job.whole_below == pass.shape.elements() && !pass.mask &&
                 Aligned<Pass>::Applying::has(if_aligned);
  const Kernel<Pass> kernel = with_dtype(pass.dtype, [&](auto dtype) {
    using T = typename decltype(dtype)::type;
    aligned &= kHasAlignedKernels<T>;
    return kernel_for<T, Pass>(aligned, plan.extended);
  });

  job.reducing = job.applying = aligned ? if_aligned : if_ragged;
  if constexpr (Pass::kBackward) {
    job.keeps_gradient = job.reducing == Epilogue::kTwoGradients && job.reduces && pass.grad_input;
    if (job.keeps_gradient) job.applying = Epilogue::kNone;
  } else if (!pass.residual && !pass.mask) {
    job.reducing = Epilogue::kNone;
  }
  return {kernel, job};
}

// Where the launches of a pass leave values for each other.
template <class Pass>
void allocate_workspace(const Pass& pass, Job<Pass>& job, const Host& host) {
  using Total = typename Pass::Total;
  if (!pass.reduces()) return;
  const Shape& shape = pass.shape;
  const int64_t parts = job.plan.parts, all_partials = parts * shape.samples * shape.channels;
  const bool two_pass = job.plan.strategy == Strategy::kTwoPass,
             grid = job.plan.strategy == Strategy::kGrid;
  int64_t partials = two_pass ? all_partials : 0, slopes = 0;
  if constexpr (Pass::kBackward) {
    if (pass.sums_parameters_apart()) partials = all_partials;
    if (pass.grad_slopes.data && all_partials > shape.channels) slopes = all_partials;
    job.slope_partials = pass.grad_slopes;  // unless there are several to add up
  }
  const int64_t others = shape.sets() * (grid ? parts + 1 : two_pass);
  const int64_t bytes = (partials + others) * sizeof(Total) + slopes * sizeof(double);
  if (bytes == 0) return;
  auto* workspace = static_cast<Total*>(host.allocate(bytes));
  if (partials > 0) job.partials = workspace;
  if (others > 0) (grid ? job.mail : job.totals) = workspace + partials;
  if (slopes > 0) job.slope_partials = {workspace + partials + others, 1, DType::kFloat64};
}

// The pass for a launch that only applies, less what that need not read.
Forward left_to_apply(const Forward& pass, const Job<Forward>&) { return pass; }

Backward left_to_apply(const Backward& pass, const Job<Backward>& job) {
  Backward left = job.keeps_gradient ? pass.from_grad_residual() : pass;
  // With fixed statistics, the gradients depend on the input only through the activation.
  if (!left.batch_statistics && (left.gates || left.activation.curve == Curve::kIdentity))
    left.input = nullptr;
  return left;
}

void add_up_parameters(const Backward& pass, const Job<Backward>& job, const Context& context) {
  const int64_t channels = pass.shape.channels, samples = pass.shape.samples,
                parts = job.plan.parts;
  if (pass.sums_parameters_apart()) {
    const int64_t apart = pass.by_sample() ? samples : 1;
    const Merges merges(apart * channels, parts * samples / apart, context.device);
    launch(parameters_kernel, merges.launch, context, pass, merges, job.partials);
  }
  if (job.slope_partials.data != pass.grad_slopes.data) {
    const Merges merges(channels, parts * samples, context.device);
    launch(slopes_kernel, merges.launch, context, pass.grad_slopes, merges,
           static_cast<const double*>(job.slope_partials.data));
  }
}

// Queues the whole pass by `plan`. Returns false, having queued nothing, if the device refuses it.
template <class Pass>
bool run_plan(const Pass& pass, const Plan& plan, const Context& context, const Host& host) {
  auto [kernel, job] = assign(pass, plan);
  allocate_workspace(pass, job, host);
  const int parts = plan.parts;
  const Launch tiles{plan.blocks, plan.coverage.threads, plan.shared.bytes,
                     plan.strategy == Strategy::kCluster ? parts : 1,
                     plan.strategy == Strategy::kGrid};
  if (plan.strategy != Strategy::kTwoPass) {
    if (!launch(kernel, tiles, context, pass, job)) return false;
  } else {
    if (pass.reduces()) {
      job.applies = false;
      launch(kernel, tiles, context, pass, job);
      const Merges sets(pass.shape.sets(), pass.shape.group * parts, context.device);
      launch(finalise_kernel<Pass>, sets.launch, context, pass, sets, job.partials, job.totals);
    }
    if (pass.applies()) {
      const Pass left = left_to_apply(pass, job);
      job.reduces = job.keeps_gradient = false;
      job.applies = true;
      launch(kernel, tiles, context, left, job);
    }
  }
  if constexpr (Pass::kBackward) {
    if (pass.reduces()) add_up_parameters(pass, job, context);
  }
  return true;
}

template <class Pass>
void run(const Pass& pass, const Context& context, const Host& host) {
  const Problem problem = problem_of(pass);
  const Strategy wanted = pass.reduces() && pass.applies() ? host.strategy : Strategy::kTwoPass;
  if (!run_plan(pass, make_plan(problem, context.device, wanted), context, host)) {
    run_plan(pass, make_plan(problem, context.device, Strategy::kTwoPass), context, host);
  }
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
    const Merges sets(channels, pass.ranks, context.device);
    launch(finalise_kernel<Forward>, sets.launch, context, pass, sets, pass.gathered, pass.totals);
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
  const Plan plan =
      make_plan(problem_of(call, backward), enter_device(host.device).device, host.strategy);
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

constexpr Backend kBackend{
    .forward = forward, .backward = backward, .plan = report_plan, .probe = probe};

}  // namespace
}  // namespace torchnorm::cuda

const torchnorm::Backend* torchnorm_backend() { return &torchnorm::cuda::kBackend; }
