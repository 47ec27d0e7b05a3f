// GroupNorm where a channel has so few positions that its coefficients, for each sample, would cost
// more than its elements: (N, C), and tiny planes.
//
// Each set is normalised as one channel with no weight or bias. Those come in per element, from a
// table that all samples share.
#pragma once

#include <vector>

#include "cpu/channels.h"

namespace torchnorm::cpu {

template <class T, Epilogue E, class Pass>
class ShortSets {
  using A = Wide<T>;
  using V = Vector<T>;
  using Total = typename Pass::Total;
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kBatch = 64;  // sets whose own arithmetic is vectorised together

 public:
  explicit ShortSets(const Pass& pass)
      : pass_(pass),
        groups_(pass.shape.channels / pass.shape.group),
        run_(pass.shape.group * pass.shape.inner),
        vectors_(ceil_div(run_, kWidth)),
        ahead_(round_up(kBatch, pass.shape.outer > 1 ? groups_ : 1) * pass.shape.outer * run_),
        affine_(groups_ * vectors_) {
    std::fill_n(ones_, kBatch, 1.0);
    for (int64_t channel = 0; channel < pass.shape.channels; ++channel) {
      const A weight = pass.weight.load(channel, 1), bias = pass.bias.load(channel);
      for_each_column(channel, [&](int64_t vector, int lane) {
        affine_[vector].weight[lane] = weight;
        affine_[vector].bias[lane] = bias;
      });
    }
  }

  // One thread's sets. Adds each channel's Total to `parameters`, if there are any.
  void run(int64_t begin, int64_t end, Total* parameters) const {
    Scratch<V> coefficients;
    Scratch<double> sums;
    std::vector<Sums<V>> columns(Pass::kBackward ? affine_.size() : 0);
    const Table<A> table = Table<A>::in(coefficients, kBatch);
    const int64_t sets_per_sum = groups_ * larger(kSumDepth / pass_.shape.outer, 1);
    for (int64_t opened = begin; opened < end; opened += sets_per_sum) {
      const int64_t closed = smaller(opened + sets_per_sum, end);
      for (int64_t first = opened; first < closed; first += kBatch)
        run_batch(first, smaller(kBatch, closed - first), table, sums, columns.data());
      if constexpr (Pass::kBackward) {
        if (parameters) hand_in(columns, parameters);
      }
    }
  }

 private:
  struct Affine {
    V weight{}, bias{};
  };

  // A set's run is padded to whole vectors.
  template <class F>
  void for_each_column(int64_t channel, F&& f) const {
    const Shape& shape = pass_.shape;
    const int64_t group = channel / shape.group;
    const uint64_t first =
        group * vectors_ * kWidth + (channel - group * shape.group) * shape.inner;
    for (uint64_t i = first; i < first + shape.inner; ++i) f(i / kWidth, i % kWidth);
  }

  void hand_in(std::vector<Sums<V>>& columns, Total* parameters) const {
    for (int64_t channel = 0; channel < pass_.shape.channels; ++channel) {
      Total total = parameters[channel];
      for_each_column(channel, [&](int64_t vector, int lane) {
        total = merge(total, {columns[vector].first[lane], columns[vector].second[lane]});
      });
      parameters[channel] = total;
    }
    std::ranges::fill(columns, Sums<V>{});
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
                 Sums<V>* columns) const {
    const Pass plain = as_channels(first, count);
    const Tile tile{0, 0, count, 0, plain.shape.outer, 0, run_};
    Total totals[kBatch];
    if (pass_.reduces()) {
      const Sums<double*> sums = zeroed_sums(scratch, count);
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
    const Affine* affine = affine_.data();
    int64_t vector = group * vectors_;
    for_each_vector<T>(stretch.begin, stretch.end, [&](int64_t j, auto whole, int count) {
      Coefficients<V> c = set;
      c.scale = set.scale * affine[vector].weight;
      c.shift = mad(set.shift, affine[vector].weight, affine[vector].bias);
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
                                                   Sums<V>* columns) const {
    const Affine* affine = affine_.data();
    for_each_set(first, count, [&](int64_t i, int64_t group, int64_t offset) {
      const Coefficients<V> set = table.template spread<V>(i);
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
            Sums<V> own{};
            reduce<E>(pass, at, c, own);
            own.second = mad(own.first, set.shift, own.second);  // as Backward::settle does
            columns[vector] = merge(columns[vector], own);
            const V weight = affine[vector].weight;
            pending = {mad(own.first, weight, pending.first),
                       mad(own.second, weight, pending.second)};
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
      const Coefficients<V> set = table.template spread<V>(i);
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
  const int64_t ahead_;         // to the next batch, which comes in while this one goes out
  std::vector<Affine> affine_;  // [group][vector]
  double ones_[kBatch], zeros_[kBatch] = {};
};

}  // namespace torchnorm::cpu
