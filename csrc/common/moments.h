// Means and variances that are accurate for any data, from one pass in float32.
//
// A tile sums u and u^2 for u = (x - centre) * unit, where the centre is the mean of a few samples.
// The sums then show whether that centre was near enough to the mean, and whether anything
// overflowed. If not, the tile is read again with a better centre or a smaller unit; ordinary data
// never is. Tiles merge in float64, in a fixed order.
#pragma once

#include "common/dtype.h"
#include "common/shape.h"

namespace torchnorm {

// The two sums of every reduction: of u and u^2 going forward, of g and g u going backward.
template <class V>
struct Sums {
  V first, second;
};

template <class V>
TN_KERNEL_INLINE Sums<V> merge(const Sums<V>& a, const Sums<V>& b) {
  return {a.first + b.first, a.second + b.second};
}

// PReLU's backward reduction has a third, which is the gradient of the channel's slope.
template <class V>
struct SlopeSums : Sums<V> {
  V third;
};

template <class V>
TN_KERNEL_INLINE SlopeSums<V> merge(const SlopeSums<V>& a, const SlopeSums<V>& b) {
  return {{a.first + b.first, a.second + b.second}, a.third + b.third};
}

// Calls f with the same member of each of the arguments, for every member that the first one has.
template <class F, class S, class... Others>
TN_KERNEL_INLINE void for_each_sum(F&& f, S& sums, Others&... others) {
  f(sums.first, others.first...);
  f(sums.second, others.second...);
  if constexpr (requires { sums.third; }) f(sums.third, others.third...);
}

// The variance is the biased one. Python sees these as rows of three float64.
struct Moments {
  double count, mean, variance;
};

TN_INLINE Moments merge(const Moments& a, const Moments& b) {
  if (a.count == 0) return b;
  if (b.count == 0) return a;
  const double count = a.count + b.count;
  const double share = b.count / count;
  const double gap = b.mean - a.mean;
  return {count, a.mean + gap * share,
          (a.variance + gap * share * gap) * (1 - share) + b.variance * share};
}

// Elements spread over a tile's first `group` channels, whose mean is a first centre for them.
struct Samples {
  static constexpr int kCount = 8;
  int64_t offsets[kCount];

  // Where the i-th one is, from the tile's first element and from its first position.
  struct Place {
    int64_t element, position;
  };

  static TN_INLINE Place place(const Shape& shape, const Tile& tile, int64_t group, unsigned i) {
    // A different order on each axis, so that the samples do not line up on a diagonal.
    const auto on_axis = [&](uint64_t size, unsigned step) -> int64_t {
      return size * (2 * (step * i % kCount) + 1) / (2 * kCount);
    };
    const int64_t row = on_axis(tile.rows, 1), along = on_axis(tile.length, 3);
    return {row * shape.row_length() + on_axis(group, 5) * shape.inner + along,
            row * shape.inner + along};
  }

  TN_INLINE Samples(const Shape& shape, const Tile& tile, int64_t group, const bool* mask) {
    bool valid[kCount];
    int64_t any_valid = -1;
    TN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Place at = place(shape, tile, group, i);
      offsets[i] = tile.offset(shape) + at.element;
      valid[i] = !mask || mask[tile.first_position(shape) + at.position];
      if (valid[i]) any_valid = offsets[i];
    }
    TN_UNROLL
    for (int i = 0; i < kCount; ++i) offsets[i] = valid[i] ? offsets[i] : any_valid;
  }

  // Of the channels that start `distance` elements further on. Exact for a constant, and finite for
  // finite data. Zero if the mask hides every sample.
  template <class T>
  TN_INLINE Wide<T> mean(const void* input, int64_t distance) const {
    if (offsets[0] < 0) return 0;
    const auto half = [&](int i) {
      return widen(static_cast<const T*>(input)[offsets[i] + distance]) / 2;
    };
    const auto quarter = [&](int i) { return (half(i) + half(i + 1)) / 2; };
    return (quarter(0) + quarter(2)) / 2 + (quarter(4) + quarter(6)) / 2;
  }
};

// One reading may overflow, and under a mask two more may be needed to find the centre.
inline constexpr int kMaxReadings = 4;

// Turns the sums of `count` values into `moments`. Returns false, having changed `centre` or
// `unit`, if another reading would be more accurate. It has no branches, so that a loop over it
// vectorises.
template <class A>
TN_INLINE bool settle_moments(const Sums<double>& sums, double count, A& centre, A& unit,
                              Moments& moments) {
  // Small enough that the squares of a tile of the largest finite values add up without overflow.
  constexpr A kSmallUnit = sizeof(A) == 4 ? 0x1p-76 : 0x1p-540;
  const bool scaled = unit != 1;
  const double restore = scaled ? 1.0 / kSmallUnit : 1.0;
  const double share = 1 / larger(count, 1.0);
  const double miss = sums.first * share;
  const double spread = sums.second * share - miss * miss;
  moments.count = count;
  moments.mean = centre + miss * restore;
  moments.variance = (spread < 0 ? 0 : spread) * restore * restore;

  // If the sums are not finite with the small unit either, neither is the data.
  const bool overflowed = !(sums.second <= DBL_MAX);
  // Within two deviations, cancellation multiplies the rounding errors by five at most.
  const A nearer = static_cast<A>(moments.mean);
  const bool too_far = !overflowed & (miss * miss > 4 * spread) & (nearer != centre);
  unit = overflowed ? kSmallUnit : unit;
  centre = too_far ? nearer : centre;
  return !(too_far | (overflowed & !scaled));
}

}  // namespace torchnorm
