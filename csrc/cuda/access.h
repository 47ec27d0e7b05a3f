// The GPU's view of one pack: the `at` of common/steps.h.
#pragma once

#include "common/steps.h"
#include "cuda/ring.h"

namespace torchnorm::cuda {

template <class T, bool kAligned, bool kMasks, class Pass>
struct Access {
  using V = Vector<T>;
  static constexpr uint32_t kAll = (1u << kLanes<T>)-1;

  const Pass& pass;
  const Job<Pass>& job;
  Slot slot;
  Stop stop;
  uint32_t valid;  // the live lanes that the mask, if any, leaves

  TN_KERNEL_INLINE V input() const { return widen_pack<T>(load_pack(slot.pack(0))); }
  TN_KERNEL_INLINE V grad_output() const { return widen_pack<T>(load_pack(slot.pack(1))); }
  TN_KERNEL_INLINE V residual() const {
    return widen_pack<T>(load_pack(Pass::kBackward ? slot.pack(2) : slot.streamed_pack()));
  }

  TN_KERNEL_INLINE V other_grad_output() const {
    return widen_pack<T>(load_pack(slot.pack(job.plan.tensors - 1)));
  }
  TN_KERNEL_INLINE V rounded(const V& v) const { return widen_pack<T>(narrow_pack<T>(v)); }

  // Writes grad_residual, and makes grad_output() give it for as long as the slot holds this pack.
  TN_KERNEL_INLINE void keep_gradient(const V& v) const {
    store(pass.grad_residual, v);
    keep_pack(slot.pack(1), narrow_pack<T>(v));
  }

  TN_KERNEL_INLINE void store(void* tensor, const V& v) const {
    Bits<T>* to = static_cast<Bits<T>*>(tensor) + stop.offset;
    const Pack pack = narrow_pack<T>(v);
    if (kAligned || (stop.live == kAll && stop.offset < job.whole_below))
      return store_pack(to, pack);
    const auto elements = bits_as<Lanes<Bits<T>, kLanes<T>>>(pack);
    TN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (stop.live >> i & 1) to[i] = elements.lane[i];
    }
  }

  TN_KERNEL_INLINE V counted(const V& v) const { return select(mask_from_bits<T>(valid), v, V{}); }
  TN_KERNEL_INLINE V unmasked(const V& v) const { return kMasks ? counted(v) : v; }

  TN_KERNEL_INLINE Mask<T> gates() const {
    const Gate<T> gate(stop);
    return mask_from_bits<T>(*slot.gates() >> gate.shift());
  }

  TN_KERNEL_INLINE void store_gates(const Mask<T>& closed) const {
    uint32_t bits = 0;
    TN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) bits |= uint32_t{closed.lane[i]} << i;
    const Gate<T> gate(stop);
    if (stop.live == kAll) {
      pass.gates[gate.byte] = bits;
    } else {
      // The pack's other lanes are another thread's.
      atomic_and(gate.word(pass), ~(stop.live << gate.shift()));
      atomic_or(gate.word(pass), (bits & stop.live) << gate.shift());
    }
  }
};

}  // namespace torchnorm::cuda
