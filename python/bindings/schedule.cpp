// Schedules.
#include "bindings.h"

#include <pybind11/stl/filesystem.h>

#include "headrace/base/text.h"
#include "headrace/schedule/csv.h"
#include "headrace/schedule/generate.h"

namespace headrace::python {
namespace {

constexpr const char* kPathOrTextDoc =
    "Reads PyTorch's schedule CSV. A str that names no file is the CSV itself if it holds a line "
    "break or a comma, or is one cell. Any other str, and any os.PathLike, is a path.";

Schedule from_path_or_text(const py::str& source) {
  const std::string bytes = py::bytes(source.attr("encode")("utf-8", "surrogateescape"));
  std::error_code too_long;
  const bool is_text = schedule::looks_like_csv(bytes) && !std::filesystem::exists(bytes, too_long);
  return is_text ? Schedule::from_csv(bytes) : Schedule::load(bytes);
}

}  // namespace

void bind_schedule(py::module_& module) {
  py::enum_<Pass>(module, "Pass")
      .value("F", Pass::forward)
      .value("I", Pass::input_gradient)
      .value("W", Pass::weight_gradient)
      .value("B", Pass::backward);
  py::class_<Action>(module, "Action")
      .def(py::init<int, Pass, int>(), py::arg("stage"), py::arg("kind"), py::arg("microbatch"))
      .def_readonly("stage", &Action::stage)
      .def_readonly("kind", &Action::pass)
      .def_readonly("microbatch", &Action::microbatch)
      .def("__eq__", &Action::operator==, py::is_operator())
      .def("__hash__", [](const Action& action) { return py::hash(py::str(concat(action))); })
      .def("__repr__", &concat<Action>);
  py::class_<Schedule>(module, "Schedule")
      .def(py::init<std::vector<std::vector<Action>>, std::string>(), py::arg("rows"),
           py::arg("name") = "custom")
      .def(py::init(&from_path_or_text), py::arg("path_or_text"), kPathOrTextDoc)
      .def(py::init(&Schedule::load), py::arg("path_or_text"))
      .def_static("from_csv", &Schedule::from_csv, py::arg("text"), py::arg("name") = "custom")
      .def_static("load", &Schedule::load, py::arg("path"))
      .def("__eq__", &Schedule::operator==, py::is_operator())
      .def("__hash__", [](const Schedule& schedule) { return py::hash(py::str(schedule.csv())); })
      .def_property_readonly("name", &Schedule::name)
      .def_property_readonly("ranks", &Schedule::ranks)
      .def_property_readonly("stages", &Schedule::stages)
      .def_property_readonly("microbatches", &Schedule::microbatches)
      .def("rank_of", &Schedule::rank_of, py::arg("stage"))
      .def("actions", &Schedule::actions, py::arg("rank"))
      .def("csv", &Schedule::csv)
      .def("__repr__", [](const Schedule& schedule) {
        return concat("<Schedule ", schedule.name(), ": ", counted(schedule.ranks(), "rank"), ", ",
                      counted(schedule.microbatches(), "micro-batch"), '>');
      });
  module.def("make_schedule", &make_schedule, py::arg("name"), py::arg("ranks"),
             py::arg("microbatches"), py::arg("stages_per_rank") = py::none());
  module.def("on_one_rank", &schedule::on_one_rank);
}

}  // namespace headrace::python
