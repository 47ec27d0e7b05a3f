// One block's work on one tile: fetch, reduce and apply.
#pragma once

#include "cuda/access.h"
#include "cuda/merge.h"
#include "cuda/staging.h"

namespace torchnorm::cuda {

// Called once for each set, with its merged terms.
template <class Pass, class Total>
TN_KERNEL_INLINE void count_batch(const Pass& pass, int64_t set, const Total& merged) {
  if constexpr (!Pass::kBackward) {
    if (set == 0 && !pass.running.cumulative) pass.running.count_batch(merged);
  }
}

template <class T, Epilogue E, bool kAligned, class Pass>
class Block {
  using A = Wide<T>;
  using V = Vector<T>;
  using Total = typename Pass::Total;
  using Packs = Ring<T, E, kAligned, Pass>;
  static constexpr bool kMasks = E == Epilogue::kAny && !kAligned;

 public:
  TN_KERNEL_INLINE Block(const Pass& pass, const Job<Pass>& job, const Tile& tile)
      : pass_(pass),
        job_(job),
        plan_(job.plan),
        tile_(tile),
        walk_(pass.shape, job.plan.coverage, tile),
        ring_(pass, job, walk_),
        staging_(pass, job.plan, tile.channel) {}

  TN_KERNEL_INLINE int64_t first_set() const { return set_of(0); }
  TN_KERNEL_INLINE int sets() const { return plan_.group.divide(tile_.channels); }
  // The merged terms of each of the tile's sets, from reduce_tile().
  TN_KERNEL_INLINE Total* totals() const { return in_shared<Total>(plan_.shared.totals); }

  TN_KERNEL_INLINE void start_fetching() const {
    for_each_channel([&](int i) { staging_.start(i, set_of(i)); });
    end_copies();
    if (job_.reduces) {
      ring_.template start<Packs::kReducing>();
      if constexpr (!Pass::kBackward) sample_centres();
    } else {
      ring_.template start<Packs::kApplying>();
    }
    wait_for_copies(plan_.ahead);
    for_each_channel([&](int i) {
      staging_.finish(i);
      if constexpr (Pass::kBackward) {
        const Pass staged = staging_.staged();
        if (job_.reduces)
          coefficients()[i] = staged.template normalising<A>(i, staged.statistics[i]);
      }
    });
  }

  // Ends with a barrier.
  TN_KERNEL_INLINE void reduce_tile(int part) const {
    const Pass staged = staging_.staged();
    Total* partials = in_shared<Total>(plan_.shared.partials);
    int* count = in_shared<int>(plan_.shared.count);
    const bool masked = kMasks && pass_.mask;
    if (thread_index() == 0) *count = masked ? 0 : tile_.positions();
    sync_block();  // coefficients and the count are written before any thread uses them
    if (!Pass::kBackward && masked) atomic_add(count, count_unmasked());

    for (int reading = 1;; ++reading) {
      hand_in_sums();
      sync_block();  // all terms are in before they are added
      bool again = false;
      merge_each<4>(
          tile_.channels, plan_.coverage.terms, [&](int i, int term) { return terms(i)[term]; },
          [&](int i, const Sums<A>& sums) {
            Coefficients<A>& c = coefficients()[i];
            again |=
                !staged.settle(i, {sums.first, sums.second}, *count, c.centre, c.unit, partials[i]);
          });
      if (!sync_block_any(again) || Pass::kBackward || reading == kMaxReadings) break;
      ring_.template start<Packs::kReducing>();
    }

    const Shape& shape = pass_.shape;
    if (job_.partials) {
      Total* own = job_.partials + (part * shape.samples + tile_.sample) * shape.channels;
      for_each_channel([&](int i) { own[tile_.channel + i] = partials[i]; });
    }
    if (shape.set_per_channel() || !job_.applies) return;  // then totals() are the partials
    merge_each(
        sets(), plan_.group,
        [&](int set, int member) {
          const int i = set * plan_.group + member;
          return staged.term(i, partials[i]);
        },
        [&](int set, const Total& merged) { totals()[set] = merged; });
    sync_block();
  }

  // After a reduction, totals() must be those of the whole slab.
  TN_KERNEL_INLINE void apply_tile() const {
    const bool commits = job_.reduces && tile_.leads();
    Pass staged = staging_.staged();
    if (staged.totals) staged.totals += first_set();
    for_each_channel([&](int i) {
      const int set = set_of(i) - first_set();  // two passes may cut a group
      const Total total = job_.reduces  ? staged.conclude(set, totals()[set], false)
                          : job_.totals ? job_.totals[first_set() + set]
                                        : staged.recall(set, tile_.leads());
      coefficients()[i] = staged.template applying<A>(i, i, total);
    });
    // From the other end of the block, where threads have no coefficients to compute.
    TN_KEEP_ROLLED
    for (int i = block_threads() - 1 - thread_index(); commits && i < sets(); i += block_threads())
      commit(staged, i);
    sync_block();  // coefficients are written before other threads gather them
    const Coefficients<V> c = gather_coefficients();
    if (plan_.strategy == Strategy::kGrid) sync_block();  // and before the next tile's are written
    for_each_pack<Packs::kApplying>([&](const auto& at) { apply<E>(pass_, at, c); });
    if (commits && thread_index() == 0) count_batch(pass_, first_set(), totals()[0]);
  }

