// The module itself: its version, errors, warnings and Ctrl-C.
#include "bindings.h"

#include <pybind11/eval.h>
#include <torch/csrc/Exceptions.h>

#include "headrace/base/error.h"
#include "headrace/base/interrupt.h"
#include "headrace/base/version.h"
#include "headrace/comm/group.h"

namespace headrace::python {
namespace {

void warn_in_python(const std::string& message) {
  const py::gil_scoped_acquire gil;
  constexpr int kCallerOfPipeline = 2;
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), kCallerOfPipeline) != 0) {
    throw py::error_already_set();
  }
}

// Only the main thread gets signals, so no other takes the GIL to ask.
void heed_signals() {
  const auto main =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  set_interrupt_check([main] {
    if (PyThread_get_thread_ident() != main || Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
}

// Bytes from another rank need not be UTF-8.
py::object lenient_text(const std::string& text) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

// On the rank that has failed, the Python exception that it failed with.
py::object cause_of(const RankError& error) {
  try {
    std::rethrow_if_nested(error);
  } catch (const py::error_already_set& cause) {
    return cause.value();
  } catch (python_error& cause) {  // from autograd's engine
    cause.restore();
    return py::error_already_set().value();
  } catch (...) {  // NOLINT(bugprone-empty-catch): its text is in the error's own
  }
  return {};
}

void bind_rank_error(py::module_& module) {
  static const py::handle type =
      py::exception<RankError>(module, "RankError", module.attr("Error")).release();
  type.attr("__module__") = "headrace";
  type.attr("__doc__") = "Another rank has failed, died or fallen silent. `rank` is its number.";
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const RankError& error) {
      const py::object raised = type(lenient_text(error.what()));
      raised.attr("rank") = error.rank();
      if (const py::object cause = cause_of(error)) raised.attr("__cause__") = cause;
      py::set_error(type, raised);
    }
  });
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
  bind_rank_error(module);
  set_warning_handler(warn_in_python);
}

}  // namespace

void settle_async_exceptions() {
  const py::object nothing = py::eval("lambda: None", py::dict());  // raises one that is pending
  PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), PyExc_GeneratorExit);
  try {
    nothing();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_GeneratorExit)) throw;
  }
}

}  // namespace headrace::python

PYBIND11_MODULE(_C, module) {
  module.attr("version") = headrace::kVersion;
  headrace::python::bind_errors(module);
  headrace::python::heed_signals();
  headrace::python::bind_communicator(module);
  headrace::python::bind_groups(module);
  headrace::python::bind_schedule(module);
  headrace::python::bind_compile(module);
  headrace::python::bind_shard(module);
  headrace::python::bind_pipeline(module);
  headrace::python::bind_plan(module);
  headrace::python::bind_checkpoint(module);
  headrace::python::bind_skips(module);
  headrace::python::bind_stage_backward(module);
  headrace::python::bind_clocked(module);
  headrace::python::bind_stages(module);
  headrace::python::bind_local_stages(module);
  headrace::python::bind_streams(module);
}
