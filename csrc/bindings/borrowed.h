// A Python tensor, read through DLPack's C interface for the length of one call.
//
// torch's dispatcher takes ten times as long over an operator's arguments as the kernels take over
// a small input. This reaches a tensor's memory without it.
#pragma once

// torch marks its copy of this header as outside its stable ABI. It uses nothing of torch's, and
// DLPack has a version of its own, which is checked below.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <numeric>
#include <span>

#include "bindings/python.h"
#include "common/dtype.h"

namespace torchnorm {

using Sizes = std::span<const int64_t>;

class Borrowed {
 public:
  // Takes None, which is absent, or an ordinary dense tensor on the CPU or a CUDA device.
  Borrowed(py::object object, const char* name) : object_(std::move(object)), name_(name) {
    if (object_.is_none()) return;
    const py::handle type = py::type::handle_of(object_);
    check(type.is(Torch::get().tensor) || type.is(Torch::get().parameter), Reason::kType);
    borrow();
    check(tensor_.device.device_type == kDLCPU || is_cuda(), Reason::kDevice);
    check(call_method<"is_neg">(object_).ptr() == Py_False, Reason::kType);
    check(!is_freed(), Reason::kFreed);
  }

  // One that torch has just made, which needs no checks.
  explicit Borrowed(py::object result) : object_(std::move(result)), name_("a result") {
    if (!object_.is_none()) borrow();
  }

  explicit operator bool() const { return !object_.is_none(); }
  const py::object& object() const { return object_; }
  void check(bool condition, Reason reason) const { require(condition, reason, name_); }

  int64_t rank() const { return tensor_.ndim; }
  Sizes sizes() const { return {tensor_.shape, static_cast<size_t>(rank())}; }
  Sizes strides() const { return {tensor_.strides, static_cast<size_t>(rank())}; }
  int64_t numel() const {
    return std::accumulate(sizes().begin(), sizes().end(), int64_t{1}, std::multiplies());
  }

  bool is_cuda() const { return tensor_.device.device_type == kDLCUDA; }
  int device() const { return is_cuda() ? tensor_.device.device_id : 0; }

  // Null if the tensor is absent.
  void* data() const { return static_cast<char*>(tensor_.data) + tensor_.byte_offset; }

  bool holds(DLDataTypeCode code, int bits) const {
    return tensor_.dtype.code == code && tensor_.dtype.bits == bits;
  }

  // Refuses any but the kernels' four.
  DType dtype() const {
    if (holds(kDLFloat, 32)) return DType::kFloat32;
    if (holds(kDLBfloat, 16)) return DType::kBFloat16;
    if (holds(kDLFloat, 16)) return DType::kFloat16;
    check(holds(kDLFloat, 64), Reason::kDtype);
    return DType::kFloat64;
  }

 private:
  // A freed storage leaves a tensor its shape, and a null pointer plus its offset.
  bool is_freed() const {
    constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;
    const auto address = reinterpret_cast<uintptr_t>(data());
    if (address > kLargestOffset || numel() == 0) return false;
    const auto offset = call_method<"storage_offset">(object_).cast<uintptr_t>();
    return address <= offset * (tensor_.dtype.bits / 8);
  }

  void borrow() {
    static const auto* const exchange =
        py::capsule(Torch::get().tensor.attr("__dlpack_c_exchange_api__"))
            .get_pointer<const DLPackExchangeAPI>();
    if (exchange->header.version.major != DLPACK_MAJOR_VERSION)
      throw std::runtime_error("torchnorm was built for another version of DLPack: reinstall it");
    const bool failed = exchange->dltensor_from_py_object_no_sync(object_.ptr(), &tensor_) != 0;
    if (failed) PyErr_Clear();  // it has no storage, or is sparse or nested
    check(!failed, Reason::kType);
  }

  py::object object_;
  const char* name_;
  DLTensor tensor_{};
};

// The tensor that is the NamedTuple's field of this name.
template <Name kName>
Borrowed borrow(py::handle object) {
  return {field<kName>(object), kName.text};
}

}  // namespace torchnorm
