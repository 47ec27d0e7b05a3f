// The CUDA kernels' tuning constants, measured on an H100. The planner's fitted ones are in
// plan/coefficients.h.
#pragma once

namespace torchnorm::cuda {

// A multiprocessor runs one block of this size, or two of half of it; a thread gets 128 registers.
// Four blocks of a quarter were no faster.
inline constexpr int kMaxThreads = 512;

// A thread's slots that are being filled at once. Four are 1 to 3% slower, and two 10%.
inline constexpr int kSlotsAhead = 8;
// So a residual makes do with four, where more would take room from the input.
inline constexpr int kEnoughResidualSlots = 4;

// Packs that a thread may sum in float32. This one bounds the rounding error; it is not for speed.
inline constexpr int kMaxDepth = 128;

// Mail that a thread may read before a grid's parts relay their totals. 0 to 8 are within 2%.
inline constexpr int kWordsPerThread = 2;

// Memory moves in sectors. A copy in runs of one sector gets 30 to 50% of the bandwidth, in runs of
// two 60 to 80%, and in long runs all of it.
inline constexpr int kSectorBytes = 32;
inline constexpr int kLongRunBytes = 512;

// L2 hides most of that waste from a kernel of one round that reads at most this much again, in
// tensors of the input's size.
inline constexpr double kFewRereads = 0.2;

// Clusters of more than two leave some multiprocessors idle.
inline constexpr double kUsableByClusters = 0.9;

}  // namespace torchnorm::cuda
