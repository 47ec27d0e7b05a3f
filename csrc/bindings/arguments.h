// Turns tensors into raw pointers, refusing any that a kernel could not safely use.
#pragma once

#include <optional>

#include "bindings/borrowed.h"
#include "common/passes.h"

namespace torchnorm {

// The axis that comes i-th, from the outermost, in each memory order.
inline int64_t contiguous_axis(int64_t i, int64_t) { return i; }
inline int64_t channels_last_axis(int64_t i, int64_t rank) {
  return i == 0 ? 0 : i == rank - 1 ? 1 : i + 1;
}

// With `exactly`, axes of size one have the usual strides too.
template <class AxisAt>
bool is_dense(Sizes sizes, Sizes strides, AxisAt axis_at, bool exactly = false) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return true;
  int64_t stride = 1;
  for (int64_t i = std::ssize(sizes) - 1; i >= 0; --i) {
    const int64_t axis = axis_at(i, sizes.size());
    if ((exactly || sizes[axis] != 1) && strides[axis] != stride) return false;
    stride *= sizes[axis];
  }
  return true;
}

// Of a contiguous or channels_last tensor. BatchNorm has no `groups`.
inline Shape shape_of(Sizes sizes, Sizes strides, int64_t channel_dim,
                      std::optional<int64_t> groups) {
  const int64_t rank = sizes.size(), first_axis = groups ? 1 : 0;
  require(rank >= 2 && strides.size() == sizes.size(), Reason::kShape, "input");
  if (channel_dim < 0) channel_dim += rank;
  require(channel_dim >= first_axis && channel_dim < rank, Reason::kValue, "channel_dim");
  Shape shape;
  shape.channels = sizes[channel_dim];
  require(shape.channels > 0, Reason::kShape, "input");
  if (groups) {
    require(*groups > 0 && shape.channels % *groups == 0, Reason::kValue, "groups");
    shape.samples = sizes[0];
    shape.group = shape.channels / *groups;
  }

  const bool contiguous = is_dense(sizes, strides, contiguous_axis);
  require(contiguous || ((rank == 4 || rank == 5) && is_dense(sizes, strides, channels_last_axis)),
          Reason::kLayout, "input");
  int64_t* side = &shape.outer;
  for (int64_t i = first_axis; i < rank; ++i) {
    const int64_t axis = contiguous ? i : channels_last_axis(i, rank);
    if (axis == channel_dim) {
      side = &shape.inner;
    } else {
      *side *= sizes[axis];
    }
  }
  // One channel is one long run, however its axes were told apart.
  if (shape.channels == 1) shape = {shape.samples, 1, 1, shape.positions(), 1};
  return shape;
}

// Checks the other tensors against the input. An absent one gives a null pointer.
class Arguments {
 public:
  Arguments(const Borrowed& input, int64_t channel_dim, std::optional<int64_t> groups)
      : input_(input),
        shape_(shape_of(input.sizes(), input.strides(), channel_dim, groups)),
        dtype_(input.dtype()),
        grouped_(groups.has_value()) {}

