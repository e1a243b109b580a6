// What headrace.compat.sync runs on.
#include "bindings.h"

#include "headrace/pipeline/eager/clocked.h"
#include "headrace/pipeline/eager/recomputation.h"
#include "headrace/pipeline/options.h"
#include "headrace/schedule/balance.h"
#include "headrace/schedule/clock.h"

namespace headrace::python {

void bind_clocked(py::module_& module) {
  using pipeline::ClockedPipeline;
  py::class_<ClockedPipeline>(module, "ClockedPipeline", JoinsThreads())
      .def(py::init<const PipelineOptions&>())
      .def("forward", [](ClockedPipeline& self, py::handle source, Tensors weights,
                         const std::vector<Tensors>& microbatches, bool may_recompute) {
        detail::Chain chain = to_chain(source);
        std::vector<detail::Value> values;
        {
          const py::gil_scoped_release released;
          values = self.forward(std::move(chain), std::move(weights), microbatches, may_recompute);
        }
        py::list outputs;
        for (const detail::Value& value : values) {
          outputs.append(py::make_tuple(value.tensors, borrow(value.structure)));
        }
        return outputs;
      });
  module.def("clock_cycles", &schedule::clock_cycles);
  module.def("balance", [](const std::vector<double>& costs, int parts) {
    return schedule::balance(costs, {}, parts);
  });
  module.def("is_checkpointing",
             [] { return pipeline::current_run() == pipeline::Run::checkpointing; });
  module.def("is_recomputing",
             [] { return pipeline::current_run() == pipeline::Run::recomputing; });
}

}  // namespace headrace::python
