// The CPU backend: schedules tiles on torch's threads. Compiled once per instruction set.
#include "common/backend.h"

#include <vector>

#include "cpu/covariance.h"
#include "cpu/extremes.h"
#include "cpu/pages.h"
#include "cpu/short_sets.h"
#include "cpu/transpose.h"
#include "cpu/worker.h"

namespace torchnorm::cpu {
namespace {

void prepare_output(const Call& call, void* output) {
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(output),
                     call.shape.elements() * element_bytes(call.dtype));
}

// The same pass with its weight and bias as channels.h wants them.
template <class Pass>
Pass with_float64_affine(Pass pass, Scratch<double>& scratch) {
  const int64_t channels = pass.shape.channels;
  double* values = scratch.reserve(2 * channels);
  const auto convert = [&](PerChannel& vector, double* to, double if_absent) {
    const PerChannel from = vector;
    if (is_plain<float>(from)) {
      std::copy_n(static_cast<const float*>(from.data), channels, to);
    } else {
      for (int64_t i = 0; i < channels; ++i) to[i] = from.load(i, if_absent);
    }
    vector = {to, 1, DType::kFloat64};
  };
  convert(pass.weight, values, 1);
  convert(pass.bias, values + channels, 0);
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
      : pass_(with_float64_affine(pass, affine_)),
        shape_(pass.shape),
        host_(host),
        plan_(make_plan(pass, Pass::kBackward ? 2 : 1, host.threads)) {}

  void run() {
    if constexpr (Pass::kBackward) {
      if (pass_.sums_parameters_apart()) parameters_.resize(plan_.threads * shape_.channels);
    }
    if (plan_.short_sets) {
      run_short_sets();
    } else if (!pass_.reduces()) {
      if (pass_.applies()) apply_known();
    } else if (plan_.tiling.parts == 1) {
      reduce_and_apply_each_slab();
    } else {
      reduce_all_then_apply();
    }
    if constexpr (Pass::kBackward) {
      if (pass_.sums_parameters_apart()) store_parameters();
    }
  }

 private:
  struct Thread {
    int64_t index;
    std::unique_ptr<Worker<Pass>> worker;
    Scratch<Total> totals;
  };

  // Each thread gets the same tiles every time, which keeps results and caches repeatable.
  template <class F>
  void for_each_tile(bool backwards, F&& f) const {
    const Tiling& tiling = plan_.tiling;
    host_.parallel(plan_.threads, [&](int64_t index) {
      Thread thread{index, make_worker(pass_, plan_), {}};
      const int64_t begin = tiling.tiles() * index / plan_.threads;
      const int64_t end = tiling.tiles() * (index + 1) / plan_.threads;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t tile = backwards ? begin + end - 1 - i : i;
        const int64_t part = tile / tiling.slabs;
        f(thread, tiling.tile(shape_, tile % tiling.slabs, part), part);
      }
    });
  }

  void reduce(Thread& thread, const Tile& tile, Total* partials) {
    Total* parameters =
        parameters_.empty() ? nullptr : &parameters_[thread.index * shape_.channels + tile.channel];
    thread.worker->reduce(tile, partials, parameters);
  }

  int64_t first_set(const Tile& tile) const { return shape_.set(tile.sample, tile.channel); }
  int64_t sets(const Tile& tile) const { return tile.channels / shape_.group; }

  void run_short_sets() {
    const auto run = [&](const auto& sets) {
      host_.parallel(plan_.threads, [&](int64_t index) {
        sets.run(shape_.sets() * index / plan_.threads, shape_.sets() * (index + 1) / plan_.threads,
                 parameters_.empty() ? nullptr : &parameters_[index * shape_.channels]);
      });
    };
    with_dtype(pass_.dtype, [&](auto dtype) {
      using T = typename decltype(dtype)::type;
      if (has_epilogue(pass_)) return run(ShortSets<T, Epilogue::kAny, Pass>(pass_));
      run(ShortSets<T, Epilogue::kNone, Pass>(pass_));
    });
  }

  void apply_known() const {
    for_each_tile(false, [&](Thread& thread, const Tile& tile, int64_t) {
      Total* totals = thread.totals.reserve(sets(tile));
      recall_sets(pass_, first_set(tile), sets(tile), tile.leads(), totals);
      thread.worker->apply(tile, totals);
    });
  }

  void reduce_and_apply_each_slab() {
    for_each_tile(false, [&](Thread& thread, const Tile& tile, int64_t) {
      Total* totals = thread.totals.reserve(sets(tile));
      reduce(thread, tile, totals);
      conclude_sets(pass_, first_set(tile), sets(tile), totals);
      if (pass_.applies()) thread.worker->apply(tile, totals);
    });
  }

  void reduce_all_then_apply() {
    const int64_t parts = plan_.tiling.parts, all = shape_.sets();
    Scratch<Total> scratch;
    Total* partials = scratch.reserve((parts + 1) * all);
    Total* totals = partials + parts * all;
    for_each_tile(false, [&](Thread& thread, const Tile& tile, int64_t part) {
      reduce(thread, tile, partials + part * all + first_set(tile));
    });

    const int64_t worthwhile = parts * all * sizeof(Total) / kBytesPerThread;
    const int64_t tasks = larger(smaller(plan_.threads, worthwhile), 1);
    host_.parallel(tasks, [&](int64_t task) {
      const int64_t first = all * task / tasks, end = all * (task + 1) / tasks;
      finalise(pass_, first, end - first, partials + first, parts, all, totals + first);
    });

    if (!pass_.applies()) return;
    for_each_tile(true, [&](Thread& thread, const Tile& tile, int64_t) {
      thread.worker->apply(tile, totals + first_set(tile));
    });
  }

  void store_parameters() const {
    for (int64_t channel = 0; channel < shape_.channels; ++channel) {
      Total total{};
      for (int64_t thread = 0; thread < plan_.threads; ++thread) {
        total = merge(total, parameters_[thread * shape_.channels + channel]);
      }
      pass_.store_parameters(channel, total);
    }
  }

  Scratch<double> affine_;
  const Pass pass_;
  const Shape& shape_;
  const Host& host_;
  const Plan plan_;
  std::vector<Total> parameters_;  // [thread][channel]
};

void forward(const Forward& pass, const Host& host) {
  const int64_t channels = pass.shape.channels;
  if (pass.gathered) finalise(pass, 0, channels, pass.gathered, pass.ranks, channels, pass.totals);
  prepare_output(pass, pass.output);
  if (pass.shape.elements() > 0) Schedule(pass, host).run();
  if (pass.running.batches) pass.running.count_batch(pass.totals[0]);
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

constexpr Backend kBackend{forward, backward, report_plan, extremes, covariance, transpose};

}  // namespace
}  // namespace torchnorm::cpu

const torchnorm::Backend* torchnorm_backend() { return &torchnorm::cpu::kBackend; }
