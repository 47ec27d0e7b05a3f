// How long a plan takes, well enough to rank it among others for the same problem.
#pragma once

#include <array>
#include <cmath>

#include "common/portable.h"
#include "cuda/plan/coefficients.h"

namespace torchnorm::cuda {

// All that a plan's time depends on; work.h counts it. A yes is 1 and a no is 0.
struct Work {
  double multiprocessors;
  double bytes;        // that the pass reads and writes
  double reread;       // those of them that it reads for the second time
  double l2_fillings;  // how often L2 starts afresh on what will be read again
  double own_bytes;    // through the busiest multiprocessor
  double under_two_sectors, under_four_sectors;  // whether its runs are that short
  double l2_hides_waste;
  double ragged;

  double rounds;  // of tiles that run at once
  // In each round, on one multiprocessor:
  double merge_steps, stops, channels, threads;
  double mail_deliveries, mail_per_thread, cluster_exchanges;

  double two_passes, cooperative;
};

// Python sees a Work and the coefficients as their members, in order.
template <class Struct>
using Numbers = std::array<double, sizeof(Struct) / sizeof(double)>;

inline Numbers<Work> as_numbers(const Work& work) { return bits_as<Numbers<Work>>(work); }

// In microseconds.
inline double estimate(const Work& work, const CostCoefficients& cost = {}) {
  // Moving the bytes: through memory, and through the busiest multiprocessor.
  const double waste = work.under_two_sectors * cost.waste_under_two_sectors +
                       work.under_four_sectors * cost.waste_under_four_sectors;
  const double cached =
      smaller(work.reread / 2, cost.cached_bytes * work.multiprocessors * work.l2_fillings);
  const double memory = (work.bytes - cached) / (cost.memory_rate * work.multiprocessors) *
                        (1 + waste * (work.l2_hides_waste ? cost.waste_left_by_l2 : 1));
  const double slowdown = work.ragged ? cost.ragged_slowdown : 1;
  const double own = work.own_bytes / cost.own_rate * slowdown * (1 + waste / 2);
  const double moving = std::sqrt(std::hypot(memory * memory, own * own));  // about the larger

  // What a tile takes besides, which other tiles do not hide.
  const double tile = cost.tile + cost.merge_step * work.merge_steps +
                      cost.stop * work.stops * slowdown + cost.channel * work.channels +
                      cost.thread * work.threads + cost.mail_delivery * work.mail_deliveries +
                      cost.mail_per_thread * work.mail_per_thread +
                      cost.cluster_exchange * work.cluster_exchanges;
  return moving + work.rounds * tile + cost.launch + cost.second_pass * work.two_passes +
         cost.cooperative_launch * work.cooperative;
}

}  // namespace torchnorm::cuda
