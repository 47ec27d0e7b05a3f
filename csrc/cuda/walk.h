// Which packs of a tile a thread visits, and which channel each of its lanes belongs to.
#pragma once

#include "cuda/orders.h"

namespace torchnorm::cuda {

// With kAligned, every stop has all its lanes live, and the tensor has fewer than 2^32 packs.
template <class T, bool kAligned>
class Walk {
  static constexpr int kWidth = kLanes<T>;
  // Offsets count packs if they can, in 32 bits; else elements.
  using Offset = std::conditional_t<kAligned, uint32_t, int64_t>;
  static constexpr int kUnit = kAligned ? kWidth : 1;

  // One kernel serves both orders.
  template <class F>
  TN_KERNEL_INLINE auto in_order(F&& f) const {
    if (coverage_.order == Order::kColumns) return f(Columns<kWidth, kAligned>{});
    return f(Planes<kWidth, kAligned>{});
  }

 public:
  TN_KERNEL_INLINE Walk(const Shape& shape, const Coverage& coverage, const Tile& tile)
      : coverage_(coverage), strides_(kAligned ? coverage.in_packs : coverage.in_elements) {
    const int channels = tile.channels, rows = tile.rows;
    team_ = coverage.team.divide(thread_index());
    member_ = opaque(thread_index() - team_ * coverage.team);
    const int64_t skipped = in_order([&](auto order) { return order.team_offset(shape, team_); });
    begin_ = static_cast<uint64_t>(tile.offset(shape) + skipped) / kUnit;
    const int row = in_order([&](auto order) { return order.row_length(coverage, tile); });
    length_ = coverage.fold * row;
    runs_ = coverage.fold.divide(rows + coverage.fold - 1);
    last_length_ = (rows - (runs_ - 1) * coverage.fold) * row;
    seek(0);

    works_ = team_ < in_order([&](auto order) { return order.teams(channels); });
    int packs = works_ ? runs_ * coverage.run_packs : 0;
    if constexpr (kAligned) {
      packs = in_order(
          [&](auto order) { return order.trimmed(coverage, packs, pack_ * kWidth, length_); });
    }
    depth_ = packs > member_ ? coverage.team.divide(packs - member_ - 1) + 1 : 0;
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
    return in_order([&](auto order) { return order.unmasked(flags, stop); });
  }

  // At the first stop: calls f(lane, channel of the tile, index of its term) for each lane that
  // belongs to a channel.
  template <class F>
  TN_KERNEL_INLINE void for_each_lane(F&& f) const {
    if (!works_) return;
    in_order([&](auto order) {
      order.for_each_lane(coverage_, Seat{team_, member_, run_, here().column, length_}, f);
    });
  }

  TN_KERNEL_INLINE bool lanes_share_a_term() const {
    return in_order([](auto order) { return order.kOneTerm; });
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
