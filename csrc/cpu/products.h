// What Whitening's two matrix products share: covariance.h and projection.h.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/backend.h"
#include "cpu/simd.h"
#include "cpu/tuning.h"

namespace torchnorm::cpu {

inline constexpr int kCacheLineBytes = 64;

// For a table each of whose values is multiplied by `factors` others.
inline int64_t threads_for_products(int64_t rows, int64_t columns, int64_t factors,
                                    const Host& host) {
  const int64_t products = rows * columns * (factors + kProductsPerRead);
  return std::clamp<int64_t>(products / kProductsPerThread, 1, host.threads);
}

// Calls f(task) for each task, on whichever thread is free.
template <class F>
void share_out(const Host& host, int64_t threads, int64_t tasks, F&& f) {
  std::atomic<int64_t> next = 0;
  host.parallel(smaller(threads, tasks), [&](int64_t) {
    for (int64_t task; (task = next++) < tasks;) f(task);
  });
}

// Calls f(i, values) for `count` rows from `row` on, with a vector of A from `column` on. Lanes
// past the table's last column are unspecified.
template <class T, class A, class F>
void read_down(const Rows& table, int64_t row, int64_t count, int64_t column, F&& f) {
  constexpr int kWidth = kLanes<A>;
  const int64_t stride = table.row_stride;
  const T* data = static_cast<const T*>(table.data) + row * stride;
  // A whole vector may reach into the rows that follow, if there are any and no gaps between them.
  int64_t whole = 0;
  if (table.column_stride == 1 && column + kWidth <= table.columns) {
    whole = count;
  } else if (table.column_stride == 1 && stride == table.columns) {
    whole = std::clamp<int64_t>(table.rows - row - (column + kWidth - 1) / stride, 0, count);
  }
  Vector<A> values{};
  for (int64_t i = 0; i < whole; ++i) {
    const auto stored = load_whole<typename VectorOf<T, kWidth>::type>(data + i * stride + column);
    // gcc makes one instruction of this loop, and four of __builtin_convertvector.
    for (int lane = 0; lane < kWidth; ++lane) values[lane] = stored[lane];
    f(i, values);
  }
  if (whole == count) return;
  int64_t places[kWidth];
  for (int lane = 0; lane < kWidth; ++lane)
    places[lane] = smaller(column + lane, table.columns - 1) * table.column_stride;
  for (int64_t i = whole; i < count; ++i) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kWidth; ++lane) values[lane] = data[i * stride + places[lane]];
    f(i, values);
  }
}

// Asks for some columns of the rows from `begin` to `end`, ahead of their use.
inline void prefetch_rows(const Rows& table, int64_t begin, int64_t end, int64_t column,
                          int64_t columns) {
  if (table.column_stride != 1) return;
  const int64_t size = element_bytes(table.dtype);
  for (int64_t row = begin; row < smaller(end, table.rows); ++row) {
    const char* from =
        static_cast<const char*>(table.data) + (row * table.row_stride + column) * size;
    for (int64_t byte = 0; byte < columns * size; byte += kCacheLineBytes)
      __builtin_prefetch(from + byte, 0, 2);
    asm volatile("");  // or gcc finds that the loop has no effect
  }
}

inline Floats mad_quickly(Floats a, Floats b, Floats c) { return mad(a, b, c); }

}  // namespace torchnorm::cpu
