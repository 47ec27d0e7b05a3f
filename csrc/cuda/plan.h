// A launch plan, as the planner in plan/ hands it to the kernel. docs/architecture.md has the
// words.
#pragma once

#include <bit>

#include "common/backend.h"
#include "cuda/launch.h"

namespace torchnorm::cuda {

// Divides numbers below 2^31 with a multiplication; a GPU has no instruction for division.
struct Divisor {
  int value = 1, shift = 0;
  uint32_t multiplier = 1;

  Divisor() = default;
  Divisor(int64_t by)
      : value(smaller(by, INT32_MAX)),
        shift(std::bit_width(static_cast<uint32_t>(value - 1))),
        multiplier((((uint64_t{1} << shift) - value) << 32) / value + 1) {}

  TN_INLINE operator int() const { return value; }
  TN_INLINE int divide(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
};

// From a run to the next, from one of a thread's packs to its next, and what is skipped besides
// when that passes the end of a run.
struct Strides {
  int64_t run, step, wrap;
};

// The way through a tile. orders.h has each one's side in the kernel, plan/coverage.h in the plan.
enum class Order : bool {
  // A run is all the tile's channels in `fold` rows. The block is one team, which takes whole runs,
  // so each thread stays in one column of packs.
  kColumns,
  // A run is one channel's plane in one row. Each channel has a team, and all its lanes.
  kPlanes,
};

// How a block's threads cover a tile. They move aligned packs whatever the shape; a pack at either
// end of a run may have lanes outside it. A thread's lanes keep their channels from pack to pack.
struct Coverage {
  int threads;
  Order order;
  bool aligned;  // every run is made of whole packs
  Divisor team;  // the threads that go through the same runs, taking their packs in turn
  Divisor fold, run_packs;
  Divisor inner, channels;  // of a slab; only for kColumns
  // The sums that the threads hand in for each channel.
  int terms;

  int run_step, pack_step;  // from one of a thread's packs to its next
  Strides in_elements, in_packs;

  // Channels start in different banks, and so do those that neighbouring threads hand in.
  TN_INLINE int first_term(int channel, int lanes) const {
    return channel * (terms | 1) + static_cast<unsigned>(channel) / lanes;
  }
};

// The rows of the per-channel values that staging.h keeps, each with a double for every channel.
// Moments take three rows.
enum class Staged : int {
  kWeight,
  kBias,
  kStatistics,                 // going backward
  kRunningMean = kStatistics,  // going forward
  kRunningVariance,
  kRunningOffset,
  kSlopes,          // from here on only in an extended plan
  kResidualWeight,  // from here on only going forward
  kResidualBias,
  kResidualStatistics,
  kEnd = kResidualStatistics + 3,
};

// The members that ExtendedCoefficients adds.
template <class A>
struct Extension {
  A leak, residual_centre, residual_scale;
};

// Offsets into a block's shared memory, which starts with the slots.
struct SharedLayout {
  int partials, totals, coefficients, extensions, terms, slope_terms, count, staged, bytes;
};

struct Plan {
  Strategy strategy;
  Tiling tiling;
  Coverage coverage;
  Divisor slabs, parts, group;  // as in the tiling and the shape
  int groups;                   // sets in a sample
  uint32_t tiles;
  int64_t sets, blocks;
  int depth;  // packs of each tensor per thread and tile, at most
  // A thread fetches into a ring of `held` slots, with `ahead` of them under way. A slot has a pack
  // of each of the `tensors`, then the gates.
  Divisor held;
  int ahead, tensors, slot_bytes;
  int tensor_bytes;  // of a slot, for all the threads
  // A forward pass's residual goes through a ring of its own: a power of two, or 0 if there is
  // none.
  int residual_slots;
  // The parts of a slab each merge a share of its sets and pass them on. Else each merges them all.
  bool relayed;
  bool finalises_apart;  // two passes have a launch between them for that
  bool extended;         // there is room for what only PReLU and a normalised residual need
  SharedLayout shared;
};

}  // namespace torchnorm::cuda
