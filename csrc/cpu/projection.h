// (x - centre) times a matrix, plus a shift, for each row of a table: Whitening's two maps.
//
// torch would write a centred copy of the table, and a float64 copy of that if the sums need it.
// Here a few rows at a time are centred in the cache, and the table and the result pass once.
#pragma once

#include <vector>

#include "common/backend.h"
#include "cpu/pages.h"
#include "cpu/products.h"
#include "cpu/walker.h"

namespace torchnorm::cpu {

// T is the type of the table and of the result, and A that of the arithmetic.
template <class T, class A>
class Projector {
  using V = Vector<A>;
  static constexpr int kWidth = kLanes<A>;
  using Narrow = typename VectorOf<T, kWidth>::type;
  // The sums that stay in registers: so many rows of so many vectors.
  static constexpr int kRows = 6;
  static constexpr int kVectors = kVectorBytes == 64 ? 4 : 2;
  // A strip is the outputs that those vectors hold.
  static constexpr int kStrip = kVectors * kWidth;

 public:
  explicit Projector(const Projection& job)
      : job_(job),
        run_(job.float32_run ? job.float32_run : job.columns),
        vectors_(ceil_div(job.columns, kWidth)),
        pitch_(vectors_ | 1),  // odd, to spread over cache sets
        strips_(ceil_div(job.outputs, kStrip)),
        block_rows_(round_up(std::clamp<int64_t>(kProjectedBytes / (pitch_ * kVectorBytes),
                                                 kMinProjectedRows, kMaxProjectedRows),
                             kRows)),
        high_(vectors_),
        low_(vectors_),
        shift_(strips_ * kVectors),
        weights_(scratch_.reserve(strips_ * job.columns * kVectors)) {
    for (int64_t i = 0; i < job.columns; ++i) {
      const A high = job.centre[i];
      high_[i / kWidth][i % kWidth] = high;
      low_[i / kWidth][i % kWidth] = job.centre[i] - high;
    }
    for (int64_t i = 0; i < job.outputs; ++i) shift_[i / kWidth][i % kWidth] = job.shift[i];
  }

  void run(const Host& host) {
    ask_for_huge_pages(reinterpret_cast<uintptr_t>(job_.output),
                       job_.rows * job_.outputs * sizeof(T));
    const int64_t threads = threads_for_products(job_.rows, job_.columns, job_.outputs, host);
    share_out(host, threads, strips_, [&](int64_t strip) { pack(strip); });
    const int64_t blocks = ceil_div(job_.rows, block_rows_);
    const int64_t tasks = smaller(blocks, threads * kProjectionsPerThread);
    share_out(host, threads, tasks, [&](int64_t task) {
      Scratch<V> scratch;
      for (int64_t block = blocks * task / tasks; block < blocks * (task + 1) / tasks; ++block)
        project_block(block * block_rows_, scratch.reserve(block_rows_ * pitch_));
    });
  }

 private:
  // Lays out a strip's weights in the order in which they are read: [column][output].
  void pack(int64_t strip) {
    const int64_t first = strip * kStrip, columns = job_.columns;
    const int64_t outputs = smaller(kStrip, job_.outputs - first);
    A* to = reinterpret_cast<A*>(weights_ + strip * columns * kVectors);
    for (int64_t column = 0; column < columns; ++column) {
      for (int i = 0; i < kStrip; ++i)
        *to++ = i < outputs ? job_.matrix[(first + i) * columns + column] : 0;
    }
  }

  void project_block(int64_t first, V* centred) const {
    const int64_t rows = smaller(block_rows_, job_.rows - first);
    centre(first, rows, centred);
    std::fill(centred + rows * pitch_, centred + round_up(rows, kRows) * pitch_, V{});
    const int64_t step = ceil_div(kRows, strips_);
    for (int64_t strip = 0, ahead = first + rows; strip < strips_; ++strip) {
      const int64_t wanted = ceil_div(job_.outputs - strip * kStrip, kWidth);
      const auto kernel = wanted == 1   ? &Projector::multiply<1>
                          : wanted == 2 ? &Projector::multiply<2>
                                        : &Projector::multiply<kVectors>;
      for (int64_t row = 0; row < rows; row += kRows, ahead += step) {
        // Spread among the products, this hides the wait for memory.
        prefetch_rows(job_, ahead, smaller(ahead + step, first + 2 * rows), 0, job_.columns);
        (this->*kernel)(centred + row * pitch_, first + row, smaller(kRows, rows - row), strip);
      }
    }
  }

