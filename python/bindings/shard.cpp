// Sharded tensors, their placements and the view rules.
#include "bindings.h"

#include "headrace/base/text.h"
#include "headrace/shard/agreement.h"
#include "headrace/shard/local_shard.h"
#include "headrace/shard/shard.h"

namespace headrace::python {
namespace {

// `arguments_of` gives what the constructor takes.
template <class Kind, class Arguments>
py::class_<Kind> bind_placement(py::module_& module, const char* name, const char* doc,
                                Arguments arguments_of) {
  py::class_<Kind> kind(module, name, doc);
  kind.def("__eq__", &Kind::operator==, py::is_operator())
      .def("__hash__", [](const Kind& self) { return py::hash(py::str(concat(Placement(self)))); })
      .def("__repr__", [](const Kind& self) { return concat(Placement(self)); })
      .def("__reduce__",
           [arguments_of](const Kind& self) {
             return py::make_tuple(py::type::of<Kind>(), arguments_of(self));
           })
      .attr("__module__") = "headrace";
  return kind;
}

using CutFields = std::tuple<int64_t, std::vector<int64_t>, int64_t, int, int, int>;

std::vector<CutFields> fields_of(const FactorShard& shard) {
  std::vector<CutFields> fields;
  fields.reserve(shard.cuts.size());
  for (const auto& [dim, factors, index, ways, stride, order] : shard.cuts) {
    fields.emplace_back(dim, factors, index, ways, stride, order);
  }
  return fields;
}

void bind_placements(py::module_& module) {
  bind_placement<Replicate>(module, "Replicate", "Every rank holds the same values.",
                            [](const Replicate& /*self*/) { return py::tuple(); })
      .def(py::init());
  bind_placement<Shard>(module, "Shard", "The dimension is cut as by `Tensor.chunk`.",
                        [](const Shard& self) { return py::make_tuple(self.dim); })
      .def(py::init<int64_t>(), py::arg("dim"))
      .def_readonly("dim", &Shard::dim);
  bind_placement<Partial>(module, "Partial",
                          "The tensor is the sum, avg, product, min or max of the ranks' shards.",
                          [](const Partial& self) { return py::make_tuple(self.op); })
      .def(py::init<std::string>(), py::arg("op") = "sum")
      .def_readonly("op", &Partial::op);
  bind_placement<FactorShard>(
      module, "FactorShard", "Views `dim` as `factors`, and cuts the one at `index`.",
      [](const FactorShard& self) { return py::make_tuple(fields_of(self)); })
      .def(py::init([](int64_t dim, std::vector<int64_t> factors, int64_t index) {
             return FactorShard{{{dim, std::move(factors), index}}};
           }),
           py::arg("dim"), py::arg("factors"), py::arg("index"))
      .def(py::init([](const std::vector<CutFields>& cuts) {
             FactorShard shard;
             for (const auto& [dim, factors, index, ways, stride, order] : cuts) {
               shard.cuts.push_back({dim, factors, index, ways, stride, order});
             }
             return shard;
           }),
           py::arg("cuts"))
      .def_property_readonly("cuts", fields_of);
}

// The kind's number, the inputs, the number and the group's shape, for headrace/views.py.
py::list to_tuples(const views::DimMap& map) {
  py::list dims;
  for (const views::Dim& dim : map) {
    dims.append(py::make_tuple(static_cast<int>(dim.kind), to_tuples(dim.inputs), dim.number,
                               dim.group_shape));
  }
  return dims;
}

// PyTorch keeps the GIL for a few reads, such as that of a tensor given as a number.
void communicate_without_gil(c10::function_ref<void()> work) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  work();
}

}  // namespace

void bind_shard(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  shard::set_communication_wrapper(communicate_without_gil);
  bind_placements(module);
  module.def("view_groups", [](const views::Sizes& from, const views::Sizes& to) {
    return to_tuples(views::view_groups(from, to));
  });
  module.def("dim_map", [](std::string_view name, const views::Sizes& shape,
                           const std::vector<views::Sizes>& arguments) {
    return to_tuples(views::dim_map(name, shape, arguments));
  });
  module.def("distribute_tensor", distribute_tensor, without_gil);
  module.def("from_local", from_local, without_gil);
  module.def("to_local", to_local, without_gil);
  module.def("full_tensor", full_tensor, without_gil);
  module.def("redistribute", redistribute, without_gil);
  module.def("shard_tensors", shard_tensors, without_gil);
  module.def("register_rule", register_rule, without_gil);
  module.def("is_sharded", is_sharded);
  module.def("placements", placements);
  module.def("mesh_of", mesh_of);
  module.def("local_ranges", local_ranges);
  module.def("stored_shard", [](const at::Tensor& tensor) {
    const shard::LocalShard* local_shard = shard::LocalShard::of(tensor);
    return local_shard != nullptr ? local_shard->stored() : tensor;
  });
  py::class_<CollectiveCount>(module, "CollectiveCount",
                              "The collectives in which this rank has moved tensors' elements.")
      .def(py::init())
      .def("stop", &CollectiveCount::stop)
      .def_property_readonly("counts", &CollectiveCount::counts)
      .def_property_readonly("total", &CollectiveCount::total)
      .def_property_readonly("handshakes", &CollectiveCount::handshakes);
}

}  // namespace headrace::python
