// Registers the operators with the dispatcher, on LibTorch's stable ABI.
#include "bindings/operators.h"

#include <torch/csrc/stable/library.h>

namespace torchnorm {

// gcc does not instantiate a template that only TORCH_BOX names.
constexpr auto kForward = &forward_into<torch::stable::Tensor>;
constexpr auto kBackward = &backward_into<torch::stable::Tensor>;
constexpr auto kExtremes = &extremes_into<torch::stable::Tensor>;
constexpr auto kCovariance = &covariance_into<torch::stable::Tensor>;

// What both operators take, in this order.
#define TN_CALL_SCHEMA                                                                  \
  "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, "        \
  "int channel_dim, int groups, int activation, float negative_slope, float eps, bool " \
  "batch_statistics"

STABLE_TORCH_LIBRARY(torchnorm, m) {
  m.def(
      "forward_into(" TN_CALL_SCHEMA
      ", Tensor(a!)? output, Tensor(b!)? statistics, Tensor(c!)? gates, Tensor(d!)? running_mean, "
      "Tensor(e!)? running_var, Tensor(f!)? batches, float? momentum, Tensor? gathered) -> ()");
  m.def("backward_into(" TN_CALL_SCHEMA
        ", Tensor grad_output, Tensor statistics, Tensor? gates, bool rectified, Tensor(a!)? "
        "grad_input, "
        "Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, Tensor(d!)? grad_residual, "
        "Tensor(e!)? totals, bool totals_given) -> ()");
  m.def("extremes_into(Tensor input, int channel_dim, Tensor(a!) ranges) -> ()");
  m.def(
      "covariance_into(Tensor rows, Tensor centre, Tensor gain, Tensor(a!) mean, "
      "Tensor(b!) covariance) -> ()");
}

template <class Library>
void implement(Library& m) {
  m.impl("forward_into", TORCH_BOX(kForward));
  m.impl("backward_into", TORCH_BOX(kBackward));
}

STABLE_TORCH_LIBRARY_IMPL(torchnorm, CPU, m) {
  implement(m);
  m.impl("extremes_into", TORCH_BOX(kExtremes));
  m.impl("covariance_into", TORCH_BOX(kCovariance));
}
STABLE_TORCH_LIBRARY_IMPL(torchnorm, CUDA, m) { implement(m); }

}  // namespace torchnorm
