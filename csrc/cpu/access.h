// The CPU's view of one vector of elements: the `at` of common/steps.h.
#pragma once

#include <atomic>

#include "common/steps.h"
#include "cpu/pair.h"

namespace torchnorm::cpu {

inline constexpr int kLineBytes = 64;

// Consecutive elements that one thread writes in rising order, and how it goes about them.
struct Stretch {
  int64_t begin, end;
  int64_t ahead;  // the distance at which to prefetch what the reduction reads
  bool streams;
  int64_t next = ahead;  // and the other tensors
  int64_t in_tile = 0;   // how many of the tile's elements come before it
};

// A backward pass that works out a smooth activation's derivative only once. Reducing leaves the
// gradient before the activation in `kept`, and applying with no epilogue takes it from there.
struct Keeping : Backward {
  float* kept;  // for each of the tile's elements, and a vector more; or null
};

// A backward pass with gates and fixed statistics, as a frozen layer's is. Applying it takes only
// the gates, the output's gradient and the scale.
struct Gating : Backward {};

// Writes into a copy of the pass what its type implies, so that the compiler knows it.
template <class Pass>
void spell_out([[maybe_unused]] Pass& pass) {
  if constexpr (std::is_same_v<Pass, Gating>) {
    if (!pass.gates) __builtin_unreachable();
    pass.batch_statistics = false;
  }
}

// Gates are in the tensor's order, so a byte at either end of a stretch may be another thread's
// too.
[[gnu::noinline]] inline void store_shared_gates(uint8_t* gates, int64_t offset, int count,
                                                 uint32_t bits) {
  uint32_t owned = ((1u << count) - 1) << offset % 8;
  bits = bits << offset % 8 & owned;
  for (uint8_t* byte = gates + offset / 8; owned; ++byte, owned >>= 8, bits >>= 8) {
    std::atomic_ref<uint8_t> shared(*byte);
    shared.fetch_and(~owned, std::memory_order_relaxed);
    shared.fetch_or(bits, std::memory_order_relaxed);
  }
}

// kWhole: all lanes are inside the tile, else the first `count` are.
template <class T, Epilogue E, class Pass, bool kWhole>
struct Access {
  using V = Vector<T>;
  static constexpr bool kStoresTwo = kNarrowsTwo && std::is_same_v<T, BFloat16>;
  const Pass& pass;
  const Stretch& stretch;
  int64_t offset;
  int count;
  uint32_t valid;          // the mask's bit for each lane, if there is a mask
  int64_t in_tile = 0;     // how many of the tile's elements come before it
  bool prefetches = true;  // else a neighbour in the same cache line does
  bool aligned = false;    // whether the offset is known to be a multiple of the vector

  V input() const { return load(pass.input); }
  V residual() const {
    prefetch_from<3>(pass.residual, stretch.next);
    return load(pass.residual);
  }
  V grad_output() const {
    if constexpr (kTakesKept) return load_whole<V>(kept());
    return load(pass.grad_output);
  }
  V other_grad_output() const {
    prefetch_from<3>(pass.other_grad_output, stretch.next);
    return load(pass.other_grad_output);
  }

  V rounded(V v) const { return widen_vector<T>(narrow_vector<T>(v)); }

  // Hands on the gradient before the activation, where applying takes it from the reduction.
  void keep(V g) const {
    if constexpr (E == Epilogue::kTwoGradients) {
      store(pass.grad_residual, g);
    } else if constexpr (std::is_same_v<Pass, Keeping>) {
      if (!pass.kept) return;
      if (!kWhole) return store_first(kept(), g, count);
      memcpy(kept(), &g, sizeof(g));
    }
  }

  void store(void* tensor, V v) const {
    T* to = static_cast<T*>(tensor) + offset;
    const Stored<T> stored = narrow_vector<T>(v);
    if constexpr (!kWhole) {
      store_first(to, stored, count);
    } else if (stretch.streams) {
      store_streaming(to, stored);
    } else {
      prefetch_from<3>(tensor, stretch.next);
      memcpy(static_cast<void*>(to), &stored, sizeof(stored));
    }
  }

  // This vector and the next, for kNarrowsTwo.
  void store_two(void* tensor, const Pair<V>& v) const {
    T* to = static_cast<T*>(tensor) + offset;
    const auto stored = narrow_two(T{}, v.low, v.high);
    if (stretch.streams) {
      const auto halves = bits_as<Pair<Stored<T>>>(stored);
      store_streaming(to, halves.low);
      store_streaming(to + kLanes<T>, halves.high);
    } else {
      prefetch_from<3>(tensor, stretch.next);
      memcpy(static_cast<void*>(to), &stored, sizeof(stored));
    }
  }

  V unmasked(V v) const {
    return kGeneral<E> && pass.mask ? select(mask_from_bits<T>(valid), v, V{}) : v;
  }

  V counted(V v) const { return unmasked(kWhole ? v : select(lane_numbers<T>() < count, v, V{})); }

  Mask<T> gates() const {
    return mask_from_bits<T>(load_whole<uint32_t>(pass.gates + (offset >> 3)) >> gates_before());
  }

