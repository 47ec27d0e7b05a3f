// One thread's work on a tile: the coefficients, the walk, and what comes of it.
#pragma once

#include "cpu/columns.h"
#include "cpu/kernels.h"
#include "cpu/runs.h"

namespace torchnorm::cpu {

template <class T, Epilogue E, class Pass>
class TypedWorker final : public Worker<Pass> {
  using A = Wide<T>;
  static constexpr Epilogue kReducing = kReducingEpilogue<E, Pass>;
  static constexpr bool kKeeps = Pass::kBackward && is_costly(kOnlyCurve<E>);
  using Total = typename Pass::Total;

 public:
  TypedWorker(const Pass& pass, const Plan& plan) : pass_(pass), plan_(plan) {}

  void reduce(const Tile& tile, Total* partials, ParameterSlots parameters, float* kept) override {
    const Table<A> table = Table<A>::in(table_, tile.channels);
    const Shape& shape = pass_.shape;
    if constexpr (Pass::kBackward) {
      saved_coefficients(pass_, tile, table);
      if constexpr (kExtended<E>) extend_coefficients(pass_, tile, table);
      const SlopeSums<double*> sums = walk(keeping(kept), plan_.runs, tile, table);
      settle_channels(pass_, tile, table, sums, partials, parameters.affine);
      for (int64_t i = 0; kHasSlopes<E> && parameters.slopes && i < tile.channels; ++i)
        parameters.slopes[i] += sums.third[i];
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

  void apply(const Tile& tile, const Total* totals, float* kept) override {
    const Table<A> table = Table<A>::in(table_, tile.channels);
    final_coefficients(pass_, tile, totals, table);
    if constexpr (kExtended<E>) extend_coefficients(pass_, tile, table);
    if constexpr (E == Epilogue::kTwoGradients) {
      // The reduction has written grad_residual.
      if (pass_.reduces()) return write<Epilogue::kNone>(pass_.from_grad_residual(), tile, table);
    }
    if constexpr (Pass::kBackward && E == Epilogue::kAddRelu) {
      if (pass_.gates && !pass_.batch_statistics) return write<E>(Gating{pass_}, tile, table);
    }
    if constexpr (kKeeps) {
      if (kept) return write<Epilogue::kNone>(keeping(kept), tile, table);
    }
    write<E>(pass_, tile, table);
  }

 private:
  auto keeping(float* kept) const {
    if constexpr (kKeeps) {
      return Keeping{pass_, kept};
    } else {
      return pass_;
    }
  }

  void measure(const Pass& pass, bool runs, const Tile& tile, const Table<A>& table,
               Total* partials) {
    sample_centres<T>(pass, tile, table);
    for (int reading = 0; reading < kMaxReadings; ++reading) {
      if (settle_sets(pass, tile, table, walk(pass, runs, tile, table), partials)) break;
    }
  }

  template <class Reduced>
  SlopeSums<double*> walk(const Reduced& pass, bool runs, const Tile& tile, const Table<A>& table) {
    const SlopeSums<double*> sums = zeroed_sums<kReducing, Pass>(sums_, tile.channels);
    if (runs) {
      Runs<T, kReducing, Reduced>::reduce_tile(pass, tile, table, sums, memory_);
    } else {
      Columns<T, kReducing, Reduced>::reduce_tile(pass, tile, table, sums, memory_);
    }
    return sums;
  }

  template <Epilogue kApplying, class Applied>
  void write(const Applied& pass, const Tile& tile, const Table<A>& table) {
    if (!pass.applies()) return;
    if (plan_.runs) {
      Runs<T, kApplying, Applied>::apply_tile(pass, plan_, tile, table);
    } else {
      Columns<T, kApplying, Applied>::apply_tile(pass, plan_, tile, table, memory_);
    }
    if (plan_.streams) finish_streaming();
  }

  const Pass& pass_;
  const Plan& plan_;
  Scratch<Vector<T>> table_;
  Scratch<double> sums_;
  WalkerMemory<A> memory_;
};

}  // namespace torchnorm::cpu
