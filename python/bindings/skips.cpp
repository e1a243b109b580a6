// Skip connections between layers.
#include "bindings.h"

#include <pybind11/operators.h>

#include "headrace/pipeline/skip.h"
#include "headrace/pipeline/stash.h"

namespace headrace::python {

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

}  // namespace headrace::python
