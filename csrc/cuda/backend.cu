// The CUDA backend: the launches that make up a pass, and the small kernels between the large ones.
#include "common/backend.h"
#include "cuda/diagnosis.h"
#include "cuda/kernels.h"
#include "cuda/plan/planner.h"

namespace torchnorm::cuda {
namespace {

// Partials that a thread of these small kernels asks for at once.
constexpr int kTermsInFlight = 4;

// A warp for each set.
template <class Pass, class Total = typename Pass::Total>
TN_KERNEL(kMaxThreads)
void finalise_kernel(TN_KERNEL_ARGUMENT Pass pass, const Total* partials, int parts,
                     Total* totals) {
  const Shape& shape = pass.shape;
  const int warps = block_threads() / kWarp, group = shape.group;
  const int64_t first = int64_t{block_index()} * warps, all = shape.samples * shape.channels;
  merge_each<kTermsInFlight>(
      smaller(warps, shape.sets() - first), group * parts,
      [&](int set, int term) {
        const int part = group == 1 ? term : term / group;
        const int64_t index = (first + set) * group + (term - part * group);
        const int64_t channel = shape.samples == 1 ? index : index % shape.channels;
        return pass.term(channel, partials[part * all + index]);
      },
      [&](int set, const Total& merged) {
        totals[first + set] = pass.conclude(first + set, merged, true);
        count_batch(pass, first + set, merged);
      });
}

// A warp for each channel, which adds up its `terms` partials from all parts and samples.
TN_KERNEL(kMaxThreads)
void parameters_kernel(TN_KERNEL_ARGUMENT Backward pass, const Sums<double>* partials, int terms) {
  const int warps = block_threads() / kWarp;
  const int64_t first = int64_t{block_index()} * warps;
  merge_each<kTermsInFlight>(
      smaller(warps, pass.shape.channels - first), terms,
      [&](int i, int term) { return partials[term * pass.shape.channels + first + i]; },
      [&](int i, const Sums<double>& total) { pass.store_parameters(first + i, total); });
}

TN_KERNEL(kMaxThreads) void count_kernel(Running running, const Moments* totals) {
  running.count_batch(*totals);
}

Launch warp_for_each(int64_t count, const Context& context) {
  const int threads = smaller(kMaxThreads / 2, context.device.max_threads);
  return {ceil_div(count, threads / kWarp), threads};
}

template <class Pass>
int64_t whole_below(const Pass& pass) {
  const auto address = [](const void* tensor) { return reinterpret_cast<uintptr_t>(tensor); };
  uintptr_t all = address(pass.input) | address(pass.residual);
  if constexpr (Pass::kBackward) {
    all |= address(pass.grad_output) | address(pass.grad_input) | address(pass.grad_residual);
  } else {
    all |= address(pass.output);
  }
  const int lanes = kPackBytes / element_bytes(pass.dtype);
  return all % kPackBytes == 0 ? pass.shape.elements() / lanes * lanes : 0;
}

// Queues the whole pass by `plan`. Returns false, having queued nothing, if the device refuses it.
template <class Pass>
bool run_plan(const Pass& pass, const Plan& plan, const Context& context, const Host& host) {
  using Total = typename Pass::Total;
  const Shape& shape = pass.shape;
  Job<Pass> job{plan, pass.reduces(), pass.applies(), whole_below(pass), nullptr, nullptr, nullptr};
  const bool aligned = plan.coverage.aligned && job.whole_below == shape.elements() && !pass.mask;
  const Kernel<Pass> kernel = with_dtype(pass.dtype, [&](auto dtype) {
    return kernel_for<typename decltype(dtype)::type>(pass, aligned);
  });
  const int parts = plan.tiling.parts;
  const bool two_pass = plan.strategy == Strategy::kTwoPass && pass.reduces(),
             grid = plan.strategy == Strategy::kGrid;
  bool parameters_apart = false;
  if constexpr (Pass::kBackward) parameters_apart = pass.sums_parameters_apart();

  const int64_t partials =
      two_pass || parameters_apart ? parts * shape.samples * shape.channels : 0;
  const int64_t others = shape.sets() * (grid ? parts + 1 : two_pass);
  if (partials + others > 0) {
    auto* workspace = static_cast<Total*>(host.allocate((partials + others) * sizeof(Total)));
    if (partials > 0) job.partials = workspace;
    if (others > 0) (grid ? job.mail : job.totals) = workspace + partials;
  }

  const Launch tiles{plan.blocks, plan.coverage.threads, plan.shared.bytes,
                     plan.strategy == Strategy::kCluster ? parts : 1, grid};
  if (two_pass) {
    job.applies = false;
    launch(kernel, tiles, context, pass, job);
    launch(finalise_kernel<Pass>, warp_for_each(shape.sets(), context), context, pass, job.partials,
           parts, job.totals);
    job.reduces = false;
    job.applies = pass.applies();
  }
  if (job.applies && !launch(kernel, tiles, context, pass, job)) return false;
  if constexpr (Pass::kBackward) {
    if (parameters_apart) {
      launch(parameters_kernel, warp_for_each(shape.channels, context), context, pass, job.partials,
             parts * shape.samples);
    }
  }
  return true;
}

template <class Pass>
void run(const Pass& pass, const Context& context, const Host& host) {
  const Problem problem = problem_of(pass, Pass::kBackward);
  const Strategy wanted = pass.reduces() && pass.applies() ? host.strategy : Strategy::kTwoPass;
  if (!run_plan(pass, make_plan(problem, context.device, wanted), context, host)) {
    run_plan(pass, make_plan(problem, context.device, Strategy::kTwoPass), context, host);
  }
}

void forward(const Forward& pass, const Host& host) {
  const Context context = enter_device(host.device);
  if (pass.gathered) {
    launch(finalise_kernel<Forward>, warp_for_each(pass.shape.channels, context), context, pass,
           pass.gathered, pass.ranks, pass.totals);
  }
  if (pass.shape.elements() > 0) run(pass, context, host);
  if (pass.running.cumulative) launch(count_kernel, {1, 1}, context, pass.running, pass.totals);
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
