// The CPU kernels' tuning constants. Measured on two Zen 5 cores (1 MB of L2 each, 32 MB of L3).
#pragma once

#include <cstdint>

namespace torchnorm::cpu {

// The least work that is worth a thread, and what a channel's own arithmetic counts as.
inline constexpr int64_t kBytesPerThread = 32 << 10;
inline constexpr int64_t kBytesPerChannel = 128;

// What a thread aims to read between reduce and apply: a quarter of L2, which leaves room for the
// output and the next slab. Half or twice as much is within 5%.
inline constexpr int64_t kSlabBytes = 256 << 10;
// The largest slab that still counts as staying in L2.
inline constexpr int64_t kMaxOwnedBytes = 512 << 10;
// The most that a thread keeps of the gradient before a smooth activation. On Zen 3, at 5 MB,
// reading it back from L3 is no faster than working it out again.
inline constexpr int64_t kMaxKeptBytes = 3 << 20;
// Applying goes backwards in chunks of this size, within which the hardware still prefetches.
inline constexpr int64_t kChunkBytes = 256 << 10;

// Planes shorter than this are walked as columns. At 7x7 and 14x14, runs are 5% faster.
inline constexpr int64_t kMinRunLength = 32;
// Few rows do not pay for a table by column, so shorter planes are runs too: twice as fast with one
// row, and about level at 16. A run must fill the widest vector.
inline constexpr int64_t kMaxFewRows = 12;
inline constexpr int64_t kMinRunLengthInFewRows = 16;

// Folding rows into a line pays from this many rows for each vector of the line.
inline constexpr int64_t kRowsPerFoldedVector = 12;

// short_sets.h beats runs from this many samples on, if it has channels to join, or if a sample is
// too small to be a tile.
inline constexpr int64_t kMinShortSamplesOverRuns = 16;
inline constexpr int64_t kMinSampleChannels = 32;
// In channels_last it breaks even at 9 rows, and loses if a group does not fill a vector.
inline constexpr int64_t kMaxShortRows = 8;
inline constexpr int64_t kMinShortRun = 16;

// Keeps a slab's coefficients and sums in L1.
inline constexpr int64_t kMaxSlabChannels = 128;
// These spill into L2, but two threads that each take half of every row are up to 30% slower.
inline constexpr int64_t kMaxColumns = 4096;

// Reading each row in narrower strips costs more than reading the tensor twice: strips of 512 and
// 256 bytes that stay in L3 were 10% and 15% slower than whole rows.
inline constexpr int64_t kMinSlabRowBytes = 1024;

// Between 1 KB and 8 KB the distance makes no difference.
inline constexpr int64_t kPrefetchBytes = 2048;

// A pass whose tensors add up to this writes past the caches. Alone a layer gains from that
// earlier, but the convolution that follows has to fetch the output. A chain of both loses up to
// 11% at 3 MB a tensor, breaks even at 5 MB, and gains 1% to 5% at 6 MB.
inline constexpr int64_t kStreamingBytes = 12 << 20;

// Of the tiles that threads share out. 64 is 15% slower, and 1024 no faster.
inline constexpr int64_t kTransposedSide = 256;

// A panel of covariance.h: two strips stay in L1. On Zen 3, half as many columns are 10% slower,
// since each is read more often, and 576 are 3% faster for twice the memory.
inline constexpr int64_t kProductRows = 96;
inline constexpr int64_t kProductColumns = 384;
// A thread is worth starting for so many products. Reading a value counts as several.
inline constexpr int64_t kProductsPerThread = 1 << 20;
inline constexpr int64_t kProductsPerRead = 32;

// The rows that projection.h centres at once: they stay in L2 while the whole matrix passes by.
inline constexpr int64_t kProjectedBytes = 128 << 10;
inline constexpr int64_t kMinProjectedRows = 24;
inline constexpr int64_t kMaxProjectedRows = 192;
inline constexpr int64_t kRowsReadTogether = 12;
// Enough tasks to even out threads of different speeds.
inline constexpr int64_t kProjectionsPerThread = 8;

// Outputs from this size on hold at least one whole huge page.
inline constexpr int64_t kHugePageBytes = 4 << 20;

}  // namespace torchnorm::cpu
