// One block's work on one tile: fetch, reduce and apply.
#pragma once

#include "cuda/access.h"
#include "cuda/finalise.h"
#include "cuda/staging.h"

namespace torchnorm::cuda {

template <class T, class Variant, class Pass>
class Block {
  static constexpr bool kAligned = Variant::kAligned;
  using A = Wide<T>;
  using V = Vector<T>;
  using Total = typename Pass::Total;
  using Packs = Ring<T, kAligned, Pass>;

 public:
  TN_KERNEL_INLINE Block(const Pass& pass, const Job<Pass>& job, const Tile& tile)
      : pass_(pass),
        job_(job),
        plan_(job.plan),
        tile_(tile),
        walk_(pass.shape, job.plan.coverage, tile),
        ring_(pass, job, walk_),
        staging_(pass, job, tile) {}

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
    wait_for_copies(job_.reduces ? plan_.ahead : ring_.ahead_of_applying());
    for_each_channel([&](int i) {
      staging_.finish(i);
      if constexpr (Pass::kBackward) {
        const Pass staged = staging_.staged();
        if (job_.reduces)
          set_coefficients(staged, i, staged.template normalising<A>(i, staged.statistics[i]));
      }
    });
  }

  // Ends with a barrier.
  TN_KERNEL_INLINE void reduce_tile(int part) const {
    const Pass staged = staging_.staged();
    int* count = in_shared<int>(plan_.shared.count);
    const bool masked = !kAligned && pass_.mask;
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
            again |= !staged.settle(i, {sums.first, sums.second}, *count, c.centre, c.unit,
                                    partials()[i]);
          });
      if (!sync_block_any(again) || Pass::kBackward || reading == kMaxReadings) break;
      ring_.template start<Packs::kReducing>();
    }

    const Shape& shape = pass_.shape;
    const int64_t first_partial =
        (part * shape.samples + tile_.sample) * shape.channels + tile_.channel;
    if (job_.partials)
      for_each_channel([&](int i) { job_.partials[first_partial + i] = partials()[i]; });
    if (sums_slopes()) store_slope_partials(first_partial);
    if (shape.set_per_channel() || !job_.applies) return;  // then totals() are the partials
    merge_each(
        sets(), plan_.group,
        [&](int set, int member) {
          const int i = set * plan_.group + member;
          return staged.term(i, partials()[i]);
        },
        [&](int set, const Total& merged) { totals()[set] = merged; });
    sync_block();
  }

  // In the second of two passes. They take the place of the partials, which has room for cut sets.
  TN_KERNEL_INLINE void receive_totals() const {
    receive(partials(), job_.mail + first_set(), set_of(tile_.channels - 1) - first_set() + 1);
  }

  // After a reduction, totals() must be those of the whole slab.
  TN_KERNEL_INLINE void apply_tile() const {
    const bool commits = job_.reduces && tile_.leads();
    if (job_.reduces && ring_.streams_residual()) ring_.template start<Packs::kApplying>();
    Pass staged = staging_.staged();
    if (staged.totals) staged.totals += first_set();
    for_each_channel([&](int i) {
      const int set = set_of(i) - first_set();  // two passes may cut a group
      const Total total = job_.reduces   ? staged.conclude(set, totals()[set], false)
                          : job_.follows ? partials()[set]
                                         : staged.recall(set, tile_.leads());
      set_coefficients(staged, i, staged.template applying<A>(i, i, total));
    });
    // From the other end of the block, where threads have no coefficients to compute.
    TN_KEEP_ROLLED
    for (int i = block_threads() - 1 - thread_index(); commits && i < sets(); i += block_threads())
      commit(staged, i);
    sync_block();  // coefficients are written before other threads gather them
    const ExtendedCoefficients<V> gathered = gather_coefficients();
    if (plan_.strategy == Strategy::kGrid) sync_block();  // and before the next tile's are written
    Variant::Applying::with(job_.applying, [&](auto epilogue) {
      constexpr Epilogue E = decltype(epilogue)::value;
      for_each_pack<E, Packs::kApplying>(
          gathered, [&](const auto& at, const auto& c) { apply<E>(pass_, at, c); });
    });
    // Likewise for the extensions, where they are gathered for every pack.
    if (!kAligned && extended() && plan_.strategy == Strategy::kGrid) sync_block();
    if (commits && thread_index() == 0) count_batch(pass_, first_set(), totals()[0]);
  }

 private:
  TN_KERNEL_INLINE bool extended() const { return Variant::kExtends && plan_.extended; }
  TN_KERNEL_INLINE bool sums_slopes() const {
    return Variant::kExtends && Pass::kBackward && job_.slope_partials.data;
  }

  TN_KERNEL_INLINE Total* partials() const { return in_shared<Total>(plan_.shared.partials); }

  TN_KERNEL_INLINE Coefficients<A>* coefficients() const {
    return in_shared<Coefficients<A>>(plan_.shared.coefficients);
  }

  TN_KERNEL_INLINE Sums<A>* terms(int channel) const {
    return in_shared<Sums<A>>(plan_.shared.terms) + plan_.coverage.first_term(channel, kLanes<T>);
  }

  TN_KERNEL_INLINE Extension<A>* extensions() const {
    return in_shared<Extension<A>>(plan_.shared.extensions);
  }

  TN_KERNEL_INLINE A* slope_terms(int channel) const {
    return in_shared<A>(plan_.shared.slope_terms) + plan_.coverage.first_term(channel, kLanes<T>);
  }

  TN_KERNEL_INLINE int64_t set_of(int i) const {
    return tile_.sample * plan_.groups + plan_.group.divide(tile_.channel + i);
  }

  template <class F>
  TN_KERNEL_INLINE void for_each_channel(F&& f) const {
    share_out(tile_.channels, f);
  }

  // Writes all that follows from the tile's i-th set.
  TN_KERNEL_INLINE void commit([[maybe_unused]] const Pass& staged, int i) const {
    if constexpr (Pass::kBackward) {
      pass_.conclude(first_set() + i, totals()[i], true);
    } else {
      // As conclude() would, but the old running statistics are at hand in shared memory.
      const Running& old = staged.running;
      double offset = old.offset.load(i);
      Running running = pass_.running;
      running.offset = {&offset, 0, DType::kFloat64};
      if (running.mean.data)
        running.update(first_set() + i, totals()[i], old.mean.load(i), old.variance.load(i));
      const Moments total = totals()[i];
      pass_.totals[first_set() + i] = total;
    }
  }

  TN_KERNEL_INLINE void sample_centres() const {
    const Shape& shape = pass_.shape;
    if (!kAligned && pass_.mask) {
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

  TN_KERNEL_INLINE void set_coefficients(const Pass& staged, int i, Coefficients<A> c) const {
    if (extended()) {
      const ExtendedCoefficients<A> all = staged.extended(i, c);
      extensions()[i] = {all.leak, all.residual_centre, all.residual_scale};
      c = all;
    }
    coefficients()[i] = c;
  }

  // Those that no epilogue goes on to use cost nothing.
  TN_KERNEL_INLINE ExtendedCoefficients<V> gather_coefficients() const {
    ExtendedCoefficients<V> c{};
    walk_.for_each_lane([&](int lane, int channel, int) {
      const Coefficients<A> own = coefficients()[channel];
      for_each_coefficient([&](A one, V& all) { all.lane[lane] = one; }, own, c);
      if (kAligned && extended()) gather_extension(c, lane, channel);
    });
    return c;
  }

  TN_KERNEL_INLINE void gather_extension(ExtendedCoefficients<V>& c, int lane, int channel) const {
    const Extension<A> own = extensions()[channel];
    c.leak.lane[lane] = own.leak;
    c.residual_centre.lane[lane] = own.residual_centre;
    c.residual_scale.lane[lane] = own.residual_scale;
  }

  TN_KERNEL_INLINE void hand_in_sums() const {
    const ExtendedCoefficients<V> gathered = gather_coefficients();
    SlopeSums<V> sums{};
    Variant::template Reducing<Pass>::with(job_.reducing, [&](auto epilogue) {
      constexpr Epilogue E = decltype(epilogue)::value;
      for_each_pack<E, Packs::kReducing>(gathered, [&](const auto& at, const auto& c) {
        if constexpr (E == Epilogue::kTwoGradients) {
          const V gradient = reduce<E>(pass_, at, c, sums);
          if (job_.keeps_gradient) at.keep_gradient(gradient);
        } else {
          reduce<E>(pass_, at, c, sums);
        }
      });
    });

    SlopeSums<A> so_far{};
    walk_.for_each_lane([&](int lane, int channel, int term) {
      SlopeSums<A> own;
      for_each_sum([&](A& one, const V& all) { one = all.lane[lane]; }, own, sums);
      so_far = merge(so_far, own);
      if (walk_.lanes_share_a_term() && lane < kLanes<T> - 1) return;
      if (walk_.lanes_share_a_term()) own = so_far;
      terms(channel)[term] = own;
      if (sums_slopes()) slope_terms(channel)[term] = own.third;
    });
  }

  TN_KERNEL_INLINE void store_slope_partials(int64_t first) const {
    merge_each<4>(
        tile_.channels, plan_.coverage.terms,
        [&](int i, int term) { return Sums<A>{slope_terms(i)[term], 0}; },
        [&](int i, const Sums<A>& sum) { job_.slope_partials.store(first + i, sum.first); });
  }

  template <Epilogue E, int kStep, class F>
  TN_KERNEL_INLINE void for_each_pack(const ExtendedCoefficients<V>& gathered, F&& f) const {
    constexpr bool kMasks = kGeneral<E> && !kAligned;
    ring_.template for_each<E, kStep>([&](const Slot& slot, const Stop& stop) {
      const uint32_t valid = kMasks && pass_.mask ? walk_.valid(pass_, tile_, stop) : stop.live;
      ExtendedCoefficients<V> c = gathered;
      if constexpr (E == Epilogue::kEvery) {  // which has no registers to keep them in
        walk_.for_each_lane(
            [&](int lane, int channel, int) { gather_extension(c, lane, channel); });
      }
      f(Access<T, kAligned, kMasks, Pass>{pass_, job_, slot, stop, valid}, c);
    });
  }

  const Pass& pass_;
  const Job<Pass>& job_;
  const Plan& plan_;
  const Tile tile_;
  const Walk<T, kAligned> walk_;
  const Packs ring_;
  const Staging<Variant::kExtends, Pass> staging_;
};

}  // namespace torchnorm::cuda
