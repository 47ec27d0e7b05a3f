// Reads Python values by name, and asks torch's Python interface for new tensors.
//
// LibTorch's stable ABI cannot hand a tensor to Python. Going through Python also gives a failed
// allocation its usual error.
#pragma once

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

#include "bindings/refusal.h"

namespace torchnorm {

namespace py = pybind11;

template <size_t N>
struct Name {
  char text[N];
  constexpr Name(const char (&name)[N]) { std::copy_n(name, N, text); }
};

// Made once, and never released: the interpreter may be gone before a static is destroyed.
template <Name kName>
PyObject* interned() {
  static PyObject* const name = PyUnicode_InternFromString(kName.text);
  return name;
}

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

template <Name kName>
py::object attribute(py::handle object) {
  return owned(PyObject_GetAttr(object.ptr(), interned<kName>()));
}

// Of a NamedTuple. A name's place in each kind of tuple is looked up once.
template <Name kName>
py::object field(py::handle tuple) {
  static std::vector<std::pair<PyTypeObject*, Py_ssize_t>> places;
  PyTypeObject* const type = Py_TYPE(tuple.ptr());
  auto known = std::ranges::find_if(places, [&](const auto& place) { return place.first == type; });
  if (known == places.end()) {
    const auto place = tuple.attr("_fields").attr("index")(kName.text).template cast<Py_ssize_t>();
    Py_INCREF(type);
    known = places.emplace(places.end(), type, place);
  }
  return owned(Py_XNewRef(PyTuple_GetItem(tuple.ptr(), known->second)));
}

template <Name kName>
bool flag(py::handle tuple) {
  return py::bool_(field<kName>(tuple));
}

// Any other kind of number is refused, for Python to convert or to reject.
inline double real(py::handle value, const char* name) {
  require(PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()), Reason::kValue, name);
  return value.cast<double>();
}

inline int64_t integer(py::handle value, const char* name) {
  require(PyLong_Check(value.ptr()), Reason::kValue, name);
  int overflow;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  require(!overflow, Reason::kValue, name);
  return result;
}

template <Name kName>
py::object call_method(py::handle object) {
  return owned(PyObject_CallMethodNoArgs(object.ptr(), interned<kName>()));
}

// The parts of torch that are used, which are never released either.
struct Torch {
  py::handle tensor, parameter, empty_like, dtype_keyword;
  py::handle float32, float64, uint8, channels_last, channels_last_3d;
  py::handle cudnn, is_deterministic;

  static const Torch& get() {
    PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> storage;
    return storage.call_once_and_store_result(look_up).get_stored();
  }

 private:
  static Torch look_up() {
    const auto torch = py::module_::import("torch");
    const auto keep = [&](const char* name) { return py::object(torch.attr(name)).release(); };
    return {keep("Tensor"),
            py::object(torch.attr("nn").attr("Parameter")).release(),
            keep("empty_like"),
            py::make_tuple(py::handle(interned<"dtype">())).release(),
            keep("float32"),
            keep("float64"),
            keep("uint8"),
            keep("channels_last"),
            keep("channels_last_3d"),
            py::object(torch.attr("backends").attr("cudnn")).release(),
            keep("are_deterministic_algorithms_enabled")};
  }
};

inline py::object empty_like(py::handle tensor) {
  return owned(PyObject_CallOneArg(Torch::get().empty_like.ptr(), tensor.ptr()));
}

// On the device of `tensor`.
template <class... Size>
py::object new_empty(py::handle tensor, py::handle dtype, Size... sizes) {
  const py::tuple shape = py::make_tuple(sizes...);
  PyObject* arguments[] = {tensor.ptr(), shape.ptr(), dtype.ptr()};
  return owned(PyObject_VectorcallMethod(interned<"new_empty">(), arguments, 2,
                                         Torch::get().dtype_keyword.ptr()));
}

}  // namespace torchnorm