 private:
  TN_KERNEL_INLINE Coefficients<A>* coefficients() const {
    return in_shared<Coefficients<A>>(plan_.shared.coefficients);
  }

  TN_KERNEL_INLINE Sums<A>* terms(int channel) const {
    return in_shared<Sums<A>>(plan_.shared.terms) + plan_.coverage.first_term(channel, kLanes<T>);
  }

  TN_KERNEL_INLINE int64_t set_of(int i) const {
    return tile_.sample * plan_.groups + plan_.group.divide(tile_.channel + i);
  }

  template <class F>
  TN_KERNEL_INLINE void for_each_channel(F&& f) const {
    TN_KEEP_ROLLED
    for (int i = thread_index(); i < static_cast<int>(tile_.channels); i += block_threads()) f(i);
  }

  // Writes all that follows from the tile's i-th set.
  TN_KERNEL_INLINE void commit([[maybe_unused]] const Pass& staged, int i) const {
    if constexpr (Pass::kBackward) {
      pass_.conclude(first_set() + i, totals()[i], true);
    } else {
      // As conclude() would, but the old running statistics are at hand in shared memory.
      const Running& old = staged.running;
      if (pass_.running.mean.data)
        pass_.running.update(first_set() + i, totals()[i], old.mean.load(i), old.variance.load(i));
      const Moments total = totals()[i];
      pass_.totals[first_set() + i] = total;
    }
  }

  TN_KERNEL_INLINE void sample_centres() const {
    const Shape& shape = pass_.shape;
    if constexpr (kMasks) {
      for_each_channel([&](int i) {
        const Samples samples(shape, tile_, 1, pass_.mask);
        coefficients()[i] = {samples.mean<T>(pass_.input, i * shape.inner), 1, 0, 0, 0, 0};
      });
    } else {
      // The same mean, with a thread for each sample.
      const T* first = static_cast<const T*>(pass_.input) + tile_.offset(shape);
      merge_each<2>(
          tile_.channels, Samples::kCount,
          [&](int i, int sample) -> Sums<A> {
            const int64_t offset = Samples::place(shape, tile_, 0, sample).element;
            return {widen(first[offset + i * shape.inner]) / Samples::kCount, 0};
          },
          [&](int i, const Sums<A>& sums) { coefficients()[i] = {sums.first, 1, 0, 0, 0, 0}; });
    }
  }

  TN_KERNEL_INLINE int count_unmasked() const {
    const bool* mask = pass_.mask + tile_.first_position(pass_.shape);
    int count = 0;
    for (int i = thread_index(); i < tile_.positions(); i += block_threads()) count += mask[i];
    return count;
  }

  TN_KERNEL_INLINE Coefficients<V> gather_coefficients() const {
    Coefficients<V> c{};
    walk_.for_each_lane([&](int lane, int channel, int) {
      const Coefficients<A> own = coefficients()[channel];
      c.centre.lane[lane] = own.centre;
      c.unit.lane[lane] = own.unit;
      c.scale.lane[lane] = own.scale;
      c.shift.lane[lane] = own.shift;
      c.slope.lane[lane] = own.slope;
      c.offset.lane[lane] = own.offset;
    });
    return c;
  }

  TN_KERNEL_INLINE void hand_in_sums() const {
    const Coefficients<V> c = gather_coefficients();
    Sums<V> sums{};
    for_each_pack<Packs::kReducing>([&](const auto& at) { reduce<E>(pass_, at, c, sums); });

    Sums<A> so_far{};
    walk_.for_each_lane([&](int lane, int channel, int term) {
      const Sums<A> own{sums.first.lane[lane], sums.second.lane[lane]};
      so_far = merge(so_far, own);
      if (walk_.lanes_share_a_term() && lane < kLanes<T> - 1) return;
      terms(channel)[term] = walk_.lanes_share_a_term() ? so_far : own;
    });
  }

  template <int kStep, class F>
  TN_KERNEL_INLINE void for_each_pack(F&& f) const {
    ring_.template for_each<kStep>([&](const Slot& slot, const Stop& stop) {
      const uint32_t valid = kMasks && pass_.mask ? walk_.valid(pass_, tile_, stop) : stop.live;
      f(Access<T, kAligned, kMasks, Pass>{pass_, job_, slot, stop, valid});
    });
  }

  const Pass& pass_;
  const Job<Pass>& job_;
  const Plan& plan_;
  const Tile tile_;
  const Walk<T, kAligned> walk_;
  const Packs ring_;
  const Staging<Pass> staging_;
};

}  // namespace torchnorm::cuda
