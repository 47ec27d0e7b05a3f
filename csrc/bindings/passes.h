// The two entries to the kernels. Each checks a request, allocates its results and runs it, or
// refuses it having changed nothing. torchnorm/_core/call.py defines the values that they read.
#pragma once

#include <cstring>

#include "bindings/arguments.h"
#include "bindings/backends.h"
#include "bindings/extras.h"

namespace torchnorm {

// Spare bytes, so that backends can use whole words.
inline constexpr int64_t kSpareGateBytes = 8;

inline int64_t gates_per_byte(bool cuda, int element_bytes) {
  return backend_for(cuda).packs_gates ? 8 : 16 / element_bytes;
}

inline int64_t bytes_of_gates(const Arguments& arguments) {
  return arguments.shape().elements() /
             gates_per_byte(arguments.input().is_cuda(), element_bytes(arguments.dtype())) +
         kSpareGateBytes;
}

inline Arguments arguments_for(const Borrowed& input, py::handle settings) {
  input.check(static_cast<bool>(input), Reason::kType);
  input.check(can_run(input.is_cuda(), input.device()), Reason::kDevice);
  const py::object groups = field<"groups">(settings);
  return {input, integer(field<"channel_dim">(settings), "channel_dim"),
          groups.is_none() ? std::nullopt : std::optional(integer(groups, "groups"))};
}

inline Activation activation_of(py::handle settings) {
  const py::object name = field<"activation">(settings);
  const char* text = PyUnicode_AsUTF8(name.ptr());
  if (!text) throw py::error_already_set();
  const auto* found = std::ranges::find_if(
      kCurves, [&](const CurveFacts& curve) { return std::strcmp(curve.name, text) == 0; });
  require(found != std::end(kCurves), Reason::kValue, "activation");
  return {static_cast<Curve>(found - kCurves), real(field<"parameter">(settings), "parameter")};
}

// What both passes take. `tensors` is an Operands or a Saved, which keeps its tensors alive.
inline void describe(Call& call, const Arguments& arguments, py::handle tensors,
                     py::handle settings) {
  call.shape = arguments.shape();
  call.dtype = arguments.dtype();
  call.residual = arguments.like_input(borrow<"residual">(tensors));
  call.mask = arguments.mask(borrow<"mask">(tensors));
  call.weight = arguments.affine(borrow<"weight">(tensors));
  call.bias = arguments.affine(borrow<"bias">(tensors));
  call.slopes = arguments.slopes(borrow<"slopes">(tensors));
  call.activation = activation_of(settings);
  call.eps = real(field<"eps">(settings), "eps");
  require(call.weight.sample_stride == call.bias.sample_stride, Reason::kShape, "bias");
  require((call.activation.curve == Curve::kPrelu) == (call.slopes.data != nullptr), Reason::kValue,
          "slopes");
}

inline py::object new_like_input(const Arguments& arguments) {
  const py::object& input = arguments.input().object();
  if (!arguments.has_odd_strides()) return empty_like(input);
  const Torch& torch = Torch::get();
  const py::handle order =
      arguments.input().rank() == 4 ? torch.channels_last : torch.channels_last_3d;
  return torch.empty_like(input, py::arg("memory_format") = order);
}

// A gradient is often a slice of a concatenation's, or one value expanded. A refusal would take
// longer than a small input's whole step.
inline Borrowed in_input_layout(const Borrowed& gradient, const Arguments& arguments) {
  if (!gradient || arguments.is_laid_out_like_input(gradient)) return gradient;
  const py::object copy = empty_like(arguments.input().object());
  if (!transpose_into(gradient.object(), copy)) attribute<"copy_">(copy)(gradient.object());
  return Borrowed(copy);
}

// Whether torch's settings ask for plans to be chosen by timing. Plans round differently, so the
// same program could then give other bits on another run.
inline bool wants_benchmark(bool cuda) {
  const Torch& torch = Torch::get();
  return backend_for(cuda).times_plans && py::bool_(attribute<"benchmark">(torch.cudnn)) &&
         !py::bool_(attribute<"deterministic">(torch.cudnn)) &&
         !py::bool_(torch.is_deterministic());
}

template <class Pass>
void run_unlocked(const Pass& pass, const Arguments& arguments) {
  // Letting go of Python's lock takes as long as the CPU's kernels do over so few elements.
  constexpr int64_t kFewElements = 4096;
  const bool cuda = arguments.input().is_cuda(), benchmark = wants_benchmark(cuda);
  std::optional<py::gil_scoped_release> unlocked;
  if (cuda || pass.shape.elements() > kFewElements) unlocked.emplace();
  run(pass, cuda, arguments.input().device(), benchmark);
}

inline Running running_of(const Arguments& arguments, py::handle running, bool updated) {
  const auto vector = [&](const Borrowed& tensor) {
    return updated ? arguments.written_per_channel(tensor) : arguments.per_channel(tensor);
  };
  const py::object momentum = field<"momentum">(running);
  const Running result{vector(borrow<"mean">(running)), vector(borrow<"var">(running)),
                       arguments.counter(borrow<"batches">(running)),
                       momentum.is_none() ? 0 : real(momentum, "momentum"), momentum.is_none()};
  require(!result.mean.data == !result.variance.data, Reason::kValue, "var");
  require(!result.cumulative || result.batches, Reason::kValue, "batches");
  require(updated || !result.batches, Reason::kValue, "batches");
  require(!arguments.grouped() || !(result.mean.data || result.batches), Reason::kValue, "groups");
  return result;
}

// What the kernels could run, but a layer must not accept, or must treat in another way. It is
// refused unless Python has been over the call, and has had the chance to word an error.
inline void require_ordinary(const Forward& pass, const Arguments& arguments, py::handle running) {
  const Shape& shape = pass.shape;
  for (const PerChannel& vector :
       {pass.weight, pass.bias, pass.slopes, pass.running.mean, pass.running.variance}) {
    const bool widened = vector.dtype == DType::kFloat32 && element_bytes(pass.dtype) == 2;
    require(!vector.data || vector.dtype == pass.dtype || widened, Reason::kDtype, "weight");
  }
  require(!pass.mask && !pass.weight.sample_stride, Reason::kShape, "mask");
  require(pass.batch_statistics ? pass.eps > 0 : pass.eps >= 0, Reason::kValue, "eps");
  require(pass.running.momentum >= 0 && pass.running.momentum <= 1, Reason::kValue, "momentum");
  require(shape.elements() > (pass.batch_statistics ? shape.sets() : 0), Reason::kShape, "input");
  require(!(arguments.grouped() && arguments.has_odd_strides()), Reason::kLayout, "input");
  for (const py::object& statistic : {field<"mean">(running), field<"var">(running)}) {
    require(statistic.is_none() || !py::bool_(attribute<"requires_grad">(statistic)),
            Reason::kValue, "mean");
  }
}

// Returns the output, the statistics and the gates. torchnorm/_core/kernels.py tells the rest.
inline py::tuple forward(py::handle operands, py::handle settings, py::handle running,
                         bool wants_output, bool wants_statistics, bool wants_gates,
                         bool overwrites, bool checked, py::object gathered,
                         py::object rebuilt_from, py::handle residual_norm) {
  // Check.
  const Borrowed input = borrow<"input">(operands);
  const Arguments arguments = arguments_for(input, settings);
  const Shape& shape = arguments.shape();
  Forward pass;
  describe(pass, arguments, operands, settings);
  pass.input = input.data();
  pass.batch_statistics = flag<"batch_statistics">(settings);
  pass.running = running_of(arguments, running, pass.batch_statistics);
  pass.running.offset = arguments.per_channel(borrow<"offset">(operands));
  if (!checked) require_ordinary(pass, arguments, running);

  if (const Borrowed moments(gathered, "gathered"); moments) {
    pass.ranks = moments.numel() / (3 * shape.channels);
    moments.check(pass.ranks > 0 && pass.batch_statistics && !arguments.grouped(), Reason::kShape);
    pass.gathered = arguments.doubles<Moments>(moments, pass.ranks * shape.channels);
  }
  if (const Borrowed earlier(rebuilt_from, "rebuilt_from"); earlier) {
    earlier.check(
        wants_output && !pass.gathered && !pass.running.mean.data && !pass.running.batches,
        Reason::kValue);
    pass.totals = arguments.doubles<Moments>(earlier, shape.sets());
    pass.totals_given = true;
  }
  if (!residual_norm.is_none()) {
    require(pass.residual && !arguments.grouped() && !pass.activation.smooth(), Reason::kValue,
            "residual_norm");
    ResidualNorm& norm = pass.residual_norm;
    norm.statistics =
        arguments.doubles<Moments>(borrow<"statistics">(residual_norm), shape.channels);
    norm.weight = arguments.per_channel(borrow<"weight">(residual_norm));
    norm.bias = arguments.per_channel(borrow<"bias">(residual_norm));
    norm.eps = real(field<"eps">(residual_norm), "eps");
  }
  require(pass.batch_statistics || pass.totals_given || pass.running.mean.data, Reason::kValue,
          "mean");
  require(pass.batch_statistics || wants_output, Reason::kValue, "output");
  require(!overwrites || !pass.batch_statistics, Reason::kValue, "overwrites");
  require(!wants_gates || (wants_output && pass.activation.piecewise()), Reason::kValue, "gates");

  // Allocate.
  const Torch& torch = Torch::get();
  py::object output = py::none(), statistics = rebuilt_from, gates = py::none();
  if (wants_output) output = overwrites ? input.object() : new_like_input(arguments);
  if (!pass.totals_given && (wants_statistics || pass.batch_statistics)) {
    statistics = new_empty(input.object(), torch.float64, shape.sets(), 3);
    pass.totals = static_cast<Moments*>(Borrowed(statistics).data());
  }
  if (wants_gates) gates = new_empty(input.object(), torch.uint8, bytes_of_gates(arguments));
  pass.output = Borrowed(output).data();
  pass.gates = static_cast<uint8_t*>(Borrowed(gates).data());

  // Run. A rank with no data still has to merge what the others gathered.
  if (shape.elements() > 0 || pass.gathered) {
    run_unlocked(pass, arguments);
  } else if (!pass.totals_given && !statistics.is_none()) {
    call_method<"zero_">(statistics);
  }
  return py::make_tuple(output, statistics, gates);
}

// Returns the fields of a Gradients.
inline py::tuple backward(py::handle saved, py::handle settings, py::handle wanted, py::object grad,
                          py::object other_grad, py::object given_totals) {
  // Check. Without the input, another tensor of its shape tells the memory order.
  const Borrowed input = borrow<"input">(saved), rectified = borrow<"rectified">(saved);
  const Borrowed grad_output(grad, "grad"), gates = borrow<"gates">(saved);
  const Arguments arguments = arguments_for(input       ? input
                                            : rectified ? rectified
                                                        : grad_output,
                                            settings);
  const Shape& shape = arguments.shape();
  Backward pass;
  describe(pass, arguments, saved, settings);
  pass.input = input.data();
  pass.batch_statistics = flag<"batch_statistics">(settings);
  const Borrowed first = in_input_layout(grad_output, arguments);
  const Borrowed second = in_input_layout({other_grad, "other_grad"}, arguments);
  pass.grad_output = first.data();
  pass.other_grad_output = second.data();
  const Borrowed statistics = borrow<"statistics">(saved);
  pass.statistics = arguments.doubles<Moments>(statistics, shape.sets());
  require(grad_output && statistics, Reason::kType, "statistics");
  if (gates) {
    pass.gates = arguments.gates(gates, bytes_of_gates(arguments));
    gates.check(pass.activation.piecewise(), Reason::kValue);
    gates.check(flag<"channels_last">(saved) == arguments.is_channels_last(), Reason::kLayout);
  }
  if (rectified) {
    rectified.check(pass.activation.curve == Curve::kRelu && !pass.residual, Reason::kValue);
    pass.residual = arguments.like_input(rectified);
    pass.rectified = true;
  }
  const bool wants_weight = flag<"weight">(wanted), wants_bias = flag<"bias">(wanted);
  const bool wants_residual = flag<"residual">(wanted), wants_slopes = flag<"slopes">(wanted);
  const bool wants_totals = flag<"totals">(wanted);
  const bool knows_slope = pass.activation.curve == Curve::kIdentity || gates || rectified;
  require(input || (knows_slope && !pass.batch_statistics && !wants_weight && !wants_slopes),
          Reason::kType, "input");
  if (rectified && !input) pass.input = pass.residual;  // read, but of no effect
  require(!wants_slopes || (pass.slopes.data && !gates), Reason::kValue, "slopes");
  require(!pass.other_grad_output || wants_residual, Reason::kValue, "other_grad");
  if (const Borrowed totals(given_totals, "totals"); totals) {
    totals.check(!(wants_weight || wants_bias || wants_slopes || wants_totals), Reason::kValue);
    pass.totals = arguments.doubles<Sums<double>>(totals, shape.sets());
    pass.totals_given = true;
  }

  // Allocate. Autograd gives a parameter's gradient its dtype, and adds it up for a single slope.
  const Torch& torch = Torch::get();
  const py::object &like = arguments.input().object(), weight = field<"weight">(saved);
  const auto wide_vector = [&] {
    const bool doubles = pass.dtype == DType::kFloat64;
    return new_empty(like, doubles ? torch.float64 : torch.float32, shape.channels);
  };
  py::object grad_input = py::none(), grad_weight = py::none(), grad_bias = py::none();
  py::object grad_residual = py::none(), grad_slopes = py::none(), totals = py::none();
  require(!wants_weight || !weight.is_none(), Reason::kType, "weight");
  if (flag<"input">(wanted)) grad_input = empty_like(like);
  if (wants_residual) grad_residual = empty_like(like);
  if (wants_weight) grad_weight = empty_like(weight);
  if (wants_bias) grad_bias = flag<"bias_like_weight">(saved) ? empty_like(weight) : wide_vector();
  if (wants_slopes) grad_slopes = wide_vector();
  py::object grad_offset = py::none();  // the statistics cancel the offset
  if (flag<"offset">(wanted)) grad_offset = call_method<"zero_">(wide_vector());
  if (wants_totals) {
    totals = new_empty(like, torch.float64, shape.sets(), 2);
    pass.totals = static_cast<Sums<double>*>(Borrowed(totals).data());
  }
  pass.grad_input = Borrowed(grad_input).data();
  pass.grad_residual = Borrowed(grad_residual).data();
  pass.grad_weight = arguments.affine(Borrowed(grad_weight));
  pass.grad_bias = arguments.affine(Borrowed(grad_bias));
  pass.grad_slopes = arguments.per_channel(Borrowed(grad_slopes));
  require(!wants_bias || pass.grad_bias.sample_stride == pass.weight.sample_stride, Reason::kShape,
          "bias");

  // Run.
  if (shape.elements() > 0) {
    run_unlocked(pass, arguments);
  } else {
    for (const py::object& sums : {grad_weight, grad_bias, grad_slopes, totals}) {
      if (!sums.is_none()) call_method<"zero_">(sums);
    }
  }
  return py::make_tuple(grad_input, grad_weight, grad_bias, grad_residual, grad_slopes, grad_offset,
                        totals);
}

}  // namespace torchnorm
