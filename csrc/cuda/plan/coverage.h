// How a block's threads would cover a tile, in each Order.
#pragma once

#include <numeric>
#include <optional>

#include "cuda/plan/planner.h"

namespace torchnorm::cuda {

struct Covered {
  Tiling tiling;
  Coverage coverage;  // but for its steps and strides, which the drafter adds
  int64_t depth;
};

inline bool serves(Order order, const Problem& problem) {
  if (order == Order::kPlanes) return problem.shape.inner > 1;
  return !problem.masked || problem.shape.inner == 1;  // columns take a mask by the row
}

inline int64_t packs_spanned(int64_t length, int64_t lanes, bool aligned) {
  return aligned ? length / lanes : ceil_div(length + lanes - 1, lanes);
}

// These two take slabs of `channels` in at most `parts` tiles. Empty if a block cannot span them.

inline std::optional<Covered> cover_planes(const Problem& problem, int64_t channels, int64_t parts,
                                           int threads) {
  if (channels > threads) return {};
  const int64_t lanes = problem.lanes();
  const Tiling tiling = make_tiling(problem.shape, channels, parts, 1, kWarp * lanes);
  Coverage coverage{};
  coverage.threads = threads;
  coverage.order = Order::kPlanes;
  coverage.aligned = problem.shape.inner % lanes == 0;
  const int64_t packs = packs_spanned(tiling.piece_length, lanes, coverage.aligned);
  coverage.run_packs = packs;
  coverage.terms = coverage.team = threads / channels;
  return Covered{tiling, coverage, ceil_div(tiling.part_rows * packs, coverage.team)};
}

inline std::optional<Covered> cover_columns(const Problem& problem, int64_t channels, int64_t parts,
                                            int threads) {
  const Shape& shape = problem.shape;
  const int64_t lanes = problem.lanes(), row = shape.row_length();
  // Whole rows that end inside a pack are joined until they do not.
  const int64_t odd_rows = lanes / std::gcd(row, lanes);
  const bool folds = channels == shape.channels && !problem.masked && shape.outer >= odd_rows;
  const int64_t fold = folds ? odd_rows : 1, run = fold * channels * shape.inner;
  const int64_t period = odd_rows / fold;  // of a run's place in its first pack
  const bool samples_aligned = shape.samples == 1 || shape.outer * row % lanes == 0;
  const bool starts_aligned = period == 1 && run % lanes == 0 && samples_aligned;
  const int64_t packs = packs_spanned(run, lanes, starts_aligned);
  const int64_t height = threads / packs / period * period;  // the runs that are taken at once
  if (height == 0) return {};

  const Tiling tiling = make_tiling(shape, channels, parts, fold, 0);
  Coverage coverage{};
  coverage.threads = threads;
  coverage.order = Order::kColumns;
  coverage.aligned = starts_aligned && shape.outer % fold == 0;
  coverage.team = height * packs;
  coverage.fold = fold;
  coverage.run_packs = packs;
  coverage.inner = shape.inner;
  coverage.channels = channels;
  coverage.terms = height * fold * shape.inner;
  return Covered{tiling, coverage, ceil_div(tiling.part_rows / fold, height)};
}

}  // namespace torchnorm::cuda
