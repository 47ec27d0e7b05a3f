// The kernels that only the CPU has: three for the scalers, and a change of memory order.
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

inline Rows as_rows(const Borrowed& table) {
  table.check(table && table.rank() == 2, Reason::kShape);
  table.check(element_bytes(table.dtype()) >= 4, Reason::kDtype);
  const Sizes sizes = table.sizes(), strides = table.strides();
  return {table.data(), table.dtype(), sizes[0], sizes[1], strides[0], strides[1]};
}

// The elements of a contiguous float64 tensor on the CPU, of which there must be `count`.
inline const double* as_doubles(const Borrowed& tensor, int64_t count) {
  tensor.check(tensor && tensor.dtype() == DType::kFloat64, Reason::kDtype);
  tensor.check(!tensor.is_cuda(), Reason::kDevice);
  tensor.check(tensor.numel() == count, Reason::kShape);
  tensor.check(is_dense(tensor.sizes(), tensor.strides(), contiguous_axis), Reason::kLayout);
  return static_cast<const double*>(tensor.data());
}

// The mean and the biased covariance of (rows - centre) * gain, in float64.
inline py::tuple covariance(py::object table, py::object centre, py::object gain) {
  const Borrowed input(table, "rows");
  const Rows rows = as_rows(input);
  const auto kernel = on_the_cpu(backend_for(false).covariance, input);
  const int64_t columns = rows.columns;
  const Standardised values{rows, as_doubles({centre, "centre"}, columns),
                            as_doubles({gain, "gain"}, columns)};
  const Borrowed mean(new_empty(table, Torch::get().float64, columns));
  const Borrowed matrix(new_empty(table, Torch::get().float64, columns, columns));
  {
    const py::gil_scoped_release unlocked;
    kernel(values, static_cast<double*>(mean.data()), static_cast<double*>(matrix.data()),
           make_host(0));
  }
  return py::make_tuple(mean.object(), matrix.object());
}

// (rows - centre) @ matrix.T + shift, in the dtype of the rows.
inline py::object project(py::object table, py::object centre, py::object matrix, py::object shift,
                          int64_t float32_run) {
  const Borrowed input(table, "rows"), weights(matrix, "matrix");
  const Rows rows = as_rows(input);
  const auto kernel = on_the_cpu(backend_for(false).project, input);
  weights.check(weights && weights.rank() == 2 && weights.numel() > 0, Reason::kShape);
  const int64_t outputs = weights.sizes()[0];
  const Borrowed output(new_empty(table, table.attr("dtype"), rows.rows, outputs));
  const Projection job{rows,
                       as_doubles({centre, "centre"}, rows.columns),
                       as_doubles(weights, outputs * rows.columns),
                       as_doubles({shift, "shift"}, outputs),
                       output.data(),
                       outputs,
                       larger(float32_run, 0)};
  {
    const py::gil_scoped_release unlocked;
    kernel(job, make_host(0));
  }
  return output.object();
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
