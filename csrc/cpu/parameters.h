// The parameters' gradients, where several tiles contribute to them.
#pragma once

#include <vector>

#include "cpu/channels.h"

namespace torchnorm::cpu {

// Where the sums of some adjacent channels are to be added. Null for what is not wanted.
struct ParameterSlots {
  Sums<double>* affine = nullptr;
  double* slopes = nullptr;
};

// Each thread adds to a row of its own, and the rows are merged in order. Gradients by sample have
// a row for each part instead, which holds all samples.
class ParameterSums {
 public:
  ParameterSums(const Forward&, const Plan&) {}

  ParameterSums(const Backward& pass, const Plan& plan)
      : channels_(pass.shape.channels),
        samples_(pass.by_sample() ? pass.shape.samples : 1),
        affine_(!pass.sums_parameters_apart() ? 0
                : samples_ > 1                ? plan.tiling.parts * samples_ * channels_
                                              : plan.threads * channels_),
        slopes_(pass.grad_slopes.data ? plan.threads * channels_ : 0) {}

  ParameterSlots slots(int64_t thread, int64_t part, int64_t sample, int64_t channel) {
    const int64_t row = samples_ > 1 ? part * samples_ + sample : thread;
    return {affine_.empty() ? nullptr : &affine_[row * channels_ + channel],
            slopes_.empty() ? nullptr : &slopes_[thread * channels_ + channel]};
  }

  void store(const Backward& pass) {
    merge_rows(affine_, samples_ * channels_, [](auto a, auto b) { return merge(a, b); });
    for (int64_t sample = 0; !affine_.empty() && sample < samples_; ++sample)
      store_affine(pass.of_sample(sample), &affine_[sample * channels_]);
    merge_rows(slopes_, channels_, std::plus{});
    for (int64_t i = 0; !slopes_.empty() && i < channels_; ++i)
      pass.grad_slopes.store(i, slopes_[i]);
  }

 private:
  // Into the first.
  template <class S, class F>
  static void merge_rows(std::vector<S>& rows, int64_t length, F&& add) {
    S* first = rows.data();
    for (int64_t start = length; start < std::ssize(rows); start += length)
      for_each_index(0, length, [&](int64_t i) { first[i] = add(first[i], first[start + i]); });
  }

  [[gnu::flatten]] static void store_affine(const Backward& original, const Sums<double>* totals) {
    with_usual_vectors(original, [&](const Backward& pass) {
      for_each_index(0, pass.shape.channels,
                     [&](int64_t i) { pass.store_parameters(i, totals[i]); });
    });
  }

  int64_t channels_ = 0, samples_ = 1;
  std::vector<Sums<double>> affine_;
  std::vector<double> slopes_;
};

}  // namespace torchnorm::cpu
