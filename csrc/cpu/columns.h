// Walks a tile whose channels are interleaved (NHWC) or lie in short runs: the tile is a matrix,
// and each lane of a vector is a column with coefficients of its own.
#pragma once

#include "cpu/walker.h"

namespace torchnorm::cpu {

// A tile as `lines` lines of `width` elements, and one more of `rest`. A line is one row, or
// several whole rows if that makes it a multiple of the vector.
template <class T>
struct Matrix {
  static constexpr int kWidth = kLanes<T>;
  int64_t offset, stride, width, lines, rest;

  Matrix(const Call& pass, const Tile& tile) : offset(tile.offset(pass.shape)) {
    const int64_t row = tile.channels * pass.shape.inner;
    int64_t fold = 1;
    if (tile.channels == pass.shape.channels && !pass.mask) {
      fold = kWidth / std::gcd(row, kWidth);
      fold *= ceil_div(4 * kWidth, fold * row);
      const bool pays = tile.rows >= kRowsPerFoldedVector * (fold * row / kWidth);
      if (!pays || fold * row > kMaxColumns / 2) fold = 1;
    }
    stride = fold * pass.shape.row_length();
    width = fold * row;
    lines = tile.rows / fold;
    rest = tile.rows % fold * row;
  }

  int64_t vectors() const { return ceil_div(width, kWidth); }
  int64_t ahead() const {
    const int64_t near = kPrefetchBytes / sizeof(T);
    return stride * ceil_div(near, width);
  }
};

template <class T, Epilogue E, class Pass>
class Columns {
  using A = Wide<T>;
  using V = Vector<T>;
  using C = CoefficientsFor<E, V>;
  using S = SumsFor<E, Pass, V>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kBand = 4;  // lines that are summed in registers
  static constexpr int kReduced = kReducedAtOnce<T, E, Pass>, kApplied = kAppliedAtOnce<T, E>;

 public:
  // Adds to each channel's `sums`. `pass` is a copy, so the compiler knows that no store changes
  // it.
  [[gnu::flatten, gnu::noinline]] static void reduce_tile(const Pass pass, const Tile tile,
                                                          const Table<A> by_channel,
                                                          const SlopeSums<double*> sums,
                                                          WalkerMemory<A>& memory) {
    const Matrix<T> matrix(pass, tile);
    const Table<A> table = by_column(pass.shape, tile, matrix, by_channel, true, memory);
    const SlopeSums<double*> totals =
        matrix.width == tile.channels ? sums : zeroed_sums<E, Pass>(memory.totals, matrix.width);
    const int64_t vectors = matrix.vectors();
    S* pending = memory.template pending<S>(vectors);
    for (int64_t v = 0; v < vectors; ++v) pending[v] = S{};
    const auto flush = [&] {
      for (int64_t v = 0; v < vectors; ++v) {
        const auto add = [&](const V& lanes, double* total) {
          for (int lane = 0; lane < kWidth; ++lane) total[v * kWidth + lane] += lanes[lane];
        };
        for_each_sum(add, pending[v], totals);
        pending[v] = S{};
      }
    };

    const Stretch stretch{0, 0, larger(matrix.ahead(), kBand * matrix.stride), false};
    const int64_t position = tile.first_position(pass.shape);
    for (int64_t line = 0, bands = 1; line < matrix.lines + (matrix.rest > 0); ++bands) {
      const int64_t lines = line < matrix.lines ? smaller(kBand, matrix.lines - line) : 1;
      const int64_t width = line < matrix.lines ? matrix.width : matrix.rest;
      for_each_vector<T>(0, width, [&](int64_t j, auto whole, int count) {
        const auto in_line = [&](int64_t k) {
          const int64_t offset = matrix.offset + (line + k) * matrix.stride + j;
          auto at = access(pass, stretch, offset, position + line + k, whole, count);
          at.in_tile = (line + k) * matrix.width + j;
          return at;
        };
        S band{};
        if (whole && kReduced > 1 && lines == kBand) {
          if constexpr (whole) band = reduce_band(pass, in_line, table, j);
        } else {
          const C c = at_column(table, j);
          for (int64_t k = 0; k < lines; ++k) reduce_at<E>(pass, in_line(k), c, band);
        }
        S& column = pending[uint64_t(j) / kWidth];
        column = merge(column, band);
      });
      line += lines;
      if (bands % kSumDepth == 0) flush();
    }
    flush();

    if (matrix.width == tile.channels) return;
    for (int64_t j = 0; j < matrix.width; j += tile.channels * pass.shape.inner) {
      sum_runs<SumsFor<E, Pass, double>>(
          from_entry(totals, j), tile.channels, pass.shape.inner, [&](int64_t i, const auto& run) {
            for_each_sum([&](double sum, double* total) { total[i] += sum; }, run, sums);
          });
    }
  }

