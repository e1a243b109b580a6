// Plans, clusters, and the planner's calls that need no pipeline.
#include "bindings.h"

#include <pybind11/stl/filesystem.h>

#include "headrace/base/text.h"
#include "headrace/pipeline/layout_choice.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/shard/auto_sharding.h"

namespace headrace::python {
namespace {

using MaybeRate = std::optional<double>;

Cluster make_cluster(int machines, int gpus, const std::string& kind,
                     const std::optional<std::variant<double, std::string>>& memory,
                     MaybeRate flops, MaybeRate float32_flops, MaybeRate bandwidth,
                     std::optional<Link> link, std::optional<Link> network) {
  Cluster cluster(machines, gpus, kind);
  if (memory) cluster.memory = static_cast<double>(plan::bytes_in("The cluster's memory", *memory));
  cluster.flops = flops.value_or(cluster.flops);
  cluster.float32_flops = float32_flops.value_or(cluster.float32_flops);
  cluster.bandwidth = bandwidth.value_or(cluster.bandwidth);
  cluster.link = link.value_or(cluster.link);
  cluster.network = network.value_or(cluster.network);
  cluster.check();
  return cluster;
}

void bind_cluster(py::module_& module) {
  py::class_<Link>(module, "Link", "A GPU's bytes a second in one direction, and the latency.")
      .def(py::init<double, double>(), py::arg("bandwidth"), py::arg("latency") = 10e-6)
      .def_readonly("bandwidth", &Link::bandwidth)
      .def_readonly("latency", &Link::latency)
      .attr("__module__") = "headrace";
  py::class_<Cluster>(module, "Cluster",
                      "Machines of one kind of GPU, whose figures may be replaced.")
      .def(py::init(&make_cluster), py::arg("machines"), py::arg("gpus"), py::arg("kind"),
           py::kw_only(), py::arg("memory") = py::none(), py::arg("flops") = py::none(),
           py::arg("float32_flops") = py::none(), py::arg("bandwidth") = py::none(),
           py::arg("link") = py::none(), py::arg("network") = py::none())
      .def(py::init<std::string_view>(), py::arg("text"))
      .def_readonly("machines", &Cluster::machines)
      .def_readonly("gpus", &Cluster::gpus)
      .def_readonly("kind", &Cluster::kind)
      .def_readonly("memory", &Cluster::memory)
      .def_readonly("flops", &Cluster::flops)
      .def_readonly("float32_flops", &Cluster::float32_flops)
      .def_readonly("bandwidth", &Cluster::bandwidth)
      .def_readonly("link", &Cluster::link)
      .def_readonly("network", &Cluster::network)
      .def("__repr__", &concat<Cluster>)
      .attr("__module__") = "headrace";
}

void bind_plan_parts(py::module_& module) {
  py::class_<StagePlan>(module, "StagePlan")
      .def_readonly("rank", &StagePlan::rank)
      .def_readonly("device", &StagePlan::device)
      .def_readonly("parameters", &StagePlan::parameters)
      .def_readonly("saved_bytes", &StagePlan::saved_bytes)
      .def_readonly("share", &StagePlan::share)
      .def_readonly("memory_budget", &StagePlan::memory_budget)
      .def("__repr__", [](const StagePlan& stage) {
        return concat("<stage on rank ", stage.rank, ": ", join(stage.parameters), '>');
      });
  py::class_<MemoryUse>(module, "MemoryUse")
      .def_readonly("weights", &MemoryUse::weights)
      .def_readonly("gradients", &MemoryUse::gradients)
      .def_readonly("optimizer", &MemoryUse::optimizer)
      .def_readonly("activations", &MemoryUse::activations)
      .def_property_readonly("total", &MemoryUse::total);
  py::class_<LayoutChoice>(module, "LayoutChoice")
      .def_readonly("cluster", &LayoutChoice::cluster)
      .def_readonly("fully_shard", &LayoutChoice::fully_shard)
      .def_readonly("experts", &LayoutChoice::experts)
      .def_readonly("memory_limit", &LayoutChoice::memory_limit)
      .def_readonly("alternatives", &LayoutChoice::alternatives)
      .def_readonly("code", &LayoutChoice::code);
}

}  // namespace

void bind_plan(py::module_& module) {
  bind_cluster(module);
  bind_plan_parts(module);
  const auto mesh_of = [](const Plan& plan) { return py::dict(py::cast(plan.mesh)); };
  py::class_<Plan>(module, "Plan")
      .def_readonly("stages", &Plan::stages)
      .def_readonly("schedule", &Plan::schedule)
      .def_readonly("bubble", &Plan::bubble)
      .def_readonly("barriers", &Plan::barriers)
      .def_property_readonly("mesh", mesh_of)
      .def_readonly("peak_bytes", &Plan::peak_bytes)
      .def_readonly("memory", &Plan::memory)
      .def_readonly("seconds", &Plan::seconds)
      .def_readonly("choice", &Plan::choice)
      .def("trace", &Plan::trace, py::arg("path"))
      .def("__repr__", &concat<Plan>);
  module.def("asks_launcher", &pipeline::asks_launcher);
  module.def("dry_run",
             [](py::handle source, const Cluster& cluster, const PipelineOptions& options) {
               const pipeline::Call call = to_call(source);
               const py::gil_scoped_release released;
               return pipeline::plan_for_cluster(call, cluster, options);
             });
  module.def("find_sharding", [](py::handle source, const Mesh& mesh, const std::string& plan) {
    const pipeline::Call call = to_call(source);
    const py::gil_scoped_release released;
    graph::Tensors tensors;
    for (const pipeline::Input& input : call.inputs) tensors.push_back(input.tensor.contiguous());
    return shard::find_sharding(call.subject, pipeline::named_arguments(call, tensors), mesh, plan);
  });
}

}  // namespace headrace::python
