// GroupNorm where a channel has so few positions that its coefficients, for each sample, would cost
// more than its elements: (N, C), and tiny planes.
//
// Each set is normalised as one channel with no weight or bias. Those come in per element, from a
// table that all samples share, so a weight for each sample is left to the other walkers.
#pragma once

#include <vector>

#include "cpu/parameters.h"

namespace torchnorm::cpu {

template <class T, Epilogue E, class Pass>
class ShortSets {
  using A = Wide<T>;
  using V = Vector<T>;
  using Total = typename Pass::Total;
  using S = SumsFor<E, Pass, V>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kBatch = 64;  // sets whose own arithmetic is vectorised together

 public:
  // The weight and the bias are as channels.h wants them.
  explicit ShortSets(const Pass& pass)
      : pass_(pass),
        groups_(pass.shape.channels / pass.shape.group),
        run_(pass.shape.group * pass.shape.inner),
        vectors_(ceil_div(run_, kWidth)),
        ahead_(round_up(kBatch, pass.shape.outer > 1 ? groups_ : 1) * pass.shape.outer * run_),
        columns_(groups_ * vectors_),
        affine_(new V[(2 + kHasSlopes<E>)*(columns_ + 1)]) {
    std::fill_n(ones_, kBatch, 1.0);
    fill(weights(), static_cast<const double*>(pass.weight.data));
    fill(biases(), static_cast<const double*>(pass.bias.data));
    if constexpr (kHasSlopes<E>) {
      std::vector<double> values(pass.shape.channels);
      for (int64_t i = 0; i < pass.shape.channels; ++i) values[i] = pass.leak(i);
      fill(leaks(), values.data());
    }
  }

  // One thread's sets. Adds each channel's sums to `parameters`.
  void run(int64_t begin, int64_t end, ParameterSlots parameters) const {
    Scratch<V> coefficients;
    Scratch<double> sums;
    constexpr int kSums = Pass::kBackward ? sizeof(S) / sizeof(V) : 0;
    std::vector<V> memory(kSums * columns_);
    const auto array = [&](int i) { return i < kSums ? &memory[i * columns_] : nullptr; };
    const SlopeSums<V*> columns{{array(0), array(1)}, array(2)};
    const Table<A> table = Table<A>::in(coefficients, kBatch);
    const int64_t sets_per_sum = groups_ * larger(kSumDepth / pass_.shape.outer, 1);
    for (int64_t opened = begin; opened < end; opened += sets_per_sum) {
      const int64_t closed = smaller(opened + sets_per_sum, end);
      for (int64_t first = opened; first < closed; first += kBatch)
        run_batch(first, smaller(kBatch, closed - first), table, sums, columns);
      if constexpr (Pass::kBackward) {
        if (parameters.affine || parameters.slopes) hand_in(columns, parameters);
        if (closed < end) std::ranges::fill(memory, V{});
      }
    }
  }

 private:
  V* weights() const { return affine_.get(); }
  V* biases() const { return affine_.get() + columns_ + 1; }
  V* leaks() const { return affine_.get() + 2 * (columns_ + 1); }

  // A set's run is padded to whole vectors.
  A* of_group(V* columns, int64_t group) const {
    return reinterpret_cast<A*>(columns + group * vectors_);
  }

  void fill(V* columns, const double* values) const {
    const Shape& shape = pass_.shape;
    for (int64_t group = 0; group < groups_; ++group) {
      const double* from = values + group * shape.group;
      columns[(group + 1) * vectors_ - 1] = V{};
      write_runs(of_group(columns, group), from, shape.group, shape.inner);
    }
  }

  void hand_in(const SlopeSums<V*> columns, const ParameterSlots parameters) const {
    const Shape& shape = pass_.shape;
    for (int64_t group = 0; group < groups_; ++group) {
      SumsFor<E, Pass, A*> own;
      for_each_sum([&](A*& to, V* from) { to = of_group(from, group); }, own, columns);
      sum_runs<SumsFor<E, Pass, double>>(
          own, shape.group, shape.inner, [&](int64_t i, const auto& run) {
            const int64_t channel = group * shape.group + i;
            if (parameters.affine)
              parameters.affine[channel] = merge(parameters.affine[channel], Total{run});
            if constexpr (kHasSlopes<E>) {
              if (parameters.slopes) parameters.slopes[channel] += run.third;
            }
          });
    }
  }

  // The pass over `count` sets from `first` on, as BatchNorm's over so many channels.
  Pass as_channels(int64_t first, int64_t count) const {
    Pass plain = pass_;
    plain.shape = {1, pass_.shape.outer, count, run_, 1};
    plain.weight = {const_cast<double*>(ones_), 1, DType::kFloat64};
    plain.bias = {const_cast<double*>(zeros_), 1, DType::kFloat64};
    if (plain.totals) plain.totals += first;
    if constexpr (Pass::kBackward) plain.statistics += first;
    return plain;
  }

