// The parts of the extension module headrace._C. python/headrace/_C.pyi describes it.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace headrace::python {

namespace py = pybind11;

void bind_schedule(py::module_& module);
void bind_pipeline(py::module_& module);

}  // namespace headrace::python