  [[gnu::flatten]] void centre(int64_t first, int64_t rows, V* to) const {
    const int64_t pitch = pitch_;
    // A few rows at a time stay in L1 while their vectors are read.
    const int64_t step = job_.column_stride == 1 ? kRowsReadTogether : rows;
    for (int64_t row = 0; row < rows; row += step) {
      for (int64_t v = 0; v < vectors_; ++v) {
        const V high = high_[v], low = low_[v];
        V* column = to + row * pitch + v;
        read_down<T, A>(job_, first + row, smaller(step, rows - row), v * kWidth,
                        [&](int64_t i, V x) { column[i * pitch] = x - high - low; });
      }
    }
  }

  // Writes kCount vectors of a strip, for up to kRows rows from `row` on.
  template <int kCount>
  [[gnu::flatten, gnu::noinline]] void multiply(const V* centred, int64_t row, int rows,
                                                int64_t strip) const {
    constexpr int kSums = kRows * kCount;
    const int64_t columns = job_.columns, outputs = job_.outputs, pitch = pitch_ * kWidth;
    const A* values = reinterpret_cast<const A*>(centred);
    const V* weights = weights_ + strip * columns * kVectors;
    T* to = static_cast<T*>(job_.output) + row * outputs + strip * kStrip;
    const int64_t last = smaller(kCount * kWidth, outputs - strip * kStrip) - 1;
    // The output's lines arrive while the sums are made.
    for (int i = 0; i < rows; ++i) __builtin_prefetch(to + i * outputs + last, 1);
    V totals[kSums];
    for (int64_t column = 0; column < columns;) {
      const bool first_run = column == 0;
      V sums[kSums] = {};
#pragma GCC unroll 2
      for (const int64_t end = smaller(column + run_, columns); column < end; ++column) {
#pragma GCC unroll 24
        for (int k = 0; k < kSums; ++k)
          sums[k] = mad_quickly(splat<V>(values[k / kCount * pitch + column]),
                                weights[column * kVectors + k % kCount], sums[k]);
      }
#pragma GCC unroll 24
      for (int k = 0; k < kSums; ++k) totals[k] = first_run ? sums[k] : totals[k] + sums[k];
    }

    for (int v = 0; v < kCount; ++v) {
      const V shift = shift_[strip * kVectors + v];
      const int64_t left = outputs - strip * kStrip - v * kWidth;
      for (int i = 0; i < rows && left > 0; ++i) {
        const Narrow y = __builtin_convertvector(totals[i * kCount + v] + shift, Narrow);
        char* place = reinterpret_cast<char*>(to + i * outputs + v * kWidth);
        if (left >= kWidth) {
          memcpy(place, &y, sizeof(y));
        } else {
          copy_short<sizeof(y), sizeof(T)>(place, reinterpret_cast<const char*>(&y),
                                           left * sizeof(T));
        }
      }
    }
  }

  const Projection& job_;
  const int64_t run_, vectors_, pitch_, strips_, block_rows_;
  std::vector<V> high_, low_;  // the centre, and what rounding it to A left over
  std::vector<V> shift_;
  Scratch<V> scratch_;
  V* const weights_;  // [strip][column][vector]
};

inline void project(const Projection& job, const Host& host) {
  if (job.dtype == DType::kFloat64) return Projector<double, double>(job).run(host);
  if (job.float32_run == 0) return Projector<float, double>(job).run(host);
  Projector<float, float>(job).run(host);
}

}  // namespace torchnorm::cpu
