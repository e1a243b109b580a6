// The pipeline's engine. It runs without the GIL, and takes it only to run the model's own code.
#include "bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>

#include "headrace/dispatch/keys.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/withholding.h"
#include "headrace/pipeline/engine.h"
#include "headrace/runtime/stale.h"

namespace headrace::python {
namespace {

using pipeline::Call;
using pipeline::Engine;

struct Gathering {
  std::shared_ptr<void> whole;
};

template <class Method, class... Arguments>
auto without_gil(Method method, Engine& engine, py::handle source, Arguments... arguments) {
  const Call call = to_call(source);
  const py::gil_scoped_release released;
  return (engine.*method)(call, arguments...);
}

void set_mesh(PipelineOptions& options,
              const std::variant<std::monostate, std::string, Mesh, AxisSizes>& mesh) {
  if (const auto* word = std::get_if<std::string>(&mesh)) options.mesh = word->c_str();
  if (const auto* given = std::get_if<Mesh>(&mesh)) options.mesh = *given;
  if (const auto* sizes = std::get_if<AxisSizes>(&mesh)) options.mesh = *sizes;
}

void bind_options(py::module_& module) {
  py::class_<PipelineOptions>(module, "PipelineOptions")
      .def(py::init<>())
      .def_readwrite("ranks", &PipelineOptions::ranks)
      .def_readwrite("devices", &PipelineOptions::devices)
      .def_readwrite("group", &PipelineOptions::group)
      .def_property("mesh", nullptr, &set_mesh)
      .def_readwrite("weights", &PipelineOptions::weights)
      .def_readwrite("timeout", &PipelineOptions::timeout)
      .def_readwrite("microbatches", &PipelineOptions::microbatches)
      .def_readwrite("split", &PipelineOptions::split)
      .def_readwrite("schedule", &PipelineOptions::schedule)
      .def_readwrite("memory", &PipelineOptions::memory)
      .def_readwrite("compile", &PipelineOptions::compile)
      .def_readwrite("checkpoint", &PipelineOptions::checkpoint)
      .def_readwrite("per_microbatch", &PipelineOptions::per_microbatch)
      .def_readwrite("fully_shard", &PipelineOptions::fully_shard)
      .def_readwrite("memory_limit", &PipelineOptions::memory_limit)
      .def_readwrite("static", &PipelineOptions::is_static)
      .def_readwrite("reduction", &PipelineOptions::reduction)
      .def_readwrite("deferred_batch_norm", &PipelineOptions::deferred_batch_norm);
}

}  // namespace

void bind_pipeline(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> released;
  bind_options(module);
  py::class_<Gathering>(module, "Gathering").def("end", [](Gathering& self) {
    self.whole.reset();
  });
  py::class_<Engine>(module, "Engine", JoinsThreads())
      .def(py::init<const PipelineOptions&, const std::optional<Group>&, checkpoint::Conversion>(),
           py::arg("options"), py::arg("launched") = py::none(), py::arg("conversion") = py::none())
      .def("prepare",
           [](Engine& engine, py::handle call) { without_gil(&Engine::prepare, engine, call); })
      .def("verify",
           [](Engine& engine, py::handle call, std::optional<double> tolerance) {
             without_gil(&Engine::verify, engine, call, tolerance);
           })
      .def("accumulate",
           [](Engine& engine, const py::list& sources, double loss_scale) {
             std::vector<Call> calls;
             for (const py::handle source : sources) calls.push_back(to_call(source));
             const py::gil_scoped_release without_gil;
             return engine.accumulate(calls, loss_scale);
           })
      .def("step",
           [](Engine& engine, py::handle call, double loss_scale) {
             return without_gil(&Engine::step, engine, call, loss_scale);
           })
      .def("forward",
           [](Engine& engine, py::handle call) {
             const pipeline::Forwarded result = without_gil(&Engine::forward, engine, call);
             return py::make_tuple(result.outputs, borrow(result.structure));
           })
      .def("withdraw", &Engine::withdraw, released)
      .def("held",
           [](const Engine& engine, std::string_view caller, const py::iterable& parameters) {
             std::vector<std::string> names;
             for (const auto& each : engine.held(caller, to_named(parameters)))
               names.push_back(each.name);
             return names;
           })
      .def("clip_grad_norm",
           [](const Engine& engine, const py::iterable& parameters, double max_norm) {
             const std::vector<graph::NamedTensor> named = to_named(parameters);
             const py::gil_scoped_release without_gil;
             return engine.clip_grad_norm(named, max_norm);
           })
      .def("gather",
           [](Engine& engine, py::handle call) {
             return Gathering{without_gil(&Engine::gather, engine, call)};
           })
      .def("joins_replicas", &Engine::joins_replicas)
      .def("tell_replicas",
           [](Engine& engine, const std::string& caller, const std::string& bytes) {
             std::vector<std::string> all;
             {
               const py::gil_scoped_release unlocked;
               all = engine.tell_replicas(caller, bytes);
             }
             return std::vector<py::bytes>(all.begin(), all.end());
           })
      .def("finish_save", &Engine::finish_save, released)
      .def("leave_save", &Engine::leave_save, released)
      .def("spans_processes", &Engine::spans_processes)
      .def("plan", &Engine::plan, released)
      .def("steps", &Engine::steps)
      .def("trace", &Engine::trace, released)
      .def("recapture", &Engine::recapture, released);
  module.def("mark", &graph::mark);
  module.def("reveal", &graph::reveal, released);
  module.def("is_phantom", &dispatch::is_phantom);
  module.def("outdate_gathered", &runtime::outdate_gathered);
  module.def("stale_error", &runtime::stale_error);
  module.def("dispatch_keys", [] {
    return std::pair(static_cast<int>(dispatch::kEntryKey), static_cast<int>(dispatch::kKernelKey));
  });
  module.def("give_back", &dispatch::give_back);
}

}  // namespace headrace::python
