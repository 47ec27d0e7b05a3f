// The CPU backend: schedules tiles on torch's threads. Compiled once per instruction set.
#include "common/backend.h"

#include "cpu/covariance.h"
#include "cpu/extremes.h"
#include "cpu/kept.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/projection.h"
#include "cpu/transpose.h"

namespace torchnorm::cpu {
namespace {

void prepare_output(const Call& call, void* output) {
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(output),
                     call.shape.elements() * element_bytes(call.dtype));
}

// The same pass with its weight and bias as channels.h wants them.
template <class Pass>
Pass with_float64_affine(Pass pass, Scratch<double>& scratch) {
  const int64_t channels = pass.shape.channels, samples = pass.by_sample() ? pass.shape.samples : 1;
  double* values = scratch.reserve(2 * samples * channels);
  const auto convert = [&](PerChannel& vector, double* first, double if_absent) {
    for (int64_t sample = 0; sample < samples; ++sample) {
      const PerChannel from = vector.of_sample(sample);
      double* to = first + sample * channels;
      if (is_plain<float>(from)) {
        std::copy_n(static_cast<const float*>(from.data), channels, to);
      } else {
        for (int64_t i = 0; i < channels; ++i) to[i] = from.load(i, if_absent);
      }
    }
    vector = {first, 1, DType::kFloat64, samples > 1 ? channels : 0};
  };
  convert(pass.weight, values, 1);
  convert(pass.bias, values + samples * channels, 0);
  return pass;
}

Forward with_readable_input(const Forward& pass) { return pass; }

Backward with_readable_input(Backward pass) {
  pass.input = pass.readable_input();
  return pass;
}

// Concludes `sets` sets from `first` on, whose parts are `pitch` apart in `partials`.
template <class Pass, class Total>
void finalise(const Pass& pass, int64_t first, int64_t sets, const Total* partials, int64_t parts,
              int64_t pitch, Total* totals) {
  std::copy_n(partials, sets, totals);
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = 0; i < sets; ++i) totals[i] = merge(totals[i], partials[part * pitch + i]);
  }
  conclude_sets(pass, first, sets, totals);
}

template <class Pass>
class Schedule {
  using Total = typename Pass::Total;

 public:
  Schedule(const Pass& pass, const Host& host)
      : pass_(with_float64_affine(with_readable_input(pass), affine_)),
        shape_(pass.shape),
        host_(host),
        plan_(make_plan(pass_, Pass::kBackward && pass.input ? 2 : 1, host.threads)),
        parameters_(pass_, plan_),
        kept_(pass_, plan_) {}

  void run() {
    if (plan_.short_sets) {
      with_kernels([&](auto kernels) { kernels.run_short_sets(pass_, plan_, host_, parameters_); });
    } else if (!pass_.reduces()) {
      if (pass_.applies()) apply_known();
    } else if (plan_.tiling.parts == 1) {
      reduce_and_apply_each_slab();
    } else {
      reduce_all_then_apply();
    }
    if constexpr (Pass::kBackward) parameters_.store(pass_);
  }

 private:
  struct Thread {
    int64_t index;
    std::unique_ptr<Worker<Pass>> worker;
    Scratch<Total> totals;
    float* kept = nullptr;  // for the present tile
  };

  template <class F>
  auto with_kernels(F&& f) const {
    return with_dtype(pass_.dtype, [&](auto dtype) {
      return f(Kernels<typename decltype(dtype)::type, Pass>{});
    });
  }

