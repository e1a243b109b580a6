// Schedules and plans.
#include "bindings.h"

#include "headrace/base/text.h"
#include "headrace/pipeline/plan.h"
#include "headrace/schedule/generate.h"

namespace headrace::python {
namespace {

template <class Value>
std::string printed(const Value& value) {
  return concat(value);
}

void bind_plan(py::module_& module) {
  py::class_<StagePlan>(module, "StagePlan")
      .def_readonly("rank", &StagePlan::rank)
      .def_readonly("parameters", &StagePlan::parameters)
      .def_readonly("share", &StagePlan::share)
      .def("__repr__", [](const StagePlan& stage) {
        return concat("<stage on rank ", stage.rank, ": ", join(stage.parameters), '>');
      });
  py::class_<Plan>(module, "Plan")
      .def_readonly("stages", &Plan::stages)
      .def_readonly("schedule", &Plan::schedule)
      .def_readonly("bubble", &Plan::bubble)
      .def("__repr__", printed<Plan>);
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
      .def("__repr__", printed<Action>);
  py::class_<Schedule>(module, "Schedule")
      .def(py::init<std::vector<std::vector<Action>>, std::string>(), py::arg("rows"),
           py::arg("name") = "custom")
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
             py::arg("microbatches"));
  bind_plan(module);
}

}  // namespace headrace::python
