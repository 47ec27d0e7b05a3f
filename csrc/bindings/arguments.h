// Turns an operator's tensors into raw pointers, refusing any that a kernel could not safely use.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "common/passes.h"

namespace torchnorm {

using torch::headeronly::ScalarType;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// The prefix tells torchnorm/_dispatch.py that nothing has been changed.
template <class... Words>
void require(bool condition, const Words&... words) {
  if (condition) return;
  std::ostringstream message;
  ((message << "torchnorm: bad argument: ") << ... << words);
  throw std::runtime_error(message.str());
}

// The axis that comes i-th, from the outermost, in each memory format.
inline int64_t contiguous_axis(int64_t i, int64_t) { return i; }
inline int64_t channels_last_axis(int64_t i, int64_t rank) {
  return i == 0 ? 0 : i == rank - 1 ? 1 : i + 1;
}

template <class AxisAt>
bool is_dense(Sizes sizes, Sizes strides, AxisAt axis_at) {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return true;
  int64_t stride = 1;
  for (int64_t i = std::ssize(sizes) - 1; i >= 0; --i) {
    const int64_t axis = axis_at(i, sizes.size());
    if (sizes[axis] != 1 && strides[axis] != stride) return false;
    stride *= sizes[axis];
  }
  return true;
}

// `groups` is 0 for BatchNorm. The tensor is contiguous, or dense with axis 1 innermost.
inline Shape shape_of(Sizes sizes, Sizes strides, int64_t channel_dim, int64_t groups) {
  const int64_t rank = sizes.size();
  require(rank >= 2 && strides.size() == sizes.size(),
          "input must have at least 2 dimensions, got ", rank);
  const int64_t first_axis = groups > 0 ? 1 : 0;
  require(channel_dim >= first_axis && channel_dim < rank, "channel_dim must be in [", first_axis,
          ", ", rank, "), got ", channel_dim);
  Shape shape;
  shape.channels = sizes[channel_dim];
  require(shape.channels > 0, "input must have channels, got none");
  require(groups >= 0 && (groups == 0 || shape.channels % groups == 0),
          "groups must be 0 or divide ", shape.channels, " channels, got ", groups);
  if (groups > 0) {
    shape.samples = sizes[0];
    shape.group = shape.channels / groups;
  }

  const bool contiguous = is_dense(sizes, strides, contiguous_axis);
  require(contiguous || is_dense(sizes, strides, channels_last_axis),
          "input must be contiguous or channels_last");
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

inline DType dtype_of(ScalarType type, const char* name) {
  if (type == ScalarType::Float) return DType::kFloat32;
  if (type == ScalarType::Double) return DType::kFloat64;
  if (type == ScalarType::Half) return DType::kFloat16;
  require(type == ScalarType::BFloat16, name,
          " must be float32, float64, float16 or bfloat16, got ", type);
  return DType::kBFloat16;
}

// Checks the other tensors against the input. An absent one gives a null pointer.
template <class Tensor>
class Arguments {
  using OptionalTensor = std::optional<Tensor>;

 public:
  Arguments(const Tensor& input, int64_t channel_dim, int64_t groups)
      : sizes_(input.sizes()),
        strides_(input.strides()),
        type_(input.scalar_type()),
        cuda_(input.is_cuda()),
        device_(input.get_device_index()),
        shape_(shape_of(sizes_, strides_, channel_dim, groups)) {}

  const Shape& shape() const { return shape_; }

  template <class P = void>
  P* like_input(const OptionalTensor& tensor, const char* name) const {
    if (!tensor) return nullptr;
    check_type(*tensor, name, type_);
    require(tensor->sizes().equals(sizes_), name, " must have the input's shape");
    const Sizes strides = tensor->strides();
    for (size_t axis = 0; axis < sizes_.size() && shape_.elements() > 0; ++axis) {
      require(sizes_[axis] == 1 || strides[axis] == strides_[axis], name,
              " must have the input's stride ", strides_[axis], " on axis ", axis, ", got ",
              strides[axis]);
    }
    return data<P>(*tensor, name);
  }

  // `P` is const for a tensor that is only read, which spares a copy-on-write one its copy.
  template <class P = void>
  PerChannel per_channel(const OptionalTensor& tensor, const char* name) const {
    if (!tensor) return {};
    const Sizes sizes = tensor->sizes();
    require(sizes.equals({shape_.channels}), name, " must be a vector of ", shape_.channels,
            " elements, got ", tensor->numel(), " in ", sizes.size(), " dimensions");
    const int64_t stride = tensor->strides()[0];
    require(std::is_const_v<P> || stride != 0 || shape_.channels == 1, name,
            " is written to, so it must not be an expanded tensor");
    return {const_cast<void*>(data<P>(*tensor, name)), stride,
            dtype_of(tensor->scalar_type(), name)};
  }

  // A dense tensor of `count` P. Only a mask has a reason to be channels_last.
  template <class P>
  P* array(const OptionalTensor& tensor, const char* name, ScalarType type, int64_t count) const {
    if (!tensor) return nullptr;
    check_type(*tensor, name, type);
    const int64_t expected = count * sizeof(P) / tensor->element_size();
    require(tensor->numel() == expected, name, " must have ", expected, " elements, got ",
            tensor->numel());
    const Sizes sizes = tensor->sizes(), strides = tensor->strides();
    require(
        is_dense(sizes, strides, contiguous_axis) || is_dense(sizes, strides, channels_last_axis),
        name, " must be contiguous");
    return data<P>(*tensor, name);
  }

 private:
  static void check_type(const Tensor& tensor, const char* name, ScalarType type) {
    require(tensor.scalar_type() == type, name, " must have dtype ", type, ", got ",
            tensor.scalar_type());
  }

  template <class P>
  P* data(const Tensor& tensor, const char* name) const {
    require(cuda_ ? tensor.is_cuda() && tensor.get_device_index() == device_ : tensor.is_cpu(),
            name, " must be on the input's device");
    P* pointer;
    if constexpr (std::is_const_v<P>) {
      pointer = static_cast<P*>(tensor.const_data_ptr());
    } else {
      pointer = static_cast<P*>(tensor.mutable_data_ptr());
    }
    // A freed storage leaves a tensor its shape, and a null pointer plus its offset.
    const uintptr_t offset = tensor.storage_offset() * tensor.element_size();
    require(reinterpret_cast<uintptr_t>(pointer) > offset || tensor.numel() == 0, "the storage of ",
            name, " has been freed");
    return pointer;
  }

  Sizes sizes_, strides_;
  ScalarType type_;
  bool cuda_;
  int device_;
  Shape shape_;
};

}  // namespace torchnorm
