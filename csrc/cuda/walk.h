// Which packs of a tile a thread visits, and which channel each of its lanes belongs to.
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

// With kAligned, every stop has all its lanes live, and the tensor has fewer than 2^32 packs.
template <class T, bool kAligned>
class Walk {
  static constexpr int kWidth = kLanes<T>;
  // Offsets count packs if they can, in 32 bits; else elements.
  using Offset = std::conditional_t<kAligned, uint32_t, int64_t>;
  static constexpr int kUnit = kAligned ? kWidth : 1;

 public:
  TN_KERNEL_INLINE Walk(const Shape& shape, const Coverage& coverage, const Tile& tile)
      : coverage_(coverage), strides_(kAligned ? coverage.in_packs : coverage.in_elements) {
    const int channels = tile.channels, rows = tile.rows;
    team_ = coverage.team.divide(thread_index());
    member_ = opaque(thread_index() - team_ * coverage.team);
    begin_ =
        static_cast<uint64_t>(tile.offset(shape) + (coverage.pinned ? team_ * shape.inner : 0)) /
        kUnit;
    const int row = coverage.pinned ? tile.length : channels * coverage.inner;
    length_ = coverage.fold * row;
    runs_ = coverage.fold.divide(rows + coverage.fold - 1);
    last_length_ = (rows - (runs_ - 1) * coverage.fold) * row;
    seek(0);

    int packs = team_ < (coverage.pinned ? channels : 1) ? runs_ * coverage.run_packs : 0;
    // The last piece of a row, and the last slab, may be shorter than the others.
    if (kAligned && coverage.pinned) packs -= coverage.run_packs - length_ / kWidth;
    if (kAligned && !coverage.pinned && pack_ * kWidth >= length_) packs = 0;
    depth_ = packs > member_ ? coverage.team.divide(packs - member_ - 1) + 1 : 0;
    works_ = team_ < (coverage.pinned ? channels : 1);
  }

  // The number of stops.
  TN_KERNEL_INLINE int depth() const { return depth_; }

  TN_KERNEL_INLINE void seek(int stop) {
    const int index = member_ + stop * coverage_.team;
    run_ = coverage_.run_packs.divide(index);
    pack_ = index - run_ * coverage_.run_packs;
    offset_ = begin_ + run_ * static_cast<Offset>(strides_.run) + pack_ * (kWidth / kUnit);
  }

  // Returns this stop, and moves to the one after it, or with kStep = -1 to the one before.
  template <int kStep>
  TN_KERNEL_INLINE Stop next() {
    const Stop stop = here();
    run_ += kStep * coverage_.run_step;
    pack_ += kStep * coverage_.pack_step;
    offset_ += static_cast<Offset>(kStep * strides_.step);
    if (kStep > 0 ? pack_ >= coverage_.run_packs : pack_ < 0) {
      run_ += kStep;
      pack_ -= kStep * coverage_.run_packs;
      offset_ += static_cast<Offset>(kStep * strides_.wrap);
    }
    return stop;
  }

  // The mask's bit for each live lane.
  TN_KERNEL_INLINE uint32_t valid(const Call& call, const Tile& tile, const Stop& stop) const {
    const bool* flags = call.mask + tile.first_position(call.shape) + stop.run * call.shape.inner;
    if (!coverage_.pinned) return *flags ? stop.live : 0;  // a run is one position
    uint32_t bits = 0;
    TN_UNROLL
    for (int i = 0; i < kWidth; ++i) bits |= ((stop.live >> i & 1) && flags[stop.column + i]) << i;
    return bits;
  }

  // At the first stop: calls f(lane, channel of the tile, index of its term) for each lane that
  // belongs to a channel. A pinned thread's lanes share one term.
  template <class F>
  TN_KERNEL_INLINE void for_each_lane(F&& f) const {
    if (!works_) return;
    if (coverage_.pinned) {
      TN_UNROLL
      for (int i = 0; i < kWidth; ++i) f(i, team_, member_);
      return;
    }
    const int inner = coverage_.inner, column = here().column;
    if (kAligned && column >= length_) return;
    if (kAligned && inner == 1 && coverage_.fold == 1) {
      TN_UNROLL
      for (int i = 0; i < kWidth; ++i) f(i, column + i, run_);
      return;
    }
    const int planes = coverage_.inner.divide(larger(column, 0));
    const int folds = coverage_.channels.divide(planes);
    int along = larger(column, 0) - planes * inner;
    int channel = planes - folds * coverage_.channels;
    int row = run_ * coverage_.fold + folds;
    TN_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (!kAligned && (column + i < 0 || column + i >= length_)) continue;
      f(i, channel, row * inner + along);
      const bool next_plane = ++along == inner;
      along = next_plane ? 0 : along;
      const bool next_row = (channel += next_plane) == coverage_.channels;
      channel = next_row ? 0 : channel;
      row += next_row;
    }
  }

 private:
  TN_KERNEL_INLINE Stop here() const {
    if constexpr (kAligned)
      return {int64_t{offset_} * kWidth, (1u << kWidth) - 1, run_, pack_ * kWidth};
    const int lead = static_cast<int>(offset_) & (kWidth - 1), column = pack_ * kWidth - lead;
    const int length = run_ == runs_ - 1 ? last_length_ : length_;
    const int low = larger(-column, 0), high = smaller(length - column, kWidth);
    return {offset_ - lead, high > low ? (1u << high) - (1u << low) : 0, run_, column};
  }

  const Coverage& coverage_;
  const Strides& strides_;
  Offset begin_, offset_;
  int team_, member_, length_, last_length_, runs_, depth_, run_, pack_;
  bool works_;
};

}  // namespace torchnorm::cuda
