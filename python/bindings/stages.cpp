// The stages between a model's markers, each called on its own.
#include "bindings.h"

#include "headrace/pipeline/engine.h"
#include "headrace/pipeline/stage_call.h"

namespace headrace::python {

void bind_stages(py::module_& module) {
  using graph::StageInput;
  using graph::StageSignature;
  py::class_<StageInput>(module, "StageInput")
      .def_readonly("stage", &StageInput::stage)
      .def_readonly("index", &StageInput::index)
      .def_readonly("sizes", &StageInput::sizes);
  py::class_<StageSignature>(module, "StageSignature")
      .def_readonly("inputs", &StageSignature::inputs)
      .def_readonly("state", &StageSignature::state)
      .def_readonly("marks", &StageSignature::marks);
  module.def("find_stages", [](py::handle source) {
    const pipeline::Call example = to_call(source);
    const py::gil_scoped_release released;
    return pipeline::find_stages(example);
  });
  module.def("forward_stage", [](pipeline::Engine& engine, py::handle source, int stage,
                                 const graph::Tensors& inputs) {
    const pipeline::Call call = pipeline::stage_call(to_call(source), stage, inputs);
    const py::gil_scoped_release released;
    return engine.forward(call).outputs;
  });
}

}  // namespace headrace::python
