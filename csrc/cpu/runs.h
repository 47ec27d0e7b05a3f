// Walks a tile whose channels lie in long runs (NCHW): all lanes of a vector are one channel's.
#pragma once

#include "cpu/walker.h"

namespace torchnorm::cpu {

template <class T, Epilogue E, class Pass>
class Runs {
  using A = Wide<T>;
  using V = Vector<T>;
  using C = CoefficientsFor<E, V>;
  using S = SumsFor<E, Pass, V>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kReduced = kReducedAtOnce<T, E, Pass>, kApplied = kAppliedAtOnce<T, E>;

 public:
  // Adds to each channel's `sums`. `pass` is a copy, so the compiler knows that no store changes
  // it.
  [[gnu::flatten, gnu::noinline]] static void reduce_tile(const Pass pass, const Tile tile,
                                                          const Table<A> table,
                                                          const SlopeSums<double*> sums,
                                                          WalkerMemory<A>& memory) {
    constexpr int64_t kPiece = larger(kReduced, 2) * kSumDepth * kWidth;
    const Shape& shape = pass.shape;
    S* pending = memory.template pending<S>(tile.channels);
    const int64_t ahead = distance_to_next(shape, tile);

    int64_t pieces = 0;
    const int64_t all_pieces = tile.rows * ceil_div(tile.length, kPiece);
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t start = 0; start < tile.length; start += kPiece) {
        const bool opens = pieces++ % kSumDepth == 0;
        const bool closes = pieces % kSumDepth == 0 || pieces == all_pieces;
        const int64_t length = smaller(kPiece, tile.length - start);
        const int64_t position = tile.first_position(shape) + row * shape.inner + start;
        int64_t offset = tile.offset(shape) + row * shape.row_length() + start;
        for (int64_t i = 0; i < tile.channels; ++i, offset += shape.inner) {
          const int64_t in_tile = (row * tile.channels + i) * tile.length + start;
          S run = reduce_run(pass, {offset, offset + length, ahead, false, ahead, in_tile},
                             position, table, i);
          if (!opens) run = merge(pending[i], run);
          if (closes) {
            for_each_sum([&](V lanes, double* totals) { totals[i] += sum_lanes(lanes); }, run,
                         sums);
          } else {
            pending[i] = run;
          }
        }
      }
    }
  }

  [[gnu::flatten, gnu::noinline]] static void apply_tile(Pass pass, const Plan& plan,
                                                         const Tile tile, const Table<A> table) {
    spell_out(pass);
    const Shape& shape = pass.shape;
    const int64_t span = tile.channels * tile.length;
    const bool streams = plan.streams && outputs_aligned<T>(pass);
    // While this slab's results go out, the next slab comes in.
    const bool cached = pass.reduces() && plan.tiling.parts == 1 &&
                        span * tile.rows * int64_t{sizeof(T)} <= kMaxOwnedBytes;
    const int64_t next = distance_to_next(shape, tile), ahead = cached ? span : next;
    // The channels of a row make one stretch, unless the tile has only pieces of them or a mask.
    const int64_t together = tile.length == shape.inner && !pass.mask ? tile.channels : 1;

    for_each_chunk(pass, tile.rows, span * sizeof(T), [&](int64_t first, int64_t rows) {
      for (int64_t row = first; row < first + rows; ++row) {
        const int64_t position = tile.first_position(shape) + row * shape.inner;
        for (int64_t i = 0; i < tile.channels; i += together) {
          const int64_t begin = tile.offset(shape) + row * shape.row_length() + i * shape.inner;
          apply_stretch(pass,
                        {begin, begin + together * tile.length, ahead, streams, next,
                         row * span + i * tile.length},
                        position, tile.length, table, i);
        }
      }
    });
  }

 private:
  // To what the walk reaches soon: further along a long row, or in the next row.
  static int64_t distance_to_next(const Shape& shape, const Tile& tile) {
    constexpr int64_t kNear = kPrefetchBytes / sizeof(T);
    return tile.rows > 1 && tile.channels * tile.length <= 4 * kNear ? shape.row_length() : kNear;
  }

  // Goes through runs of `length`, from channel `i` on, in aligned vectors. One that lies across
  // two runs takes coefficients from both.
  static void apply_stretch(const Pass& pass, const Stretch& stretch, int64_t position,
                            int64_t length, const Table<A>& table, int64_t i) {
    int64_t j = stretch.begin;
    const auto step = [&](auto whole, int count, const C& c) {
      const auto at = aligned(access(pass, stretch, j, position, whole, count));
      at.template prefetch<2>();
      apply<E>(pass, at, c);
      j += count;
    };
    if (const int head = -j & (kWidth - 1))
      step(std::false_type{}, smaller(head, length), table.template spread<E>(i));
    for (int64_t stop = stretch.begin + length;; stop += length, ++i) {
      const C c = table.template spread<E>(i);
      if constexpr (kApplied > 1) {
        const auto same = table.template spread<E, kApplied>(i);
        for (const int64_t last = stop - kApplied * kWidth; j <= last; j += kApplied * kWidth) {
          const auto at = adjacent<T, kApplied>([&](int k) {
            return aligned(whole_vector(pass, stretch, j + k * kWidth, position));
          });
          at.template prefetch<2>();
          apply<E>(pass, at, same);
        }
      }
      for (const int64_t last = stop - kWidth; j <= last;) step(std::true_type{}, kWidth, c);
      if (stop == stretch.end) break;
      if (j == stop) continue;
      const Mask<T> before = lane_numbers<T>() < static_cast<int>(stop - j);
      step(std::true_type{}, kWidth, table.template gather<E>([&](const A* array) {
        return select(before, splat<V>(array[i]), splat<V>(array[i + 1]));
      }));
    }
    if (j < stretch.end) step(std::false_type{}, stretch.end - j, table.template spread<E>(i));
  }

  // `position` is that of the stretch's first element.
  template <class Whole>
  static auto access(const Pass& pass, const Stretch& stretch, int64_t offset, int64_t position,
                     Whole, int count) {
    const bool masked = kGeneral<E> && pass.mask;
    const uint32_t valid =
        masked ? bits_from_flags(pass.mask + (position + offset - stretch.begin), count) : 0;
    return Access<T, E, Pass, Whole::value>{
        pass, stretch, offset, count, valid, stretch.in_tile + (offset - stretch.begin)};
  }

  static auto whole_vector(const Pass& pass, const Stretch& stretch, int64_t offset,
                           int64_t position) {
    return access(pass, stretch, offset, position, std::true_type{}, kWidth);
  }

  // Of channel `i`.
  static S reduce_run(const Pass& pass, const Stretch& run, int64_t position, const Table<A>& table,
                      int64_t i) {
    S total{};
    int64_t j = run.begin;
    if (const int64_t last = run.end - kReduced * kWidth; kReduced > 1 && j <= last) {
      const auto c = table.template spread<E, kReduced>(i);
      SumsFor<E, Pass, std::remove_const_t<decltype(c.centre)>> sums{};
      for (; j <= last; j += kReduced * kWidth) {
        const auto vector = [&](int k) {
          return whole_vector(pass, run, j + k * kWidth, position);
        };
        reduce_at<E>(pass, adjacent<T, kReduced>(vector), c, sums);
      }
      total = fold_sums<S>(sums);
    }
    const C c = table.template spread<E>(i);
    for_each_vector<T>(j, run.end, [&](int64_t offset, auto whole, int count) {
      reduce_at<E>(pass, access(pass, run, offset, position, whole, count), c, total);
    });
    return total;
  }
};

}  // namespace torchnorm::cpu
