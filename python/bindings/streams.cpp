// Streams of any device, the CPU included.
#include "bindings.h"

#include "headrace/comm/streams.h"

namespace headrace::python {

void bind_streams(py::module_& module) {
  module.def("new_stream", &comm::new_stream, py::arg("device"));
  module.def("current_stream", &comm::current_stream, py::arg("device"));
  module.def("default_stream", &comm::default_stream, py::arg("device"));
  module.def("wait_stream", &comm::wait_stream, py::arg("source"), py::arg("target"),
             py::call_guard<py::gil_scoped_release>());
  module.def("record_stream", &comm::record_stream, py::arg("tensor"), py::arg("stream"));
}

}  // namespace headrace::python
