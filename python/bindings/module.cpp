// The module itself: its versions, errors and warnings.
#include "bindings.h"

#include "headrace/base/error.h"
#include "headrace/base/version.h"

namespace headrace::python {
namespace {

void warn_in_python(const std::string& message) {
  const py::gil_scoped_acquire gil;
  constexpr int kCallerOfPipeline = 2;
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), kCallerOfPipeline) != 0) {
    throw py::error_already_set();
  }
}

void bind_errors(py::module_& module) {
  const auto& error = py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_local_exception<CaptureError>(module, "CaptureError", error);
  const auto& argument_error = py::register_local_exception<ArgumentError>(
      module, "ArgumentError", py::make_tuple(error, py::handle(PyExc_ValueError)));
  py::register_local_exception<SkipError>(
      module, "SkipError", py::make_tuple(argument_error, py::handle(PyExc_TypeError)));
  for (const char* name : {"Error", "CaptureError", "ArgumentError", "SkipError"}) {
    module.attr(name).attr("__module__") = "headrace";
  }
  set_warning_handler(warn_in_python);
}

}  // namespace
}  // namespace headrace::python

PYBIND11_MODULE(_C, module) {
  module.attr("version") = headrace::kVersion;
  headrace::python::bind_errors(module);
  headrace::python::bind_groups(module);
  headrace::python::bind_schedule(module);
  headrace::python::bind_compile(module);
  headrace::python::bind_shard(module);
  headrace::python::bind_pipeline(module);
  headrace::python::bind_checkpoint(module);
  headrace::python::bind_skips(module);
  headrace::python::bind_stage_backward(module);
  headrace::python::bind_clocked(module);
  headrace::python::bind_stages(module);
  headrace::python::bind_local_stages(module);
  headrace::python::bind_streams(module);
}
