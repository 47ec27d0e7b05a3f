// The kernels that only the CPU has: two for the scalers, and a change of memory order.
#pragma once

#include "bindings/arguments.h"
#include "bindings/backends.h"

namespace torchnorm {

template <class Kernel>
Kernel on_the_cpu(Kernel kernel, const Borrowed& input) {
  input.check(kernel && !input.is_cuda(), Reason::kDevice);
  input.check(input.numel() > 0, Reason::kShape);
  return kernel;
}

// A row of the least and the greatest value for each channel, skipping NaN.
inline py::object extremes(py::object tensor, int64_t channel_dim) {
  const Borrowed input(tensor, "input");
  const Arguments arguments(input, channel_dim, std::nullopt);
  const auto kernel = on_the_cpu(backend_for(false).extremes, input);
  Call call;
  call.shape = arguments.shape();
  call.dtype = arguments.dtype();
  call.input = input.data();
  const Borrowed ranges(new_empty(tensor, Torch::get().float64, call.shape.channels, 2));
  {
    const py::gil_scoped_release unlocked;
    kernel(call, static_cast<Range<double>*>(ranges.data()), make_host(0));
  }
  return ranges.object();
}

// The mean and the biased covariance of (rows - centre) * gain, in float64.
inline py::tuple covariance(py::object table, py::object centre, py::object gain) {
  const Borrowed rows(table, "rows");
  const Arguments arguments(rows, 1, std::nullopt);
  const auto kernel = on_the_cpu(backend_for(false).covariance, rows);
  rows.check(rows.rank() == 2, Reason::kShape);
  rows.check(element_bytes(rows.dtype()) >= 4, Reason::kDtype);
  const int64_t columns = arguments.shape().channels;
  const auto vector = [&](const Borrowed& tensor) {
    tensor.check(tensor && tensor.dtype() == DType::kFloat64, Reason::kDtype);
    return arguments.doubles<const double>(tensor, columns);
  };
  const Standardised values{
      rows.data(),           rows.dtype(), rows.sizes()[0], columns, vector({centre, "centre"}),
      vector({gain, "gain"})};
  const Borrowed mean(new_empty(table, Torch::get().float64, columns));
  const Borrowed matrix(new_empty(table, Torch::get().float64, columns, columns));
  {
    const py::gil_scoped_release unlocked;
    kernel(values, static_cast<double*>(mean.data()), static_cast<double*>(matrix.data()),
           make_host(0));
  }
  return py::make_tuple(mean.object(), matrix.object());
}

// Copies between the two memory orders. False if there is no kernel for these tensors.
inline bool transpose_into(py::object source, py::object target) {
  const Borrowed from(source, "source"), to(target, "target");
  const Sizes sizes = from.sizes();
  const auto is = [&](const Borrowed& tensor, auto axis) {
    return !tensor.is_cuda() && std::ranges::equal(tensor.sizes(), sizes) &&
           is_dense(sizes, tensor.strides(), axis);
  };
  const bool to_last = is(from, contiguous_axis) && is(to, channels_last_axis);
  const auto kernel = backend_for(false).transpose;
  if (!kernel || sizes.size() < 3 || from.numel() == 0 || from.dtype() != to.dtype() ||
      !(to_last || (is(from, channels_last_axis) && is(to, contiguous_axis)))) {
    return false;
  }
  const int64_t channels = sizes[1], plane = from.numel() / sizes[0] / channels;
  const Matrices matrices{from.data(), from.dtype(), sizes[0], to_last ? channels : plane,
                          to_last ? plane : channels};
  const py::gil_scoped_release unlocked;
  kernel(matrices, to.data(), make_host(0));
  return true;
}

}  // namespace torchnorm
