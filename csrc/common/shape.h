// How every layer sees its tensor, and how the work on it is cut into tiles.
#pragma once

#include <compare>

#include "common/portable.h"

namespace torchnorm {

// A dense tensor as (samples, outer, channels, inner).
//
// A *position* is one (outer, inner) pair, and a *row* is one value of outer. A *set* is what
// shares a mean and a variance: `group` adjacent channels of one sample, at every position.
// BatchNorm has one sample and groups of one channel.
struct Shape {
  int64_t samples = 1, outer = 1, channels = 1, inner = 1, group = 1;

  auto operator<=>(const Shape&) const = default;

  TN_INLINE int64_t positions() const { return outer * inner; }
  TN_INLINE int64_t row_length() const { return channels * inner; }
  TN_INLINE int64_t elements() const { return samples * outer * row_length(); }
  TN_INLINE int64_t sets() const { return samples * channels / group; }
  TN_INLINE bool set_per_channel() const { return samples == 1 && group == 1; }

  TN_INLINE int64_t set(int64_t sample, int64_t channel) const {
    const int64_t index = sample * channels + channel;
    return group == 1 ? index : index / group;
  }

  TN_INLINE int64_t offset(int64_t sample, int64_t row, int64_t channel) const {
    return ((sample * outer + row) * channels + channel) * inner;
  }
};

// Adjacent channels of one sample, at whole rows or at a piece of one row.
struct Tile {
  int64_t sample, channel, channels;
  int64_t row, rows;
  int64_t start, length;  // along inner

  TN_INLINE int64_t positions() const { return rows * length; }
  TN_INLINE bool leads() const { return row == 0 && start == 0; }

  TN_INLINE int64_t offset(const Shape& shape) const {
    return shape.offset(sample, row, channel) + start;
  }

  // The index in the mask of the first position; the others follow it without a gap.
  TN_INLINE int64_t first_position(const Shape& shape) const {
    return (sample * shape.outer + row) * shape.inner + start;
  }
};

// A *slab* is a range of channels of one sample. Each slab is cut into `parts` tiles.
struct Tiling {
  int64_t slab_channels = 1, slabs_per_sample = 1, slabs = 1;
  int64_t part_rows = 1, pieces_per_row = 1, piece_length = 1, parts = 1;

  TN_INLINE int64_t tiles() const { return slabs * parts; }

  TN_INLINE Tile tile(const Shape& shape, int64_t slab, int64_t part) const {
    const int64_t sample = shape.samples == 1 ? 0 : slab / slabs_per_sample;
    const int64_t channel = (slab - sample * slabs_per_sample) * slab_channels;
    const int64_t band = pieces_per_row == 1 ? part : part / pieces_per_row;
    const int64_t row = band * part_rows;
    const int64_t start = (part - band * pieces_per_row) * piece_length;
    return {sample,
            channel,
            smaller(slab_channels, shape.channels - channel),
            row,
            smaller(part_rows, shape.outer - row),
            start,
            smaller(piece_length, shape.inner - start)};
  }
};

// Cuts slabs into at most `parts` tiles. Bands of rows are multiples of `row_multiple`. Rows are
// cut, at multiples of `piece_multiple`, only if that is not zero.
inline Tiling make_tiling(const Shape& shape, int64_t slab_channels, int64_t parts,
                          int64_t row_multiple, int64_t piece_multiple) {
  Tiling tiling;
  tiling.slab_channels = slab_channels;
  tiling.slabs_per_sample = ceil_div(shape.channels, slab_channels);
  tiling.slabs = shape.samples * tiling.slabs_per_sample;
  tiling.part_rows = round_up(ceil_div(shape.outer, parts), row_multiple);
  tiling.piece_length = shape.inner;
  if (piece_multiple > 0 && parts >= 2 * shape.outer) {
    tiling.piece_length = round_up(ceil_div(shape.inner, parts / shape.outer), piece_multiple);
    tiling.pieces_per_row = ceil_div(shape.inner, tiling.piece_length);
  }
  tiling.parts = ceil_div(shape.outer, tiling.part_rows) * tiling.pieces_per_row;
  return tiling;
}

}  // namespace torchnorm