  [[gnu::flatten, gnu::noinline]] static void apply_tile(Pass pass, const Plan& plan,
                                                         const Tile tile, const Table<A> by_channel,
                                                         WalkerMemory<A>& memory) {
    spell_out(pass);
    const Matrix<T> matrix(pass, tile);
    const Table<A> table = by_column(pass.shape, tile, matrix, by_channel, false, memory);
    // Lines that follow each other make one stretch, in which a vector may end one and start the
    // next.
    const bool joined = matrix.width == matrix.stride && !pass.mask;
    if (joined) {
      for_each_array_read<E, Pass>(
          false, [&](int array) { repeat(table.array(array), matrix.width, kWidth - 1); });
    }
    const bool streams = plan.streams && outputs_aligned<T>(pass);
    const int64_t position = tile.first_position(pass.shape);
    const int64_t ahead = matrix.ahead();
    const int64_t end = matrix.offset + matrix.lines * matrix.stride + matrix.rest;

    const int64_t all_lines = matrix.lines + (matrix.rest > 0);
    for_each_chunk(pass, all_lines, matrix.width * sizeof(T), [&](int64_t first, int64_t lines) {
      const int64_t together = joined ? lines : 1;
      for (int64_t line = first; line < first + lines; line += together) {
        const int64_t begin = matrix.offset + line * matrix.stride;
        apply_stretch(pass,
                      {begin, smaller(begin + together * matrix.width, end), ahead, streams, ahead,
                       line * matrix.width},
                      position + line, matrix.width, table);
      }
    });
  }

 private:
  // One whole vector of each line of a band.
  template <class F>
  static S reduce_band(const Pass& pass, F&& in_line, const Table<A>& table, int64_t column) {
    // Only a long formula gains from pairs.
    constexpr int kLines = is_costly(kOnlyCurve<E>) ? kReduced : 1;
    const auto c = table.template gather<E>([&](const A* array) {
      return in_pairs<kLines>([&](int) { return load_whole<V>(array + column); });
    });
    SumsFor<E, Pass, std::remove_const_t<decltype(c.centre)>> sums{};
#pragma GCC unroll 4
    for (int k = 0; k < kBand; k += kLines)
      reduce_at<E>(pass, in_pairs<kLines, PairAccess>(in_line, k), c, sums);
    return fold_sums<S>(sums);
  }

  // Goes through lines of `width` in aligned vectors.
  static void apply_stretch(const Pass& pass, const Stretch& stretch, int64_t position,
                            int64_t width, const Table<A>& table) {
    int64_t j = stretch.begin, column = 0;
    const auto step = [&](auto whole, int count) {
      const auto at = aligned(access(pass, stretch, j, position, whole, count));
      at.template prefetch<3>();
      apply<E>(pass, at, at_column(table, column));
      j += count;
      column += count;
    };
    if (const int head = -j & (kWidth - 1)) step(std::false_type{}, smaller(head, stretch.end - j));
    while (true) {
      while (column >= width) column -= width;
      const int64_t last = smaller(stretch.end - kWidth, j + width - 1 - column);
      if (j > last) break;
      if constexpr (kApplied > 1) {
        for (; j + (kApplied - 1) * kWidth <= last;
             j += kApplied * kWidth, column += kApplied * kWidth) {
          const auto at = adjacent<T, kApplied>([&](int k) {
            return aligned(
                access(pass, stretch, j + k * kWidth, position, std::true_type{}, kWidth));
          });
          at.template prefetch<3>();
          apply<E>(pass, at, at_column<kApplied>(table, column));
        }
      }
      while (j <= last) step(std::true_type{}, kWidth);
    }
    if (j < stretch.end) step(std::false_type{}, stretch.end - j);
  }

  // Under a mask a line is one position.
  template <class Whole>
  static auto access(const Pass& pass, const Stretch& stretch, int64_t offset, int64_t position,
                     Whole, int count) {
    const uint32_t valid = kGeneral<E> && pass.mask && pass.mask[position] ? ~0u : 0;
    return Access<T, E, Pass, Whole::value>{
        pass, stretch, offset, count, valid, stretch.in_tile + (offset - stretch.begin)};
  }

  template <int kCount = 1>
  static auto at_column(const Table<A>& table, int64_t column) {
    return table.template gather<E>([&](const A* array) {
      return in_pairs<kCount>([&](int k) { return load_whole<V>(array + column + k * kWidth); });
    });
  }

  static Table<A> by_column(const Shape& shape, const Tile& tile, const Matrix<T>& matrix,
                            const Table<A>& by_channel, bool reducing, WalkerMemory<A>& memory) {
    if (matrix.width == tile.channels) return by_channel;
    const Table<A> table = Table<A>::in(memory.table, matrix.width);
    const int64_t row = tile.channels * shape.inner;
    for_each_array_read<E, Pass>(reducing, [&](int array) {
      write_runs(table.array(array), by_channel.array(array), tile.channels, shape.inner);
      repeat(table.array(array), row, matrix.width - row);
    });
    return table;
  }
};

}  // namespace torchnorm::cpu
