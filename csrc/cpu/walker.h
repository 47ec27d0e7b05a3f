// What the two ways of walking a tile, runs.h and columns.h, have in common.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>

#include "cpu/access.h"
#include "cpu/plan.h"

namespace torchnorm::cpu {

// How many terms a float32 sum takes before it is added to a sum of the next level.
inline constexpr int kSumDepth = 32;

// Whether the activation's formula is long, and its derivative therefore worth keeping.
constexpr bool is_costly(Curve curve) {
  return Activation{curve}.smooth() && curve != Curve::kHardswish;
}

// How many vectors a step takes at once; see pair.h. With AVX2 on Zen 3, SiLU is 20% faster on
// four than on one, and 10% on two. With AVX-512 on Zen 5 it alone gains. More take longer to
// compile, so rarer cases get fewer.
template <class T, Epilogue E>
inline constexpr int kAppliedAtOnce = [] {
  if (kVectorBytes < 32 || kGeneral<E> || std::is_same_v<T, double>) return 1;
  if (E == only(Curve::kSilu)) return std::is_same_v<T, Float16> ? 2 : 4;
  return kVectorBytes == 32 && !is_costly(kOnlyCurve<E>) && std::is_same_v<T, BFloat16> ? 2 : 1;
}();

// A short formula needs several too, to hide the latency of its sums.
template <class T, Epilogue E, class Pass>
inline constexpr int kReducedAtOnce = [] {
  if (Pass::kBackward) return kGeneral<E> || kOnlySmooth<E> ? kAppliedAtOnce<T, E> : 2;
  return kVectorBytes == 32 && !kGeneral<E> ? 4 : 2;
}();

// Uninitialised memory that is reused from tile to tile.
template <class S>
class Scratch {
 public:
  S* reserve(int64_t count) {
    if (count > capacity_) {
      data_.reset(new S[count]);
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<S[]> data_;
  int64_t capacity_ = 0;
};

// The sums of each vector in a Pair, added up.
template <class S, class Paired>
S fold_sums(const Paired& paired) {
  S sums;
  for_each_sum([](auto& sum, const auto& pair) { sum = folded(pair); }, sums, paired);
  return sums;
}

// What a walker needs for itself.
template <class A>
struct WalkerMemory {
  Scratch<Vector<A>> table;
  Scratch<SlopeSums<Vector<A>>> sums;
  Scratch<double> totals;

  // `count` sums of either kind, which wait to be added to the totals.
  template <class S>
  S* pending(int64_t count) {
    return new (sums.reserve(count)) S[count];
  }
};

// An array for each coefficient, by channel or by column. A vector may be read or written at any
// index in use.
template <class A>
struct Table {
  static constexpr int kArrays = sizeof(ExtendedCoefficients<A>) / sizeof(A);
  A* data;
  int64_t pitch;

  static Table in(Scratch<Vector<A>>& scratch, int64_t size) {
    const int64_t vectors = (ceil_div(size, kLanes<A>) + 1) | 1;  // odd, to spread over cache sets
    Vector<A>* memory = scratch.reserve(kArrays * vectors);
    // A stray subnormal in an unused lane would slow the arithmetic down.
    for (int array = 0; array < kArrays; ++array)
      memory[array * vectors + size / kLanes<A>] = Vector<A>{};
    return {reinterpret_cast<A*>(memory), vectors * kLanes<A>};
  }

  A* array(int index) const { return data + index * pitch; }
  A& centre(int64_t i) const { return array(0)[i]; }
  A& unit(int64_t i) const { return array(1)[i]; }

  // f(array) gives each member.
  template <Epilogue E, class F>
  auto gather(F&& f) const {
    CoefficientsFor<E, decltype(f(data))> c;
    int index = 0;
    for_each_coefficient([&](auto& member) { member = f(array(index++)); }, c);
    return c;
  }

  template <Epilogue E, int kCount = 1>
  auto spread(int64_t i) const {
    return gather<E>([&](const A* array) {
      return in_pairs<kCount>([&](int) { return splat<Vector<A>>(array[i]); });
    });
  }

  Coefficients<A> get(int64_t i) const {
    return gather<Epilogue::kNone>([&](const A* array) { return array[i]; });
  }

  template <class C>
  void set(int64_t i, const C& c) const {
    int index = 0;
    for_each_coefficient([&](A member) { array(index++)[i] = member; }, c);
  }
};

// Calls f(index) for each array of a Table that common/steps.h reads, to reduce or else to apply.
template <Epilogue E, class Pass, class F>
void for_each_array_read(bool reducing, F&& f) {
  const bool backward = Pass::kBackward, applying = !reducing;
  const bool argument = backward ? E != Epilogue::kNone : applying;  // of the activation
  ExtendedCoefficients<bool> read;
  read.centre = true;
  read.unit = backward || reducing;
  read.scale = argument || applying;
  read.shift = argument;
  read.slope = read.offset = backward && applying;
  read.leak = kHasSlopes<E>;
  read.residual_centre = read.residual_scale = kNormalisesResidual<E> && !backward;
  uint32_t arrays = 0, bit = 1;
  for_each_coefficient([&](bool is_read) { arrays |= is_read * std::exchange(bit, bit << 1); },
                       read);
  for (; arrays; arrays &= arrays - 1) f(std::countr_zero(arrays));
}

// f(i) must not depend on what another i writes.
template <class F>
void for_each_index(int64_t begin, int64_t end, F&& f) {
#pragma GCC ivdep
  for (int64_t i = begin; i < end; ++i) f(i);
}

// Writes `length` copies of each of `count` values, and up to a vector past the last.
template <class A, class S>
void write_runs(A* to, const S* values, int64_t count, int64_t length) {
  if (length == 1) return for_each_index(0, count, [&](int64_t i) { to[i] = values[i]; });
  for (int64_t i = 0; i < count; ++i) {
    const Vector<A> copies = splat<Vector<A>>(static_cast<A>(values[i]));
    for (int64_t j = 0; j < length; j += kLanes<A>)
      memcpy(to + i * length + j, &copies, sizeof(copies));
  }
}

// Adds `count` values after the first `period`, which start over, and up to a vector more.
template <class A>
void repeat(A* values, int64_t period, int64_t count) {
  for (int64_t done = period; done < period + count; done *= 2) {
    const int64_t more = smaller(done, period + count - done);
    for (int64_t i = 0; i < more; i += kLanes<A>) {
      const auto copied = load_whole<Vector<A>>(values + i);
      memcpy(values + done + i, &copied, sizeof(copied));
    }
  }
}

// Calls add(i, sums) for each of `count` runs of `length` columns. `Run` is the type of the sums.
template <class Run, class Arrays, class F>
void sum_runs(const Arrays columns, int64_t count, int64_t length, F&& add) {
  if (length == 1) {
    return for_each_index(0, count, [&](int64_t i) {
      Run run;
      for_each_sum([&](double& sum, auto* column) { sum = column[i]; }, run, columns);
      add(i, run);
    });
  }
  for (int64_t i = 0, j = 0; i < count; ++i) {
    Run run{};
    for (const int64_t end = j + length; j < end; ++j)
      for_each_sum([&](double& sum, auto* column) { sum += column[j]; }, run, columns);
    add(i, run);
  }
}

// An array for each sum that the epilogue has, with room to write a vector at any index in use.
template <Epilogue E, class Pass>
SlopeSums<double*> zeroed_sums(Scratch<double>& scratch, int64_t size) {
  constexpr int kArrays = sizeof(SumsFor<E, Pass, double>) / sizeof(double);
  const int64_t pitch = size + kLanes<float>;
  double* memory = scratch.reserve(kArrays * pitch);
  std::fill_n(memory, kArrays * pitch, 0.0);
  return {{memory, memory + pitch}, kArrays > 2 ? memory + 2 * pitch : nullptr};
}

// The same arrays, from their `first` entry on.
template <class S>
SlopeSums<S*> from_entry(SlopeSums<S*> arrays, int64_t first) {
  for_each_sum([&](S*& array) { array += array ? first : 0; }, arrays);
  return arrays;
}

template <class T, class Pass>
bool outputs_aligned(const Pass& pass) {
  const auto aligned = [&](const void* tensor) {
    return reinterpret_cast<uintptr_t>(tensor) % sizeof(Stored<T>) == 0;
  };
  if constexpr (Pass::kBackward) {
    return aligned(pass.grad_input) && aligned(pass.grad_residual);
  } else {
    return aligned(pass.output);
  }
}

// Calls f(first, count) for chunks of `rows` rows. After a reduction they go from the last to the
// first, so that applying starts on what is still in the cache.
template <class Pass, class F>
void for_each_chunk(const Pass& pass, int64_t rows, int64_t row_bytes, F&& f) {
  const bool whole = !pass.reduces() || rows * row_bytes <= kChunkBytes;
  const int64_t chunk = whole ? rows : larger(kChunkBytes / row_bytes, 1);
  for (int64_t end = rows; end > 0; end -= chunk) f(larger(end - chunk, 0), smaller(chunk, end));
}

}  // namespace torchnorm::cpu
