// The Python functions that native code calls on its cold paths, and the errors it raises.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "core/owned.h"
#include "python/gil.h"

namespace lt {

namespace py = pybind11;

// Set once, by cublaslt_py._dispatch, which describes each.
struct Hooks {
  py::object classify;
  py::object stream_handle;
  py::object start;
  py::object make_plan;
  py::object call_on_host;
  py::object call_compiled;
  py::object allocate_scratch;
  py::object status_error;
  py::object explained;
  py::object argument_error;
  py::object recorder_type;
};

inline Hooks& hooks() { return immortal<Hooks>(); }

inline py::object steal_or_throw(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// pybind11's own call would build a tuple, and would not survive the end of its thread.
template <class... Handles>
py::object call(py::handle function, const Handles&... arguments) {
  PyObject* pointers[] = {nullptr, arguments.ptr()...};  // NOLINT(modernize-avoid-c-arrays)
  return steal_or_throw(vectorcall(function.ptr(), pointers + 1,
                                   sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET));
}

inline py::object to_python(const Failure& failure) {
  return hooks().status_error(failure.library == Library::cublas, failure.status, failure.what(),
                              failure.function);
}

inline void set_error(py::handle error) {
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
}

[[noreturn]] inline void refuse(const std::string& message) {
  PyErr_SetString(hooks().argument_error.ptr(), message.c_str());
  throw py::error_already_set();
}

}  // namespace lt