  void store_gates(Mask<T> closed) const {
    const uint32_t bits = bits_from_mask<T>(closed);
    uint8_t* byte = pass.gates + (offset >> 3);
    const int skip = gates_before();
    if (kWhole && kLanes<T> >= 8 && skip == 0) {
      memcpy(byte, &bits, kLanes<T> / 8);
    } else if (offset - skip >= stretch.begin && offset - skip + 32 <= stretch.end) {
      // The bits past this vector's are overwritten, and get their values later.
      const uint32_t word = bits << skip | (*byte & ((1u << skip) - 1));
      memcpy(byte, &word, sizeof(word));
    } else {
      store_shared_gates(pass.gates, offset, count, bits);
    }
  }

  template <int kLocality>
  void prefetch() const {
    // Reading from memory is left to the reduction then, whose long formula hides the wait.
    if (kTakesKept) return;
    if (!std::is_same_v<Pass, Gating>) prefetch_from<kLocality>(pass.input, stretch.ahead);
    if constexpr (Pass::kBackward) prefetch_from<kLocality>(pass.grad_output, stretch.ahead);
  }

 private:
  static constexpr bool kTakesKept = std::is_same_v<Pass, Keeping> && E == Epilogue::kNone;

  // In the byte that holds the first of this vector's.
  int gates_before() const { return aligned && kLanes<T> >= 8 ? 0 : offset & 7; }

  auto* kept() const {
    if constexpr (std::is_same_v<Pass, Keeping>) return pass.kept + in_tile;
  }

  V load(const void* tensor) const {
    const T* from = static_cast<const T*>(tensor) + offset;
    if constexpr (kWhole) return widen_vector<T>(load_whole<Stored<T>>(from));
    const bool slack = offset + kLanes<T> <= pass.shape.elements();
    return widen_vector<T>(load_first<Stored<T>>(from, count, slack));
  }

  // The address may lie outside the tensor, which a prefetch allows and a pointer does not.
  template <int kLocality>
  void prefetch_from(const void* tensor, int64_t distance) const {
    if (!prefetches) return;
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor) + (offset + distance) * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
    asm volatile("");  // or gcc finds that the callers have no effect, and drops the calls
  }
};

// The view of a Pair of whole vectors.
template <class At>
struct PairAccess {
  using V = Pair<typename At::V>;
  static constexpr bool kStoresTwo = false;
  At low, high;

  V input() const { return {low.input(), high.input()}; }
  V residual() const { return {low.residual(), high.residual()}; }
  V grad_output() const { return {low.grad_output(), high.grad_output()}; }
  V other_grad_output() const { return {low.other_grad_output(), high.other_grad_output()}; }
  auto gates() const { return Pair<decltype(low.gates())>{low.gates(), high.gates()}; }
  V rounded(const V& v) const { return {low.rounded(v.low), high.rounded(v.high)}; }
  V unmasked(const V& v) const { return {low.unmasked(v.low), high.unmasked(v.high)}; }
  V counted(const V& v) const { return unmasked(v); }

  void keep(const V& g) const {
    low.keep(g.low);
    high.keep(g.high);
  }

  void store(void* tensor, const V& v) const {
    if constexpr (At::kStoresTwo) {
      low.store_two(tensor, v);
    } else {
      low.store(tensor, v.low);
      high.store(tensor, v.high);
    }
  }

  void store_gates(const auto& closed) const {
    low.store_gates(closed.low);
    high.store_gates(closed.high);
  }

  template <int kLocality>
  void prefetch() const {
    low.template prefetch<kLocality>();
    high.template prefetch<kLocality>();
  }
};

// The view of kCount vectors that follow each other, of which make(k) gives the k-th.
template <class T, int kCount, class F>
auto adjacent(F&& make) {
  return in_pairs<kCount, PairAccess>([&](int k) {
    auto at = make(k);
    at.prefetches = k * sizeof(Stored<T>) % kLineBytes == 0;
    return at;
  });
}

// The same view of a vector whose offset, if it is whole, is a multiple of its length.
template <class T, Epilogue E, class Pass, bool kWhole>
auto aligned(Access<T, E, Pass, kWhole> at) {
  at.aligned = kWhole;
  return at;
}

template <Epilogue E, class Pass, class At, class C, class S>
void reduce_at(const Pass& pass, const At& at, const C& c, S& sums) {
  at.template prefetch<3>();
  if constexpr (Pass::kBackward) {
    at.keep(reduce<E>(pass, at, c, sums));
  } else {
    reduce<E>(pass, at, c, sums);
  }
}

// Calls f(i, whole, count) for the vector at each i in [begin, end).
template <class T, class F>
void for_each_vector(int64_t begin, int64_t end, F&& f) {
  int64_t i = begin;
  for (const int64_t last = end - kLanes<T>; i <= last; i += kLanes<T>)
    f(i, std::true_type{}, kLanes<T>);
  if (i < end) f(i, std::false_type{}, static_cast<int>(end - i));
}

}  // namespace torchnorm::cpu
