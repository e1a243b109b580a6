// Compiled functions. They run without the GIL, and take it only to capture the Python code.
#include "bindings.h"

#include "headrace/base/text.h"
#include "headrace/compile/function.h"

namespace headrace::python {
namespace {

// `source` is a `headrace._function_call.FunctionCall`.
template <class Method>
auto call_function(Method method, compile::Function& function, py::handle source) {
  compile::FunctionCall call{.subject = to_subject(source),
                             .inputs = to_named(source.attr("inputs")),
                             .key = source.attr("key").cast<std::string>()};
  const py::gil_scoped_release released;
  return (function.*method)(call);
}

void bind_reports(py::module_& module) {
  py::class_<PassReport>(module, "PassReport")
      .def_readonly("inputs", &PassReport::inputs)
      .def_readonly("outputs", &PassReport::outputs)
      .def_readonly("kernels", &PassReport::kernels)
      .def_readonly("steps", &PassReport::steps)
      .def("__repr__", &concat<PassReport>);
  py::class_<CompileReport>(module, "CompileReport")
      .def_readonly("forward", &CompileReport::forward)
      .def_readonly("backward", &CompileReport::backward)
      .def_readonly("saved_bytes", &CompileReport::saved_bytes)
      .def("__repr__", &concat<CompileReport>);
}

}  // namespace

void bind_compile(py::module_& module) {
  using compile::Function;
  bind_reports(module);
  py::class_<Function>(module, "Function")
      .def(py::init([](std::string partition, std::optional<double> memory_budget, bool is_static) {
        return std::make_unique<Function>(CompileOptions{.partition = std::move(partition),
                                                         .memory_budget = memory_budget,
                                                         .is_static = is_static});
      }))
      .def("call",
           [](Function& function, py::handle call) {
             const graph::Result result = call_function(&Function::call, function, call);
             return py::make_tuple(result.outputs, borrow(result.structure));
           })
      .def("explain",
           [](Function& function, py::handle call) {
             return call_function(&Function::explain, function, call);
           })
      .def("recapture", &Function::recapture, py::call_guard<py::gil_scoped_release>());
  module.def("is_capturing", &compile::is_capturing);
}

}  // namespace headrace::python
