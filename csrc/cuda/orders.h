// All that differs between the two Orders in which a block can walk a tile. They have the same
// members, which Planes explains.
#pragma once

#include "cuda/lanes.h"
#include "cuda/plan.h"

namespace torchnorm::cuda {

// One pack of a thread's walk.
struct Stop {
  int64_t offset;  // of its first lane, a multiple of the lanes
  uint32_t live;   // a bit for each lane inside the tile; 0 if there is nothing to do
  int run;         // counted from the tile's first
  int column;      // of its first lane in the run; negative if the pack starts before the run does
};

// Where a thread is among the others, and at its first stop.
struct Seat {
  int team, member;
  int run, column;
  int run_length;
};

template <int kWidth, bool kAligned>
struct Planes {
  // Whether a thread adds up its lanes before it hands them in.
  static constexpr bool kOneTerm = true;

  static TN_KERNEL_INLINE int teams(int channels) { return channels; }

  // From the tile's first element to the team's.
  static TN_KERNEL_INLINE int64_t team_offset(const Shape& shape, int team) {
    return team * shape.inner;
  }

  // What one row adds to a run.
  static TN_KERNEL_INLINE int row_length(const Coverage&, const Tile& tile) { return tile.length; }

  // How many of its team's aligned `packs` a thread goes by, if it starts at `column`. The last
  // piece of a row may be shorter than the others.
  static TN_KERNEL_INLINE int trimmed(const Coverage& coverage, int packs, int, int run_length) {
    return packs - (coverage.run_packs - run_length / kWidth);
  }

  // The live lanes that are inside the mask, whose `flags` start with the run's.
  static TN_KERNEL_INLINE uint32_t unmasked(const bool* flags, const Stop& stop) {
    uint32_t bits = 0;
    TN_UNROLL
    for (int i = 0; i < kWidth; ++i) bits |= ((stop.live >> i & 1) && flags[stop.column + i]) << i;
    return bits;
  }

  // Calls f(lane, channel of the tile, index of its term) for each lane that belongs to a channel.
  template <class F>
  static TN_KERNEL_INLINE void for_each_lane(const Coverage&, const Seat& seat, F&& f) {
    TN_UNROLL
    for (int i = 0; i < kWidth; ++i) f(i, seat.team, seat.member);
  }
};

template <int kWidth, bool kAligned>
struct Columns {
  static constexpr bool kOneTerm = false;

  static TN_KERNEL_INLINE int teams(int) { return 1; }
  static TN_KERNEL_INLINE int64_t team_offset(const Shape&, int) { return 0; }

  static TN_KERNEL_INLINE int row_length(const Coverage& coverage, const Tile& tile) {
    return static_cast<int>(tile.channels) * coverage.inner;
  }

  // The last slab may be narrower than the others.
  static TN_KERNEL_INLINE int trimmed(const Coverage&, int packs, int column, int run_length) {
    return column >= run_length ? 0 : packs;
  }

  // Under a mask, a run is one position.
  static TN_KERNEL_INLINE uint32_t unmasked(const bool* flags, const Stop& stop) {
    return *flags ? stop.live : 0;
  }

  template <class F>
  static TN_KERNEL_INLINE void for_each_lane(const Coverage& coverage, const Seat& seat, F&& f) {
    const int inner = coverage.inner, column = seat.column;
    if (kAligned && column >= seat.run_length) return;
    if (kAligned && inner == 1 && coverage.fold == 1) {
      TN_UNROLL
      for (int i = 0; i < kWidth; ++i) f(i, column + i, seat.run);
      return;
    }
    const int planes = coverage.inner.divide(larger(column, 0));
    const int folds = coverage.channels.divide(planes);
    int along = larger(column, 0) - planes * inner;
    int channel = planes - folds * coverage.channels;
    int row = seat.run * coverage.fold + folds;
    TN_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (!kAligned && (column + i < 0 || column + i >= seat.run_length)) continue;
      f(i, channel, row * inner + along);
      const bool next_plane = ++along == inner;
      along = next_plane ? 0 : along;
      const bool next_row = (channel += next_plane) == coverage.channels;
      channel = next_row ? 0 : channel;
      row += next_row;
    }
  }
};

}  // namespace torchnorm::cuda
