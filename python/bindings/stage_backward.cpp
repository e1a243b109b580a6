// The backward pass of one eager stage, whole or in two halves.
#include "bindings.h"

#include "headrace/pipeline/stage_backward.h"

namespace headrace::python {

void bind_stage_backward(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> released;
  const py::class_<WeightPass> weight_pass(module, "WeightPass");
  module.def(
      "stage_backward",
      [](const Tensors& outputs, const MaybeTensors& gradients, const MaybeTensors& inputs) {
        return stage_backward(outputs, with_undefined(gradients), with_undefined(inputs));
      },
      released);
  module.def(
      "stage_backward_input",
      [](const Tensors& outputs, const MaybeTensors& gradients, const MaybeTensors& inputs) {
        InputGradients half =
            stage_backward_input(outputs, with_undefined(gradients), with_undefined(inputs));
        return std::pair(std::move(half.gradients), std::move(half.rest));
      },
      released);
  module.def("stage_backward_weight", &stage_backward_weight, released);
}

}  // namespace headrace::python
