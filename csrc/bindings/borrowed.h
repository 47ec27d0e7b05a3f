// A Python tensor, read through DLPack's C interface for the length of one call.
//
// The dispatcher takes ten times as long over an operator's arguments as the kernels take over a
// small input. This reaches the same code without it, for tensors that need nothing from it.
#pragma once

// torch marks its copy of this header as outside its stable ABI. It uses nothing of torch's, and
// DLPack has a version of its own, which borrow() checks.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/pybind11.h>

#include <numeric>

#include "bindings/arguments.h"

namespace torchnorm {

// The members are those of torch::stable::Tensor that arguments.h uses.
class Borrowed {
 public:
  // False for anything but an ordinary dense tensor on the CPU or a CUDA device.
  bool borrow(pybind11::handle object) {
    const Torch& torch = Torch::get();
    const auto type = pybind11::type::handle_of(object);
    if (!type.is(torch.tensor) && !type.is(torch.parameter)) return false;
    if (torch.exchange->header.version.major != DLPACK_MAJOR_VERSION) return false;
    if (torch.exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor_) != 0) {
      PyErr_Clear();  // it has no storage, or is sparse or nested
      return false;
    }
    if (!tensor_.data || !(is_cpu() || is_cuda()) || scalar_type() == ScalarType::Undefined)
      return false;
    storage_offset_ = call(torch.storage_offset, object).cast<int64_t>();
    return call(torch.is_neg, object).ptr() == Py_False;
  }

  Sizes sizes() const { return {tensor_.shape, static_cast<size_t>(tensor_.ndim)}; }
  Sizes strides() const { return {tensor_.strides, static_cast<size_t>(tensor_.ndim)}; }
  int64_t numel() const {
    return std::accumulate(sizes().begin(), sizes().end(), int64_t{1}, std::multiplies());
  }
  int64_t element_size() const { return tensor_.dtype.bits / 8; }
  int64_t storage_offset() const { return storage_offset_; }

  bool is_cpu() const { return tensor_.device.device_type == kDLCPU; }
  bool is_cuda() const { return tensor_.device.device_type == kDLCUDA; }
  int get_device_index() const { return tensor_.device.device_id; }

  void* mutable_data_ptr() const { return static_cast<char*>(tensor_.data) + tensor_.byte_offset; }
  const void* const_data_ptr() const { return mutable_data_ptr(); }

  // Undefined for a type that no argument has.
  ScalarType scalar_type() const {
    const auto is = [&](DLDataTypeCode code, int bits) {
      return tensor_.dtype.code == code && tensor_.dtype.bits == bits;
    };
    return is(kDLFloat, 32)    ? ScalarType::Float
           : is(kDLFloat, 64)  ? ScalarType::Double
           : is(kDLFloat, 16)  ? ScalarType::Half
           : is(kDLBfloat, 16) ? ScalarType::BFloat16
           : is(kDLInt, 64)    ? ScalarType::Long
           : is(kDLUInt, 8)    ? ScalarType::Byte
           : is(kDLBool, 8)    ? ScalarType::Bool
                               : ScalarType::Undefined;
  }

 private:
  // Never released, since the interpreter may be gone before a static is destroyed.
  struct Torch {
    pybind11::handle tensor, parameter, storage_offset, is_neg;
    const DLPackExchangeAPI* exchange;

    static const Torch& get() {
      PYBIND11_CONSTINIT static pybind11::gil_safe_call_once_and_store<Torch> storage;
      return storage.call_once_and_store_result(look_up).get_stored();
    }

    static Torch look_up() {
      const auto keep = [](pybind11::object object) { return object.release(); };
      const auto torch = pybind11::module_::import("torch");
      const pybind11::handle tensor = keep(torch.attr("Tensor"));
      const pybind11::capsule exchange = tensor.attr("__dlpack_c_exchange_api__");
      return {tensor, keep(torch.attr("nn").attr("Parameter")), keep(tensor.attr("storage_offset")),
              keep(tensor.attr("is_neg")), exchange.get_pointer<DLPackExchangeAPI>()};
    }
  };

  static pybind11::object call(pybind11::handle method, pybind11::handle object) {
    PyObject* result = PyObject_CallOneArg(method.ptr(), object.ptr());
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  DLTensor tensor_;
  int64_t storage_offset_;
};

}  // namespace torchnorm

template <>
struct pybind11::detail::type_caster<torchnorm::Borrowed> {
  PYBIND11_TYPE_CASTER(torchnorm::Borrowed, const_name("torch.Tensor"));
  bool load(handle object, bool) { return value.borrow(object); }
};