  void run_batch(int64_t first, int64_t count, const Table<A>& table, Scratch<double>& scratch,
                 const SlopeSums<V*> columns) const {
    const Pass plain = as_channels(first, count);
    const Tile tile{0, 0, count, 0, plain.shape.outer, 0, run_};
    Total totals[kBatch];
    if (pass_.reduces()) {
      const Sums<double*> sums = zeroed_sums<Epilogue::kNone, Pass>(scratch, count);
      if constexpr (Pass::kBackward) {
        saved_coefficients(plain, tile, table);
        reduce_sets(pass_, first, count, table, sums, columns);
        for (int64_t i = 0; i < count; ++i) totals[i] = {sums.first[i], sums.second[i]};
      } else {
        sample_sets(first, count, table);
        for (int reading = 0; reading < kMaxReadings; ++reading) {
          reduce_sets(pass_, first, count, table, sums, columns);
          if (settle_sets(plain, tile, table, sums, totals)) break;
        }
      }
      if (plain.totals) std::copy_n(totals, count, plain.totals);
    } else {
      recall_sets(plain, 0, count, true, totals);
    }
    if (!pass_.applies()) return;
    final_coefficients(plain, tile, totals, table);
    apply_sets(pass_, first, count, table);
  }

  // Calls f(i, group, offset of the first run) for the i-th set from `first` on.
  template <class F>
  void for_each_set(int64_t first, int64_t count, F&& f) const {
    const Shape shape = pass_.shape;
    int64_t sample = first / groups_, group = first % groups_;
    for (int64_t i = 0; i < count; ++i) {
      f(i, group, shape.offset(sample, 0, group * shape.group));
      if (++group < groups_) continue;
      group = 0;
      ++sample;
    }
  }

  // Calls f(at, coefficients, index in the table) for each vector of a set's run.
  template <class F>
  void walk(const Pass& pass, const Coefficients<V>& set, int64_t group, int64_t offset,
            F&& f) const {
    const Stretch stretch{offset, offset + run_, ahead_, false, kPrefetchBytes / sizeof(T)};
    const V *weight = weights(), *bias = biases();
    int64_t vector = group * vectors_;
    for_each_vector<T>(stretch.begin, stretch.end, [&](int64_t j, auto whole, int count) {
      CoefficientsFor<E, V> c;
      static_cast<Coefficients<V>&>(c) = set;
      if constexpr (kExtended<E>) {
        c.leak = leaks()[vector];
        c.residual_centre = V{};
        c.residual_scale = splat<V>(1);
      }
      c.scale = set.scale * weight[vector];
      c.shift = mad(set.shift, weight[vector], bias[vector]);
      f(Access<T, E, Pass, decltype(whole)::value>{pass, stretch, j, count, 0}, c, vector++);
    });
  }

  [[gnu::flatten]] void sample_sets(int64_t first, int64_t count, const Table<A> table) const {
    const Shape& shape = pass_.shape;
    const Samples samples(shape, {0, 0, shape.group, 0, shape.outer, 0, shape.inner}, shape.group,
                          nullptr);
    for_each_set(first, count, [&](int64_t i, int64_t, int64_t offset) {
      table.centre(i) = samples.mean<T>(pass_.input, offset);
      table.unit(i) = 1;
    });
  }

  // Going backward, a set's sums are weighted, and the columns' are not.
  [[gnu::flatten, gnu::noinline]] void reduce_sets(const Pass pass, int64_t first, int64_t count,
                                                   const Table<A> table, const Sums<double*> sums,
                                                   const SlopeSums<V*> columns) const {
    const V* weight = weights();
    for_each_set(first, count, [&](int64_t i, int64_t group, int64_t offset) {
      const Coefficients<V> set = table.template spread<Epilogue::kNone>(i);
      Sums<double> total{};
      Sums<V> pending{};
      int depth = 0;
      const auto flush = [&] {
        total = merge(total, {sum_lanes(pending.first), sum_lanes(pending.second)});
        pending = Sums<V>{};
        depth = 0;
      };
      for (int64_t row = 0; row < pass.shape.outer; ++row, offset += pass.shape.row_length()) {
        walk(pass, set, group, offset, [&](const auto& at, const auto& c, int64_t vector) {
          if (depth++ == kSumDepth) flush();
          if constexpr (Pass::kBackward) {
            S own{};
            reduce<E>(pass, at, c, own);
            own.second = mad(own.first, set.shift, own.second);  // as Backward::settle does
            for_each_sum([&](V sum, V* column) { column[vector] += sum; }, own, columns);
            pending = {mad(own.first, weight[vector], pending.first),
                       mad(own.second, weight[vector], pending.second)};
          } else {
            reduce<E>(pass, at, c, pending);
          }
        });
      }
      flush();
      sums.first[i] = total.first;
      sums.second[i] = total.second;
    });
  }

  [[gnu::flatten, gnu::noinline]] void apply_sets(const Pass pass, int64_t first, int64_t count,
                                                  const Table<A> table) const {
    for_each_set(first, count, [&](int64_t i, int64_t group, int64_t offset) {
      const Coefficients<V> set = table.template spread<Epilogue::kNone>(i);
      for (int64_t row = 0; row < pass.shape.outer; ++row, offset += pass.shape.row_length()) {
        walk(pass, set, group, offset, [&](const auto& at, const auto& c, int64_t) {
          at.template prefetch<2>();
          apply<E>(pass, at, c);
        });
      }
    });
  }

  const Pass& pass_;
  const int64_t groups_, run_, vectors_;
  const int64_t ahead_;    // to the next batch, which comes in while this one goes out
  const int64_t columns_;  // in vectors, as [group][vector]
  const std::unique_ptr<V[]> affine_;
  double ones_[kBatch], zeros_[kBatch] = {};
};

}  // namespace torchnorm::cpu
