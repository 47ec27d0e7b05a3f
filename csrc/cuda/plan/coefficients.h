// The coefficients of cost.h. `python -m benchmarks.fit_cost --write` measures them on the GPU at
// hand, and rewrites their values and the next line.
// Fitted to: NVIDIA H100, 16000 plans of an earlier version of the kernels
#pragma once

namespace torchnorm::cuda {

struct CostCoefficients {
  // In bytes per microsecond and multiprocessor: through memory, and through one with no rival.
  double memory_rate = 23e3;
  double own_rate = 73e3;
  // The bytes that L2 spares a second reading, for each multiprocessor.
  double cached_bytes = 63e3;

  // The share that short runs add to the traffic, and what is left of it where L2 can hide it.
  double waste_under_two_sectors = 0.8;
  double waste_under_four_sectors = 0.25;
  double waste_left_by_l2 = 0.3;
  // How many times as long a ragged pack takes as a whole one.
  double ragged_slowdown = 3;

  // In microseconds: for a tile, and for each of what it has.
  double tile = 0.4;
  double merge_step = 0.06;
  double stop = 0.067;
  double channel = 0.012;
  double thread = 0.0018;
  double mail_delivery = 2.2;
  double mail_per_thread = 0.5;
  double cluster_exchange = 2.3;

  // In microseconds, once for a pass. Every plan has the first, so it changes no ranking.
  double launch = 0;
  double second_pass = 6.7;
  double cooperative_launch = 1.1;
};

}  // namespace torchnorm::cuda
