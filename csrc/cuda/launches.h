// The launches that make up a pass, once it has a plan.
#pragma once

#include <utility>

#include "cuda/kernels.h"
#include "cuda/plan/planner.h"
#include "cuda/small_kernels.h"

namespace torchnorm::cuda {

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
  job.sets = {plan.sets, pass.shape.group * plan.parts, plan.coverage.threads};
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
    if (job.reduces) job.slope_partials = pass.grad_slopes;  // unless there are several to add up
  } else if (!pass.mask) {
    job.reducing = Epilogue::kNone;
  }
  return {kernel, job};
}

// The global memory in which the launches of a pass leave values for each other.
template <class Pass>
class Workspace {
  using Total = typename Pass::Total;

 public:
  Workspace(const Pass& pass, const Plan& plan) {
    if (!pass.reduces()) return;
    const Shape& shape = pass.shape;
    const int64_t all_partials = plan.parts * shape.samples * shape.channels;
    if (plan.strategy == Strategy::kTwoPass) {
      partials_ = all_partials;
      mailboxes_ = pass.applies() ? shape.sets() : 0;
      takes_turns_ = pass.applies() && !plan.finalises_apart;
    } else if (plan.strategy == Strategy::kGrid) {
      mailboxes_ = shape.sets() * (plan.parts + 1);
    }
    if constexpr (Pass::kBackward) {
      if (pass.sums_parameters_apart()) partials_ = all_partials;
      if (pass.grad_slopes.data && all_partials > shape.channels) slopes_ = all_partials;
    }
  }

  int64_t bytes() const {
    return (partials_ + mailboxes_) * sizeof(Total) + slopes_ * sizeof(double) +
           takes_turns_ * sizeof(int);
  }

  void lay_out(void* memory, Job<Pass>& job) const {
    Total* partials = static_cast<Total*>(memory);
    double* slopes = reinterpret_cast<double*>(partials + partials_ + mailboxes_);
    job.mailboxes = mailboxes_;
    if (partials_ > 0) job.partials = partials;
    if (mailboxes_ > 0) job.mail = partials + partials_;
    if (slopes_ > 0) job.slope_partials = {slopes, 1, DType::kFloat64};
    if (takes_turns_) job.next_share = reinterpret_cast<int*>(slopes + slopes_);
  }

 private:
  int64_t partials_ = 0, mailboxes_ = 0, slopes_ = 0;
  bool takes_turns_ = false;
};

// The pass for a launch that only applies, less what that need not read.
inline Forward left_to_apply(const Forward& pass, const Job<Forward>&) { return pass; }

inline Backward left_to_apply(const Backward& pass, const Job<Backward>& job) {
  Backward left = job.keeps_gradient ? pass.from_grad_residual() : pass;
  // With fixed statistics, the gradients depend on the input only through the activation.
  if (!left.batch_statistics && (left.gates || left.activation.curve == Curve::kIdentity))
    left.input = nullptr;
  return left;
}

inline void add_up_parameters(const Backward& pass, const Job<Backward>& job,
                              const Context& context) {
  const int64_t channels = pass.shape.channels, samples = pass.shape.samples,
                parts = job.plan.parts;
  if (pass.sums_parameters_apart()) {
    const int64_t apart = pass.by_sample() ? samples : 1;
    const Merges merges = small_merges(apart * channels, parts * samples / apart, context.device);
    launch(parameters_kernel, merges.launch(), context, pass, merges, job.partials);
  }
  if (job.slope_partials.data != pass.grad_slopes.data) {
    const Merges merges = small_merges(channels, parts * samples, context.device);
    launch(slopes_kernel, merges.launch(), context, pass.grad_slopes, merges,
           static_cast<const double*>(job.slope_partials.data));
  }
}

// Queues the whole pass by `plan`. Returns false, having queued nothing, if the device refuses it.
template <class Pass>
bool queue(const Pass& pass, const Plan& plan, void* workspace, const Context& context) {
  auto [kernel, job] = assign(pass, plan);
  Workspace(pass, plan).lay_out(workspace, job);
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
    }
    if (pass.reduces() && !job.next_share) {
      const Merges sets = small_merges(job.sets.results, job.sets.terms, context.device);
      launch(finalise_kernel<Pass>, sets.launch(), context, pass, sets, job.partials, job.mail);
    }
    if (pass.applies()) {
      const Pass left = left_to_apply(pass, job);
      job.reduces = job.keeps_gradient = false;
      job.applies = true;
      job.follows = pass.reduces();
      launch(kernel, tiles, context, left, job);
    }
  }
  if constexpr (Pass::kBackward) {
    if (pass.reduces()) add_up_parameters(pass, job, context);
  }
  return true;
}

}  // namespace torchnorm::cuda
