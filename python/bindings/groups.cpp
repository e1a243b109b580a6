// Groups of ranks, the ways to start or join them, and meshes.
#include "bindings.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <set>

#include "headrace/comm/c10d.h"
#include "headrace/comm/communicator.h"
#include "headrace/comm/launcher.h"
#include "headrace/comm/mesh.h"
#include "headrace/comm/spawn.h"
#include "headrace/comm/world.h"

namespace headrace::python {
namespace {

// A `RankError` becomes C++'s again, so that it is not taken for this rank's own failure.
py::object call_rank(const py::function& main, int rank) {
  try {
    return main(rank);
  } catch (const py::error_already_set& error) {
    if (!error.matches(py::module_::import("headrace._C").attr("RankError")) ||
        !py::hasattr(error.value(), "rank")) {
      throw;
    }
    throw RankError(error.value().attr("rank").cast<int>(), py::str(error.value()));
  }
}

py::list spawn_in_python(int ranks, const py::function& main, bool ordered) {
  py::list results;
  for (int rank = 0; rank < ranks; ++rank) results.append(py::none());
  std::set<unsigned long> threads;  // guarded by the GIL
  const auto run = [&](int rank) {
    const py::gil_scoped_acquire gil;
    threads.insert(PyThread_get_thread_ident());
    results[rank] = call_rank(main, rank);
  };
  const auto interrupt = [&] {
    const py::gil_scoped_acquire gil;
    for (const auto thread : threads) PyThreadState_SetAsyncExc(thread, PyExc_KeyboardInterrupt);
  };
  try {
    const py::gil_scoped_release released;
    comm::spawn_with(ranks, run, {.is_ordered = ordered, .on_interrupt = interrupt});
  } catch (...) {
    settle_async_exceptions();
    throw;
  }
  return results;
}

Mesh mesh_along(const Mesh& mesh, const std::vector<std::string>& names) {
  std::vector<int> axes;
  axes.reserve(names.size());
  for (const std::string& name : names) axes.push_back(*mesh.axis(mesh[name].names().front()));
  return mesh.along(axes);
}

void bind_mesh(py::module_& module) {
  const auto make = [](std::vector<int> shape, std::optional<std::vector<std::string>> names,
                       const py::object& group) {
    const py::module_ groups = py::module_::import("headrace._group");
    const py::object found =
        group.is_none() ? groups.attr("world")() : groups.attr("as_group")(group);
    return Mesh(std::move(shape), std::move(names).value_or(std::vector<std::string>()),
                found.cast<std::optional<Group>>());
  };
  const auto shape = [](const Mesh& mesh) { return py::tuple(py::cast(mesh.shape())); };
  const auto names = [](const Mesh& mesh) { return py::tuple(py::cast(mesh.names())); };
  py::class_<Mesh>(module, "Mesh",
                   "The ranks of a group, by default the world, laid out along named axes.")
      .def(py::init(make), py::arg("shape"), py::arg("names") = py::none(),
           py::arg("group") = py::none())
      .def_property_readonly("shape", shape)
      .def_property_readonly("names", names)
      .def_property_readonly(
          "coordinate", [](const Mesh& mesh) { return py::tuple(py::cast(mesh.coordinate())); })
      .def_property_readonly("group", [](const Mesh& mesh) { return mesh.group(); })
      .def_property_readonly("size", [](const Mesh& mesh) { return mesh.group().size(); })
      .def_property_readonly("rank", [](const Mesh& mesh) { return mesh.group().rank(); })
      .def("__getitem__", &Mesh::operator[])
      .def("__getitem__", mesh_along)
      .def("__eq__", &Mesh::operator==, py::is_operator())
      .def("__hash__", [shape](const Mesh& mesh) { return py::hash(shape(mesh)); })
      .def("__deepcopy__", [](const Mesh& mesh, py::handle /*memo*/) { return mesh; })
      .def("__repr__",
           [shape, names](const Mesh& mesh) {
             return py::str("Mesh({}, names={})").format(shape(mesh), names(mesh));
           })
      .attr("__module__") = "headrace";
}

void bind_processes(py::module_& module) {
  const auto over_c10d = [](c10d::ProcessGroup& group, c10d::Backend* companion,
                            std::vector<int> world_ranks, bool ordered, const py::function& make) {
    const auto make_subgroup = [make = share(make)](c10d::Backend& whole,
                                                    const std::vector<int>& ranks) {
      const py::gil_scoped_acquire gil;
      const py::object made = borrow(make)(whole.getBackendName(), ranks);
      using Pointer = c10::intrusive_ptr<c10d::Backend>;
      return made.is_none() ? Pointer() : Pointer::reclaim_copy(made.cast<c10d::Backend*>());
    };
    const py::gil_scoped_release released;
    return c10d_group(group, {companion, std::move(world_ranks), ordered, make_subgroup});
  };
  const auto leave = [](const std::optional<std::string>& error) {
    comm::leave_worlds(error ? std::make_exception_ptr(Error(*error)) : nullptr);
  };
  module.def("c10d_group", over_c10d);
  module.def("launched_group", &comm::launched_group, WithoutGil());
  module.def("lone_group", &comm::lone_group);
  module.def("has_mpi", &comm::has_mpi);
  module.def("leave_worlds", leave, WithoutGil());
}

}  // namespace

void bind_groups(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("_communicator", &Group::communicator)
      .def("subgroup", &Group::subgroup, py::arg("ranks"));
  bind_mesh(module);
  module.def("spawn", spawn_in_python, py::arg("ranks"), py::arg("main"),
             py::arg("ordered") = false);
  module.def("spawned_group", &comm::spawned_group);
  bind_processes(module);
}

}  // namespace headrace::python
