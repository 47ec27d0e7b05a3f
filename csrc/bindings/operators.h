// The native operators, for the dispatcher's tensors and for borrowed ones.
//
// They write into tensors that the caller allocated, because an allocation that fails in here loses
// its error's type. torchnorm/_kernels.py is that caller.
#pragma once

#include "bindings/arguments.h"
#include "bindings/backends.h"

namespace torchnorm {

template <class Tensor>
using Optional = std::optional<Tensor>;

template <class Tensor>
void describe(Call& call, const Arguments<Tensor>& arguments, const Tensor& input,
              const Optional<Tensor>& weight, const Optional<Tensor>& bias,
              const Optional<Tensor>& residual, const Optional<Tensor>& mask, int64_t activation,
              double negative_slope, double eps) {
  require(activation >= 0 && activation < std::ssize(kCurves), "activation must be in [0, ",
          std::ssize(kCurves), "), got ", activation);
  call.shape = arguments.shape();
  call.dtype = dtype_of(input.scalar_type(), "input");
  call.input = arguments.template like_input<const void>(input, "input");
  call.residual = arguments.template like_input<const void>(residual, "residual");
  call.mask = arguments.template array<const bool>(mask, "mask", ScalarType::Bool,
                                                   call.shape.samples * call.shape.positions());
  call.weight = arguments.template per_channel<const void>(weight, "weight");
  call.bias = arguments.template per_channel<const void>(bias, "bias");
  call.activation = {static_cast<Curve>(activation), negative_slope};
  call.eps = eps;
}

template <class Tensor>
void describe_gates(Call& call, const Arguments<Tensor>& arguments, const Optional<Tensor>& gates) {
  const int64_t bytes = gate_bytes(call.shape.elements() * element_bytes(call.dtype));
  call.gates = arguments.template array<uint8_t>(gates, "gates", ScalarType::Byte, bytes);
  require(!gates || call.activation.piecewise(), "only a piecewise-linear activation has gates");
  require(reinterpret_cast<uintptr_t>(call.gates) % 4 == 0, "gates must be aligned to 4 bytes");
}

template <class Tensor>
void forward_into(const Tensor& input, const Optional<Tensor>& weight, const Optional<Tensor>& bias,
                  const Optional<Tensor>& residual, const Optional<Tensor>& mask,
                  int64_t channel_dim, int64_t groups, int64_t activation, double negative_slope,
                  double eps, bool batch_statistics, const Optional<Tensor>& output,
                  const Optional<Tensor>& statistics, const Optional<Tensor>& gates,
                  const Optional<Tensor>& running_mean, const Optional<Tensor>& running_var,
                  const Optional<Tensor>& batches, std::optional<double> momentum,
                  const Optional<Tensor>& gathered) {
  const Arguments arguments(input, channel_dim, groups);
  Forward pass;
  describe(pass, arguments, input, weight, bias, residual, mask, activation, negative_slope, eps);
  describe_gates(pass, arguments, gates);
  const Shape& shape = pass.shape;
  pass.output = arguments.like_input(output, "output");
  pass.totals =
      arguments.template array<Moments>(statistics, "statistics", ScalarType::Double, shape.sets());
  pass.batch_statistics = batch_statistics;

  const auto running = [&](const Optional<Tensor>& tensor, const char* name) {
    return batch_statistics ? arguments.per_channel(tensor, name)
                            : arguments.template per_channel<const void>(tensor, name);
  };
  pass.running = {running(running_mean, "running_mean"), running(running_var, "running_var"),
                  arguments.template array<int64_t>(batches, "batches", ScalarType::Long, 1),
                  momentum.value_or(0), !momentum};
  if (gathered) {
    pass.ranks = gathered->numel() / (3 * shape.channels);
    pass.gathered = arguments.template array<const Moments>(
        gathered, "gathered", ScalarType::Double, pass.ranks * shape.channels);
    require(pass.ranks > 0, "gathered must hold the moments of at least one rank");
  }

  require(running_mean.has_value() == running_var.has_value(),
          "running_mean and running_var go together");
  require(groups == 0 || !(running_mean || batches || gathered),
          "groups have no running or gathered statistics");
  require(momentum || batches, "a cumulative average needs batches");
  if (batch_statistics) {
    require(statistics.has_value(), "batch statistics need a statistics tensor");
  } else {
    require(running_mean && output && !batches && !gathered,
            "without batch statistics, pass running statistics and an output, "
            "and neither batches nor gathered");
  }
  // A rank with no data still has to merge what the others gathered.
  require(shape.elements() > 0 || gathered, "input must not be empty");
  run(pass, input.is_cuda(), input.get_device_index());
}

template <class Tensor>
void backward_into(const Tensor& input, const Optional<Tensor>& weight,
                   const Optional<Tensor>& bias, const Optional<Tensor>& residual,
                   const Optional<Tensor>& mask, int64_t channel_dim, int64_t groups,
                   int64_t activation, double negative_slope, double eps, bool batch_statistics,
                   const Tensor& grad_output, const Tensor& statistics,
                   const Optional<Tensor>& gates, bool rectified,
                   const Optional<Tensor>& grad_input, const Optional<Tensor>& grad_weight,
                   const Optional<Tensor>& grad_bias, const Optional<Tensor>& grad_residual,
                   const Optional<Tensor>& totals, bool totals_given) {
  const Arguments arguments(input, channel_dim, groups);
  Backward pass;
  describe(pass, arguments, input, weight, bias, residual, mask, activation, negative_slope, eps);
  describe_gates(pass, arguments, gates);
  const int64_t sets = pass.shape.sets();
  pass.grad_output = arguments.template like_input<const void>(grad_output, "grad_output");
  pass.statistics =
      arguments.template array<const Moments>(statistics, "statistics", ScalarType::Double, sets);
  pass.batch_statistics = batch_statistics;
  pass.rectified = rectified;
  pass.grad_input = arguments.like_input(grad_input, "grad_input");
  pass.grad_residual = arguments.like_input(grad_residual, "grad_residual");
  pass.grad_weight = arguments.per_channel(grad_weight, "grad_weight");
  pass.grad_bias = arguments.per_channel(grad_bias, "grad_bias");
  pass.totals = arguments.template array<Sums<double>>(totals, "totals", ScalarType::Double, sets);
  pass.totals_given = totals_given;

  require(!rectified || (residual && pass.activation.curve == Curve::kRelu),
          "with rectified, pass a ReLU's output as the residual");
  require(!totals_given || (totals && !pass.wants_parameters()),
          "with totals_given, pass totals, and neither grad_weight nor grad_bias");
  require(pass.shape.elements() > 0, "input must not be empty");
  run(pass, input.is_cuda(), input.get_device_index());
}

template <class Tensor>
void extremes_into(const Tensor& input, int64_t channel_dim, const Tensor& ranges) {
  const Arguments arguments(input, channel_dim, 0);
  Call call;
  describe<Tensor>(call, arguments, input, {}, {}, {}, {}, 0, 0, 0);
  require(call.shape.elements() > 0, "input must not be empty");
  auto* into = arguments.template array<Range<double>>(ranges, "ranges", ScalarType::Double,
                                                       call.shape.channels);
  const auto kernel = backend_for(false).extremes;
  STD_TORCH_CHECK(kernel, "torchnorm: these kernels do not find extremes");
  kernel(call, into, make_host(0));
}

// The mean and the biased covariance of (rows - centre) * gain.
template <class Tensor>
void covariance_into(const Tensor& rows, const Tensor& centre, const Tensor& gain,
                     const Tensor& mean, const Tensor& covariance) {
  const Arguments arguments(rows, 1, 0);
  const DType dtype = dtype_of(rows.scalar_type(), "rows");
  require(rows.dim() == 2 && rows.numel() > 0 && element_bytes(dtype) >= 4,
          "rows must be a float32 or float64 matrix that is not empty");
  const int64_t columns = arguments.shape().channels;
  constexpr ScalarType kDouble = ScalarType::Double;
  const auto kernel = backend_for(false).covariance;
  STD_TORCH_CHECK(kernel, "torchnorm: these kernels do not find covariances");
  kernel({arguments.template like_input<const void>(rows, "rows"), dtype, rows.sizes()[0], columns,
          arguments.template array<const double>(centre, "centre", kDouble, columns),
          arguments.template array<const double>(gain, "gain", kDouble, columns)},
         arguments.template array<double>(mean, "mean", kDouble, columns),
         arguments.template array<double>(covariance, "covariance", kDouble, columns * columns),
         make_host(0));
}

// Copies between the two memory formats. False if there is no kernel for these tensors.
template <class Tensor>
bool transpose_into(const Tensor& from, const Tensor& to) {
  const Sizes sizes = from.sizes();
  const auto is = [&](const Tensor& tensor, auto axis) {
    return tensor.is_cpu() && tensor.sizes().equals(sizes) &&
           is_dense(sizes, tensor.strides(), axis);
  };
  const bool to_last = is(from, contiguous_axis) && is(to, channels_last_axis);
  const auto kernel = backend_for(false).transpose;
  if (!kernel || sizes.size() < 3 || from.numel() == 0 || from.scalar_type() != to.scalar_type() ||
      !(to_last || (is(from, channels_last_axis) && is(to, contiguous_axis)))) {
    return false;
  }
  const int64_t channels = sizes[1], plane = from.numel() / sizes[0] / channels;
  kernel({Arguments(from, 1, 0).template like_input<const void>(from, "from"),
          dtype_of(from.scalar_type(), "from"), sizes[0], to_last ? channels : plane,
          to_last ? plane : channels},
         Arguments(to, 1, 0).like_input(to, "to"), make_host(0));
  return true;
}

}  // namespace torchnorm