  // Each thread gets the same tiles every time, which keeps results and caches repeatable.
  template <class F>
  void for_each_tile(bool backwards, F&& f) {
    const Tiling& tiling = plan_.tiling;
    host_.parallel(plan_.threads, [&](int64_t index) {
      Thread thread{
          index, with_kernels([&](auto kernels) { return kernels.make_worker(pass_, plan_); }), {}};
      const int64_t begin = tiling.tiles() * index / plan_.threads;
      const int64_t end = tiling.tiles() * (index + 1) / plan_.threads;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t tile = backwards ? begin + end - 1 - i : i;
        const int64_t part = tile / tiling.slabs;
        thread.kept = kept_.of(index, tile - begin);
        f(thread, tiling.tile(shape_, tile % tiling.slabs, part), part);
      }
    });
  }

  void reduce(Thread& thread, const Tile& tile, int64_t part, Total* partials) {
    thread.worker->reduce(tile, partials,
                          parameters_.slots(thread.index, part, tile.sample, tile.channel),
                          thread.kept);
  }

  int64_t first_set(const Tile& tile) const { return shape_.set(tile.sample, tile.channel); }
  int64_t sets(const Tile& tile) const { return tile.channels / shape_.group; }

  void apply_known() {
    for_each_tile(false, [&](Thread& thread, const Tile& tile, int64_t) {
      Total* totals = thread.totals.reserve(sets(tile));
      recall_sets(pass_, first_set(tile), sets(tile), tile.leads(), totals);
      thread.worker->apply(tile, totals, thread.kept);
    });
  }

  void reduce_and_apply_each_slab() {
    for_each_tile(false, [&](Thread& thread, const Tile& tile, int64_t) {
      Total* totals = thread.totals.reserve(sets(tile));
      reduce(thread, tile, 0, totals);
      conclude_sets(pass_, first_set(tile), sets(tile), totals);
      if (pass_.applies()) thread.worker->apply(tile, totals, thread.kept);
    });
  }

  void reduce_all_then_apply() {
    const int64_t parts = plan_.tiling.parts, all = shape_.sets();
    Scratch<Total> scratch;
    Total* partials = scratch.reserve((parts + 1) * all);
    Total* totals = partials + parts * all;
    for_each_tile(false, [&](Thread& thread, const Tile& tile, int64_t part) {
      reduce(thread, tile, part, partials + part * all + first_set(tile));
    });

    const int64_t worthwhile = parts * all * sizeof(Total) / kBytesPerThread;
    const int64_t tasks = larger(smaller(plan_.threads, worthwhile), 1);
    host_.parallel(tasks, [&](int64_t task) {
      const int64_t first = all * task / tasks, end = all * (task + 1) / tasks;
      finalise(pass_, first, end - first, partials + first, parts, all, totals + first);
    });

    if (!pass_.applies()) return;
    for_each_tile(true, [&](Thread& thread, const Tile& tile, int64_t) {
      thread.worker->apply(tile, totals + first_set(tile), thread.kept);
    });
  }

  Scratch<double> affine_;
  const Pass pass_;
  const Shape& shape_;
  const Host& host_;
  const Plan plan_;
  ParameterSums parameters_;
  KeptGradients kept_;
};

void update_cumulative(const Running& running, const Moments* totals, int64_t channels) {
  for (int64_t i = 0; i < channels; ++i) {
    if (!running.accepts(i, totals[i])) return;
  }
  for (int64_t i = 0; i < channels; ++i) running.update(i, totals[i]);
  running.count_batch(totals[0]);
}

void forward(const Forward& original, const Host& host) {
  const Running& running = original.running;
  const int64_t channels = original.shape.channels;
  const bool cumulative = original.measures() && running.cumulative;
  Forward pass = original;
  if (cumulative) pass.running = {};

  if (pass.measures() && pass.gathered)
    finalise(pass, 0, channels, pass.gathered, pass.ranks, channels, pass.totals);
  prepare_output(pass, pass.output);
  if (pass.shape.elements() > 0) Schedule(pass, host).run();
  if (cumulative) {
    update_cumulative(running, pass.totals, channels);
  } else if (pass.measures()) {
    running.count_batch(pass.totals[0]);
  }
}

void backward(const Backward& pass, const Host& host) {
  prepare_output(pass, pass.grad_input);
  prepare_output(pass, pass.grad_residual);
  Schedule(pass, host).run();
}

PlanReport report_plan(const Call& call, bool backward, const Host& host) {
  const Plan plan = make_plan(call, backward ? 2 : 1, host.threads);
  return {.strategy = plan.short_sets ? "short_sets"
                      : plan.runs     ? "runs"
                                      : "columns",
          .tiling = plan.tiling,
          .workers = plan.threads};
}

constexpr Backend kBackend{.forward = forward,
                           .backward = backward,
                           .plan = report_plan,
                           .extremes = extremes,
                           .covariance = covariance,
                           .transpose = transpose,
                           .packs_gates = true,
                           .project = project};

}  // namespace
}  // namespace torchnorm::cpu

const torchnorm::Backend* torchnorm_backend() { return &torchnorm::cpu::kBackend; }
