// One thread's work on a tile: the coefficients, the walk, and what comes of it.
#pragma once

#include "cpu/channels.h"
#include "cpu/columns.h"
#include "cpu/runs.h"

namespace torchnorm::cpu {

// Hides the dtype and the epilogue, so that the schedule is compiled once.
template <class Pass>
class Worker {
 public:
  using Total = typename Pass::Total;
  virtual ~Worker() = default;
  // Writes the merged terms of each of the tile's sets. Adds each channel's Total to `parameters`,
  // if there are any.
  virtual void reduce(const Tile& tile, Total* partials, Total* parameters) = 0;
  // Takes a Total for each of the tile's sets.
  virtual void apply(const Tile& tile, const Total* totals) = 0;
};

template <class T, Epilogue E, class Pass>
class TypedWorker final : public Worker<Pass> {
  using A = Wide<T>;
  static constexpr Epilogue kReducing = kReducingEpilogue<E, Pass>;
  using Total = typename Pass::Total;

 public:
  TypedWorker(const Pass& pass, const Plan& plan) : pass_(pass), plan_(plan) {}

  void reduce(const Tile& tile, Total* partials, Total* parameters) override {
    const Table<A> table = Table<A>::in(table_, tile.channels);
    const Shape& shape = pass_.shape;
    if constexpr (Pass::kBackward) {
      saved_coefficients(pass_, tile, table);
      settle_channels(pass_, tile, table, walk(pass_, plan_.runs, tile, table), partials,
                      parameters);
    } else if (shape.group > 1 && shape.outer == 1 && tile.length == shape.inner && !pass_.mask) {
      // Each set is one run, so it is measured as one channel.
      Forward joined = pass_;
      joined.shape = {shape.samples, 1, shape.channels / shape.group, shape.group * shape.inner, 1};
      measure(joined, true,
              {tile.sample, tile.channel / shape.group, tile.channels / shape.group, 0, 1, 0,
               joined.shape.inner},
              table, partials);
    } else {
      measure(pass_, plan_.runs, tile, table, partials);
    }
  }

  void apply(const Tile& tile, const Total* totals) override {
    const Table<A> table = Table<A>::in(table_, tile.channels);
    final_coefficients(pass_, tile, totals, table);
    if (plan_.runs) {
      runs_.apply_tile(pass_, plan_, tile, table);
    } else {
      columns_.apply_tile(pass_, plan_, tile, table);
    }
    if (plan_.streams) finish_streaming();
  }

 private:
  void measure(const Pass& pass, bool runs, const Tile& tile, const Table<A>& table,
               Total* partials) {
    sample_centres<T>(pass, tile, table);
    for (int reading = 0; reading < kMaxReadings; ++reading) {
      if (settle_sets(pass, tile, table, walk(pass, runs, tile, table), partials)) break;
    }
  }

  Sums<double*> walk(const Pass& pass, bool runs, const Tile& tile, const Table<A>& table) {
    const Sums<double*> sums = zeroed_sums(sums_, tile.channels);
    if (runs) {
      reducing_runs_.reduce_tile(pass, tile, table, sums);
    } else {
      reducing_columns_.reduce_tile(pass, tile, table, sums);
    }
    return sums;
  }

  const Pass& pass_;
  const Plan& plan_;
  Scratch<Vector<T>> table_;
  Scratch<double> sums_;
  Runs<T, kReducing, Pass> reducing_runs_;
  Columns<T, kReducing, Pass> reducing_columns_;
  Runs<T, E, Pass> runs_;
  Columns<T, E, Pass> columns_;
};

// Calls f for the pass's activation if that is kCurve or a later one.
template <int kCurve, class F>
auto with_only_curve(Curve curve, F&& f) {
  if constexpr (kCurve + 1 < std::ssize(kCurves)) {
    if (curve != Curve{kCurve}) return with_only_curve<kCurve + 1>(curve, f);
  }
  return f(EpilogueTag<only(Curve{kCurve})>{});
}

template <class Pass>
std::unique_ptr<Worker<Pass>> make_worker(const Pass& pass, const Plan& plan) {
  return with_dtype(pass.dtype, [&](auto dtype) {
    using T = typename decltype(dtype)::type;
    const auto make = [&](auto epilogue) -> std::unique_ptr<Worker<Pass>> {
      return std::make_unique<TypedWorker<T, decltype(epilogue)::value, Pass>>(pass, plan);
    };
    if (!has_epilogue(pass)) return make(EpilogueTag<Epilogue::kNone>{});
    // A loop for one activation keeps its constants in registers, and is 1.3 to 1.5 times as fast.
    if constexpr (!std::is_same_v<T, double>) {
      const Curve curve = pass.activation.curve;
      if (!pass.mask && !pass.has_residual()) return with_only_curve<1>(curve, make);
      if (!pass.mask && curve == Curve::kRelu) return make(EpilogueTag<Epilogue::kAddRelu>{});
    }
    return make(EpilogueTag<Epilogue::kAny>{});
  });
}

}  // namespace torchnorm::cpu
