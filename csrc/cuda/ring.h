// How a thread's packs get from global memory into shared memory, and how long they stay.
//
// Each thread has a ring of slots, which it fills with asynchronous copies. It reads no other
// thread's, so they need no barrier. Stop i uses slot i % held. Reducing goes from the last stop to
// the first, which leaves the first `held` in the ring. Applying goes the other way, and fetches
// the rest again, starting with what L2 saw last.
//
// The forward pass reads a residual only to apply it, so that is not held. It *streams* through a
// short ring of its own, in the memory where the reduction's terms were.
#pragma once

#include "common/steps.h"
#include "cuda/job.h"
#include "cuda/merge.h"
#include "cuda/walk.h"

namespace torchnorm::cuda {

// What an element is moved as.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;

// Where a pack's gates are. They take a byte, and are fetched by the word.
template <class T>
struct Gate {
  uint64_t byte;

  TN_KERNEL_INLINE explicit Gate(const Stop& stop)
      : byte(static_cast<uint64_t>(stop.offset) / kLanes<T>) {}
  TN_KERNEL_INLINE int shift() const { return byte % 4 * 8; }
  TN_KERNEL_INLINE uint32_t* word(const Call& call) const {
    return reinterpret_cast<uint32_t*>(call.gates) + byte / 4;
  }
};

// Holds a pack of the input. Going backward there follow, where they are read, packs of
// grad_output, the residual and the other grad_output; then the gates.
struct Slot {
  const Plan& plan;
  int address;   // of this thread's first pack in it
  int streamed;  // of its pack of the residual, going forward

  TN_KERNEL_INLINE Pack* streamed_pack() const { return at_shared_address<Pack>(streamed); }
  TN_KERNEL_INLINE Pack* pack(int tensor) const {
    return at_shared_address<Pack>(address + tensor * plan.tensor_bytes);
  }
  TN_KERNEL_INLINE uint32_t* gates() const {
    return at_shared_address<uint32_t>(address + plan.tensors * plan.tensor_bytes -
                                       thread_index() * (kPackBytes - 4));
  }
};

template <class T, bool kAligned, class Pass>
class Ring {
 public:
  static constexpr int kReducing = -1, kApplying = 1;  // the direction of each

  TN_KERNEL_INLINE Ring(const Pass& pass, const Job<Pass>& job, const Walk<T, kAligned>& walk)
      : pass_(pass), job_(job), plan_(job.plan), walk_(walk) {}

  TN_KERNEL_INLINE bool streams_residual() const {
    return !Pass::kBackward && plan_.residual_slots > 0;
  }
  TN_KERNEL_INLINE int ahead_of_applying() const {
    return streams_residual() ? plan_.residual_slots : plan_.ahead;
  }

  // Starts on the first stops of that direction, with a batch of copies for each.
  template <int kStep>
  TN_KERNEL_INLINE void start() const {
    Cursor<kStep> next(plan_, walk_, 0);
    const int ahead = kStep == kApplying ? ahead_of_applying() : plan_.ahead;
    TN_KEEP_ROLLED
    for (int i = 0; i < ahead; ++i) fetch<Epilogue::kEvery>(next, i);
  }

  // Calls f(slot, stop) for each stop with live lanes. Follows start(), or reducing if nothing
  // streams.
  template <Epilogue E, int kStep, class F>
  TN_KERNEL_INLINE void for_each(F&& f) const {
    const bool streams = kStreams<E, kStep> && streams_residual();
    const int ahead = streams ? plan_.residual_slots : plan_.ahead;
    const int lead = kStep == kApplying && job_.reduces && !streams ? plan_.held.value : ahead;
    Cursor<kStep> here(plan_, walk_, 0), next(plan_, walk_, lead);
    const auto visit = [&](int i) {
      wait_for_copies(ahead - 1);
      const Slot slot = here.slot(i);  // a residual's slot is the same `lead` stops apart
      const Stop stop = here.advance();
      if (stop.live) f(slot, stop);
    };
    // Where a step is short, the last ones are spared the fetching's instructions.
    constexpr bool kShort = kAligned && !kGeneral<E>;
    // Where registers are short, one cursor is moved to and fro instead of two being kept.
    constexpr bool kSeeks = E == Epilogue::kEvery;
    const int end = walk_.depth() + lead;
    int i = lead;
    TN_KEEP_ROLLED
    for (; i < (kShort ? walk_.depth() : end); ++i) {
      if constexpr (kSeeks) here.seek(i - lead);
      visit(i);
      if constexpr (kSeeks) here.seek(i);
      fetch<E, kShort>(kSeeks ? here : next, i);
    }
    TN_KEEP_ROLLED
    for (; kShort && i < end; ++i) {
      visit(i);
      end_copies();
    }
    wait_for_copies(0);
  }

