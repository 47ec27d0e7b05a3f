// The loops over a tile's channels and sets, around common/passes.h.
//
// With few positions they outweigh the walk, so they are written for the compiler to vectorise.
// Each takes a copy of the pass, in which it spells out what the compiler could not know. The
// weight and the bias are always contiguous float64.
#pragma once

#include "cpu/walker.h"

namespace torchnorm::cpu {

template <class S>
inline constexpr DType kPlainType = sizeof(S) == 8 ? DType::kFloat64 : DType::kFloat32;

template <class S>
bool is_plain(const PerChannel& vector) {
  return vector.data && vector.dtype == kPlainType<S> && vector.stride == 1;
}

template <class S>
void assume_plain(PerChannel& vector) {
  if (!vector.data) __builtin_unreachable();
  vector.dtype = kPlainType<S>;
  vector.stride = 1;
}

// Leaves the pass with the weight and the bias of the tile's sample.
inline void take_affine(Call& pass, const Tile& tile) {
  const auto take = [&](PerChannel& vector) {
    vector.data = static_cast<double*>(vector.data) + tile.sample * vector.sample_stride;
    assume_plain<double>(vector);
  };
  take(pass.weight);
  take(pass.bias);
}

// Calls f(channel, set), both counted from the tile's first.
template <class F>
void for_each_channel(const Shape& shape, const Tile& tile, F&& f) {
  if (shape.group == 1) return for_each_index(0, tile.channels, [&](int64_t i) { f(i, i); });
  for (int64_t set = 0, first = 0; first < tile.channels; ++set, first += shape.group) {
    for_each_index(first, first + shape.group, [&](int64_t i) { f(i, set); });
  }
}

// The channels of a set share their centre, so their sums can simply be added.
template <class A>
void set_centre(const Table<A>& table, int64_t first, int64_t group, A centre, A unit) {
  for_each_index(first, first + group, [&](int64_t i) {
    table.centre(i) = centre;
    table.unit(i) = unit;
  });
}

template <class T, class A>
[[gnu::flatten, gnu::noinline]] void sample_centres(const Forward& pass, const Tile tile,
                                                    const Table<A> table) {
  const Shape shape = pass.shape;
  const void* input = pass.input;
  const Samples samples(shape, tile, shape.group, pass.mask);
  if (shape.group == 1 && shape.inner == 1) {
    return for_each_index(0, tile.channels, [&](int64_t i) {
      table.centre(i) = samples.mean<T>(input, i);
      table.unit(i) = 1;
    });
  }
  for (int64_t i = 0; i < tile.channels; i += shape.group) {
    set_centre<A>(table, i, shape.group, samples.mean<T>(input, i * shape.inner), 1);
  }
}

// Returns false if the tile should be read again.
template <class A>
[[gnu::flatten, gnu::noinline]] bool settle_sets(const Forward& pass, const Tile tile,
                                                 const Table<A> table, const Sums<double*> sums,
                                                 Moments* partials) {
  const int64_t group = pass.shape.group;
  const bool* mask = pass.mask ? pass.mask + tile.first_position(pass.shape) : nullptr;
  const double count =
      group * (mask ? std::count(mask, mask + tile.positions(), true) : tile.positions());
  int64_t unsettled = 0;
  if (group == 1) {
    for_each_index(0, tile.channels, [&](int64_t i) {
      A centre = table.centre(i), unit = table.unit(i);
      unsettled +=
          !pass.settle(0, {sums.first[i], sums.second[i]}, count, centre, unit, partials[i]);
      table.centre(i) = centre;
      table.unit(i) = unit;
    });
    return unsettled == 0;
  }
  for (int64_t first = 0; first < tile.channels; first += group) {
    Sums<double> set{};
    for (int64_t i = first; i < first + group; ++i)
      set = merge(set, {sums.first[i], sums.second[i]});
    A centre = table.centre(first), unit = table.unit(first);
    if (pass.settle(0, set, count, centre, unit, *partials++)) continue;
    set_centre(table, first, group, centre, unit);
    ++unsettled;
  }
  return unsettled == 0;
}

template <class A>
[[gnu::flatten, gnu::noinline]] void saved_coefficients(Backward pass, const Tile tile,
                                                        const Table<A> table) {
  take_affine(pass, tile);
  const Moments* statistics = pass.statistics + pass.shape.set(tile.sample, tile.channel);
  for_each_channel(pass.shape, tile, [&](int64_t i, int64_t set) {
    table.set(i, pass.normalising<A>(tile.channel + i, statistics[set]));
  });
}

template <class A>
[[gnu::flatten, gnu::noinline]] void settle_channels(Backward pass, const Tile tile,
                                                     const Table<A> table, const Sums<double*> sums,
                                                     Sums<double>* partials,
                                                     Sums<double>* parameters) {
  take_affine(pass, tile);
  const int64_t first_set = pass.shape.set(tile.sample, tile.channel), group = pass.shape.group;
  for_each_channel(pass.shape, tile, [&](int64_t i, int64_t set) {
    Sums<double> total;
    pass.settle(first_set + set, {sums.first[i], sums.second[i]}, 0, table.centre(i), table.unit(i),
                total);
    sums.second[i] = total.second;
  });
  const auto total = [&](int64_t i) { return Sums<double>{sums.first[i], sums.second[i]}; };
  if (parameters)
    for_each_index(0, tile.channels,
                   [&](int64_t i) { parameters[i] = merge(parameters[i], total(i)); });
  if (group == 1)
    return for_each_index(0, tile.channels,
                          [&](int64_t i) { partials[i] = pass.term(tile.channel + i, total(i)); });
  for (int64_t first = 0; first < tile.channels; first += group) {
    Sums<double> set{};
    for (int64_t i = first; i < first + group; ++i)
      set = merge(set, pass.term(tile.channel + i, total(i)));
    *partials++ = set;
  }
}

// Calls f(pass), and tells the compiler when its other per-channel vectors are of the usual kind.
template <class Pass, class F>
void with_usual_vectors(Pass pass, F&& f) {
  const auto specialise = [&](PerChannel& a, PerChannel& b, bool usual) {
    if (!usual || !is_plain<float>(a) || !is_plain<float>(b)) return f(pass);
    assume_plain<float>(a);
    assume_plain<float>(b);
    if constexpr (!Pass::kBackward) pass.running.offset.data = nullptr;
    f(pass);
  };
  if constexpr (Pass::kBackward) {
    assume_plain<double>(pass.weight);
    specialise(pass.grad_weight, pass.grad_bias, true);
  } else {
    pass.running.cumulative = false;  // such an average is updated after the pass
    specialise(pass.running.mean, pass.running.variance, !pass.running.offset.data);
  }
}

template <class Pass, class Total>
[[gnu::flatten, gnu::noinline]] void conclude_sets(const Pass& original, int64_t first,
                                                   int64_t sets, Total* totals) {
  with_usual_vectors(original, [&](const Pass& pass) {
    for_each_index(0, sets,
                   [&](int64_t i) { totals[i] = pass.conclude(first + i, totals[i], true); });
  });
}

template <class Pass, class Total>
[[gnu::flatten, gnu::noinline]] void recall_sets(const Pass& original, int64_t first, int64_t sets,
                                                 bool commits, Total* totals) {
  with_usual_vectors(original, [&](const Pass& pass) {
    for_each_index(0, sets, [&](int64_t i) { totals[i] = pass.recall(first + i, commits); });
  });
}

template <class Pass, class Total, class A>
[[gnu::flatten, gnu::noinline]] void final_coefficients(Pass pass, const Tile tile,
                                                        const Total* totals, const Table<A> table) {
  take_affine(pass, tile);
  const int64_t first_set = pass.shape.set(tile.sample, tile.channel);
  for_each_channel(pass.shape, tile, [&](int64_t i, int64_t set) {
    table.set(i, pass.template applying<A>(first_set + set, tile.channel + i, totals[set]));
  });
}

template <class Pass, class A>
[[gnu::flatten, gnu::noinline]] void extend_coefficients(const Pass pass, const Tile tile,
                                                         const Table<A> table) {
  for (int64_t i = 0; i < tile.channels; ++i)
    table.set(i, pass.extended(tile.channel + i, table.get(i)));
}

}  // namespace torchnorm::cpu
