// Copies a gradient that comes in the other memory format. torch's copy takes longer than both
// passes.
#pragma once

#include "common/backend.h"
#include "cpu/pages.h"
#include "cpu/simd.h"
#include "cpu/tuning.h"

namespace torchnorm::cpu {

// The lanes of the lower (kHalf = 0) or upper halves of `a` and `b`, in turns.
template <int kHalf, class V, size_t... I>
V interleave(V a, V b, std::index_sequence<I...>) {
  constexpr size_t kCount = sizeof...(I);
  return V{(I % 2 ? b : a)[kHalf * kCount / 2 + I / 2]...};
}

// Interleaving row i with row i + n/2, log n times over, transposes n vectors of n lanes.
template <class V, int kCount>
void transpose_square(V (&rows)[kCount]) {
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    V mixed[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] =
          interleave<0>(rows[i], rows[i + kCount / 2], std::make_index_sequence<kCount>{});
      mixed[2 * i + 1] =
          interleave<1>(rows[i], rows[i + kCount / 2], std::make_index_sequence<kCount>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = mixed[i];
  }
}

// Of a `height` x `width` corner of a matrix. The last square along each side overlaps the one
// before.
template <class T>
[[gnu::flatten]] void transpose_tile(const T* from, int64_t from_pitch, T* to, int64_t to_pitch,
                                     int64_t height, int64_t width) {
  constexpr int kCount = kLanes<T>;
  if (height < kCount || width < kCount) {
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t i = 0; i < height; ++i) to[j * to_pitch + i] = from[i * from_pitch + j];
    }
    return;
  }
  for (int64_t left = 0; left < width; left += kCount) {
    const int64_t j = smaller(left, width - kCount);
    for (int64_t top = 0; top < height; top += kCount) {
      const int64_t i = smaller(top, height - kCount);
      Stored<T> rows[kCount];
#pragma GCC unroll 16
      for (int k = 0; k < kCount; ++k)
        rows[k] = load_whole<Stored<T>>(from + (i + k) * from_pitch + j);
      transpose_square(rows);
#pragma GCC unroll 16
      for (int k = 0; k < kCount; ++k)
        memcpy(static_cast<void*>(to + (j + k) * to_pitch + i), &rows[k], sizeof(rows[k]));
    }
  }
}

inline void transpose(const Matrices& from, void* to, const Host& host) {
  const int64_t element = element_bytes(from.dtype), size = from.rows * from.columns;
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(to), from.count * size * element);
  constexpr int64_t side = kTransposedSide;
  const int64_t down = larger(from.rows / side, 1), across = larger(from.columns / side, 1);
  const int64_t tiles = from.count * down * across;
  const int64_t threads =
      smaller(smaller(host.threads, tiles), 1 + from.count * size * element / kBytesPerThread);
  with_dtype(from.dtype, [&](auto dtype) {
    // Only the size of an element matters.
    using T = std::conditional_t<sizeof(typename decltype(dtype)::type) == 2, Float16,
                                 typename decltype(dtype)::type>;
    host.parallel(threads, [&](int64_t thread) {
      for (int64_t tile = tiles * thread / threads; tile < tiles * (thread + 1) / threads; ++tile) {
        const int64_t start = tile / (down * across) * size;
        const int64_t row = tile % down, column = tile / down % across;
        const int64_t i = row * side, j = column * side;
        transpose_tile(static_cast<const T*>(from.data) + start + i * from.columns + j,
                       from.columns, static_cast<T*>(to) + start + j * from.rows + i, from.rows,
                       row + 1 < down ? side : from.rows - i,
                       column + 1 < across ? side : from.columns - j);
      }
    });
  });
}

}  // namespace torchnorm::cpu