  const Borrowed& input() const { return input_; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  bool grouped() const { return grouped_; }

  bool is_channels_last() const {
    return !is_dense(input_.sizes(), input_.strides(), contiguous_axis);
  }

  // channels_last, but torch's operators would not take it for that, as after an unsqueeze.
  bool has_odd_strides() const {
    return is_channels_last() &&
           !is_dense(input_.sizes(), input_.strides(), channels_last_axis, true);
  }

  // Refuses a tensor that differs from the input in more than its strides.
  bool is_laid_out_like_input(const Borrowed& tensor) const {
    tensor.check(tensor.dtype() == dtype_, Reason::kDtype);
    tensor.check(std::ranges::equal(tensor.sizes(), input_.sizes()), Reason::kShape);
    require_same_device(tensor);
    for (int64_t axis = 0; axis < input_.rank() && shape_.elements() > 0; ++axis) {
      if (input_.sizes()[axis] > 1 && tensor.strides()[axis] != input_.strides()[axis])
        return false;
    }
    return true;
  }

  void* like_input(const Borrowed& tensor) const {
    if (tensor) tensor.check(is_laid_out_like_input(tensor), Reason::kLayout);
    return tensor.data();
  }

  PerChannel per_channel(const Borrowed& tensor) const {
    if (!tensor) return {};
    tensor.check(tensor.rank() == 1 && tensor.numel() == shape_.channels, Reason::kShape);
    return {data(tensor), tensor.strides()[0], tensor.dtype()};
  }

  PerChannel written_per_channel(const Borrowed& tensor) const {
    const PerChannel vector = per_channel(tensor);
    tensor.check(vector.stride != 0 || shape_.channels == 1, Reason::kLayout);
    return vector;
  }

  // A weight or a bias, which with groups may have a row for each sample.
  PerChannel affine(const Borrowed& tensor) const {
    if (!tensor || tensor.rank() != 2 || !grouped_) return per_channel(tensor);
    const int64_t sizes[] = {shape_.samples, shape_.channels};
    tensor.check(std::ranges::equal(tensor.sizes(), sizes), Reason::kShape);
    tensor.check(element_bytes(tensor.dtype()) >= 4, Reason::kDtype);
    tensor.check(is_dense(tensor.sizes(), tensor.strides(), contiguous_axis), Reason::kLayout);
    return {data(tensor), 1, tensor.dtype(), shape_.channels};
  }

  PerChannel slopes(const Borrowed& tensor) const {
    if (tensor && tensor.rank() <= 1 && tensor.numel() == 1)
      return {data(tensor), 0, tensor.dtype()};
    return per_channel(tensor);
  }

  // `count` structs of float64, whose bits may be held as int64.
  template <class P>
  P* doubles(const Borrowed& tensor, int64_t count) const {
    const bool holds = tensor.holds(kDLFloat, 64) || tensor.holds(kDLInt, 64);
    return static_cast<P*>(array(tensor, holds, count * sizeof(P) / sizeof(double)));
  }

  int64_t* counter(const Borrowed& tensor) const {
    return static_cast<int64_t*>(array(tensor, tensor.holds(kDLInt, 64), 1));
  }

  uint8_t* gates(const Borrowed& tensor, int64_t bytes) const {
    tensor.check(reinterpret_cast<uintptr_t>(tensor.data()) % 4 == 0, Reason::kLayout);
    return static_cast<uint8_t*>(array(tensor, tensor.holds(kDLUInt, 8), bytes));
  }

  // It has the input's rank, and a channel axis of size one.
  const bool* mask(const Borrowed& tensor) const {
    if (!tensor) return nullptr;
    tensor.check(tensor.holds(kDLBool, 8), Reason::kDtype);
    tensor.check(
        tensor.rank() == input_.rank() && tensor.numel() == shape_.samples * shape_.positions(),
        Reason::kShape);
    tensor.check(is_dense(tensor.sizes(), tensor.strides(),
                          is_channels_last() ? channels_last_axis : contiguous_axis),
                 Reason::kLayout);
    return static_cast<const bool*>(data(tensor));
  }

 private:
  void* array(const Borrowed& tensor, bool has_dtype, int64_t count) const {
    if (!tensor) return nullptr;
    tensor.check(has_dtype, Reason::kDtype);
    tensor.check(tensor.numel() == count, Reason::kShape);
    tensor.check(is_dense(tensor.sizes(), tensor.strides(), contiguous_axis), Reason::kLayout);
    return data(tensor);
  }

  void require_same_device(const Borrowed& tensor) const {
    tensor.check(tensor.is_cuda() == input_.is_cuda() && tensor.device() == input_.device(),
                 Reason::kDevice);
  }

  void* data(const Borrowed& tensor) const {
    require_same_device(tensor);
    return tensor.data();
  }

  const Borrowed& input_;
  Shape shape_;
  DType dtype_;
  bool grouped_;
};

}  // namespace torchnorm
