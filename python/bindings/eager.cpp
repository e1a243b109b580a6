// Eager stages' layers, skip connections and split backward passes.
#include "bindings.h"

#include <pybind11/operators.h>

#include "headrace/pipeline/eager/clocked.h"
#include "headrace/pipeline/eager/recomputation.h"
#include "headrace/pipeline/stage_backward.h"
#include "headrace/pipeline/stash.h"
#include "headrace/schedule/balance.h"
#include "headrace/schedule/clock.h"

namespace headrace::python {
namespace {

using detail::Tensors;

// Calls a method of a Python object, from any thread.
template <class Result>
auto method_of(py::handle object, const char* name) {
  return [method = share(object.attr(name))](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    return borrow(method)(arguments...).template cast<Result>();
  };
}

// Autograd leaves a Python exception in the thread's state until it gets to fetch it, so that state
// must outlast each call.
std::shared_ptr<void> attach_thread() {
  const PyGILState_STATE before = PyGILState_Ensure();
  return {PyEval_SaveThread(), [before](PyThreadState* state) {
            PyEval_RestoreThread(state);
            PyErr_Clear();
            PyGILState_Release(before);
          }};
}

// `source` is a `headrace._chain.Layer`.
detail::Layer to_layer(py::handle source) {
  detail::Layer layer{.name = source.attr("name").cast<std::string>(),
                      .parameters = source.attr("parameters").cast<detail::NamedTensors>(),
                      .skips = source.attr("skips").cast<std::vector<detail::Skips>>()};
  if (!source.attr("buffers")().cast<py::list>().empty()) {
    layer.buffers = method_of<detail::NamedTensors>(source, "buffers");
    layer.rebind_buffer = method_of<void>(source, "rebind_buffer");
  }
  return layer;
}

void bind_skips(py::module_& module) {
  py::class_<Namespace>(module, "Namespace", "Lets one name stand for several skip connections.")
      .def(py::init<>())
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression)
      .def(py::self < py::self)   // NOLINT(misc-redundant-expression)
      .def("__hash__", &Namespace::id)
      .def("__repr__", [](const Namespace& self) { return concat("<Namespace ", self.id(), '>'); })
      .def(py::pickle([](const Namespace& self) { return self.id(); },
                      [](uint64_t id) { return Namespace(id); }));
  py::class_<SkipName>(module, "SkipName").def(py::init<std::optional<Namespace>, std::string>());
  py::class_<detail::Skips>(module, "Skips")
      .def(py::init<std::string, std::vector<SkipName>, std::vector<SkipName>>());
  py::class_<SkipLayout>(module, "SkipLayout", "Who sends what to whom.")
      .def(py::init<const std::vector<std::vector<detail::Skips>>&>())
      .def(
          "copy_policy",
          [](const SkipLayout& layout, int partition) {
            py::list policy;
            for (const SkipRoute& route : layout.copy_policy(partition)) {
              policy.append(py::make_tuple(route.source, route.skip.scope, route.skip.name));
            }
            return policy;
          },
          "The source, namespace and name of each tensor that a partition must receive.");
  module.def("verify_skips", &detail::verify_skips);
  module.def("stash", [](const SkipName& skip, const std::optional<at::Tensor>& tensor) {
    pipeline::Stash::current().put(skip, tensor.value_or(at::Tensor()));
  });
  module.def("pop", [](const SkipName& skip) { return pipeline::Stash::current().take(skip); });
}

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

void bind_clocked(py::module_& module) {
  using pipeline::ClockedPipeline;
  py::class_<ClockedPipeline>(module, "ClockedPipeline")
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

}  // namespace

detail::Chain to_chain(py::handle source) {
  detail::Chain chain{.targets = source.attr("targets").cast<size_t>(),
                      .attach_thread = attach_thread};
  for (const py::handle layer : source.attr("layers")) chain.layers.push_back(to_layer(layer));
  chain.run = [run = share(source.attr("run"))](size_t begin, size_t end,
                                                const detail::Value& input) {
    const py::gil_scoped_acquire gil;
    const py::tuple output = borrow(run)(begin, end, input.tensors, borrow(input.structure));
    return detail::Value{.tensors = output[0].cast<Tensors>(), .structure = share(output[1])};
  };
  chain.loss = [loss = method_of<Tensors>(source, "loss")](const detail::Value& output,
                                                           const Tensors& targets) {
    return loss(output.tensors, borrow(output.structure), targets);
  };
  chain.write_structure = [write = method_of<std::string>(source, "write_structure")](
                              const std::shared_ptr<const void>& structure) {
    return write(borrow(structure));
  };
  chain.read_structure = [read = share(source.attr("read_structure"))](const std::string& bytes) {
    const py::gil_scoped_acquire gil;
    return share(borrow(read)(py::bytes(bytes)));
  };
  return chain;
}

void bind_eager(py::module_& module) {
  bind_skips(module);
  bind_stage_backward(module);
  bind_clocked(module);
}

}  // namespace headrace::python
