// Streams of any device, the CPU included, and CUDA graphs.
#include "bindings.h"

#include "headrace/comm/device_graph.h"
#include "headrace/comm/streams.h"

namespace headrace::python {
namespace {

// `torch.cuda.CUDAGraph`, which every supported release has.
class PythonGraph final : public comm::DeviceGraph {
 public:
  PythonGraph() {
    const py::gil_scoped_acquire gil;
    graph_ = share(py::module_::import("torch.cuda").attr("CUDAGraph")());
  }

  void begin_capture(const DeviceGraph* sibling) override {
    const py::gil_scoped_acquire gil;
    const auto* other = dynamic_cast<const PythonGraph*>(sibling);
    const py::object pool = other != nullptr ? borrow(other->graph_).attr("pool")() : py::none();
    borrow(graph_).attr("capture_begin")(py::arg("pool") = pool,
                                         py::arg("capture_error_mode") = "thread_local");
  }
  void end_capture() override { call("capture_end"); }
  void replay() override { call("replay"); }

 private:
  void call(const char* method) const {
    const py::gil_scoped_acquire gil;
    borrow(graph_).attr(method)();
  }

  std::shared_ptr<const void> graph_;
};

}  // namespace

void bind_streams(py::module_& module) {
  comm::set_graph_maker(c10::kCUDA, [] { return std::make_unique<PythonGraph>(); });
  module.def("new_stream", &comm::new_stream, py::arg("device"));
  module.def("current_stream", &comm::current_stream, py::arg("device"));
  module.def("default_stream", &comm::default_stream, py::arg("device"));
  module.def("wait_stream", &comm::wait_stream, py::arg("source"), py::arg("target"),
             py::call_guard<py::gil_scoped_release>());
  module.def("record_stream", &comm::record_stream, py::arg("tensor"), py::arg("stream"));
}

}  // namespace headrace::python