 private:
  template <Epilogue E, int kStep>
  static constexpr bool kStreams = !Pass::kBackward && kStep == kApplying && kAdds<E>;

  // Goes through the stops and their slots, from the `skipped`-th in its direction.
  template <int kStep>
  struct Cursor {
    const Plan& plan;
    Walk<T, kAligned> walk;
    int first, last;  // the addresses of the ring's ends
    int address;      // of the slot

    TN_KERNEL_INLINE Cursor(const Plan& plan, const Walk<T, kAligned>& start, int skipped)
        : plan(plan),
          walk(start),
          first(opaque(shared_address(shared_memory()) + thread_index() * kPackBytes)),
          last(opaque(first + (plan.held - 1) * plan.slot_bytes)) {
      seek(skipped);
    }

    TN_KERNEL_INLINE void seek(int skipped) {
      const int stop = kStep > 0 ? skipped : larger(walk.depth() - 1 - skipped, 0);
      walk.seek(stop);
      address = first + (stop - plan.held.divide(stop) * plan.held) * plan.slot_bytes;
    }

    // At the i-th stop.
    TN_KERNEL_INLINE Slot slot(int i) const {
      const int turn = i & (plan.residual_slots - 1);
      return {plan, address, first + plan.shared.terms + turn * plan.slot_bytes};
    }

    TN_KERNEL_INLINE Stop advance() {
      const bool wraps = address == (kStep > 0 ? last : first);
      address = wraps ? (kStep > 0 ? first : last) : address + kStep * plan.slot_bytes;
      return walk.template next<kStep>();
    }
  };

  static TN_KERNEL_INLINE const Bits<T>* at(const void* tensor, const Stop& stop) {
    return static_cast<const Bits<T>*>(tensor) + stop.offset;
  }

  // One batch of copies, for the i-th stop in the cursor's direction. It is empty past the last
  // one, so that a wait can go by counting batches.
  template <Epilogue E, bool kKnownToExist = false, int kStep>
  TN_KERNEL_INLINE void fetch(Cursor<kStep>& cursor, int i) const {
    if (kKnownToExist || i < walk_.depth()) {
      const Slot slot = cursor.slot(i);
      const Stop stop = cursor.advance();
      if (stop.live)
        fill<E, kStep>(slot, stop, kStreams<E, kStep> && job_.reduces && i < plan_.held);
    }
    end_copies();
  }

  // `held`: the input's pack is still there from reducing.
  template <Epilogue E, int kStep>
  TN_KERNEL_INLINE void fill(const Slot& slot, const Stop& stop, bool held) const {
    const auto copy = [&](Pack* to, const void* tensor) {
      const Bits<T>* from = at(tensor, stop);
      if (kAligned || stop.offset < job_.whole_below) return start_copy(to, from);
      *to = bits_as<Pack>(Lanes<Bits<T>, kLanes<T>>::of(
          [&](int i) { return stop.live >> i & 1 ? from[i] : Bits<T>{}; }));
    };
    if constexpr (Pass::kBackward) {
      const bool kept = kStep == kApplying && E == Epilogue::kNone && job_.keeps_gradient;
      if (pass_.input) copy(slot.pack(0), pass_.input);
      copy(slot.pack(1), kept ? pass_.grad_residual : pass_.grad_output);
      if (kAddsGradients<E> && pass_.other_grad_output)
        copy(slot.pack(plan_.tensors - 1), pass_.other_grad_output);
      if (kAdds<E> && pass_.residual) copy(slot.pack(2), pass_.residual);
      if (kAdds<E> && pass_.gates) start_copy(slot.gates(), Gate<T>(stop).word(pass_));
    } else {
      if (!held) copy(slot.pack(0), pass_.input);
      if (kStreams<E, kStep> && pass_.residual) copy(slot.streamed_pack(), pass_.residual);
    }
  }

  const Pass& pass_;
  const Job<Pass>& job_;
  const Plan& plan_;
  const Walk<T, kAligned> walk_;
};

}  // namespace torchnorm::cuda
