// Messages between ranks. Only the tests use these, to run every transport through one suite.
#include "bindings.h"

#include "headrace/comm/message.h"

namespace headrace::python {
namespace {

using comm::Communicator;
using comm::Message;

void bind_message(py::module_& module) {
  py::class_<Message>(module, "Message")
      .def(py::init([](const MaybeTensors& tensors, std::string text,
                       const std::optional<std::string>& error, bool may_compact) {
             Message message{.tensors = with_undefined(tensors),
                             .text = std::move(text),
                             .may_compact = may_compact};
             if (error) message.error = std::make_exception_ptr(Error(*error));
             return message;
           }),
           py::arg("tensors") = MaybeTensors(), py::arg("text") = "", py::arg("error") = py::none(),
           py::arg("may_compact") = false)
      .def_readonly("tensors", &Message::tensors)
      .def_property_readonly("text", [](const Message& message) { return py::bytes(message.text); })
      .def("check", [](const Message& message) {
        if (message.error) std::rethrow_exception(message.error);
      });
}

}  // namespace

void bind_communicator(py::module_& module) {
  bind_message(module);
  py::enum_<comm::Reduction>(module, "Reduction")
      .value("sum", comm::Reduction::sum)
      .value("product", comm::Reduction::product)
      .value("minimum", comm::Reduction::minimum)
      .value("maximum", comm::Reduction::maximum);
  py::class_<comm::Request>(module, "Work");  // NOLINT(bugprone-unused-raii)
  using Self = const Communicator&;
  using Tensor = const at::Tensor&;
  const auto while_busy = [](Self self, const py::function& work) {
    const std::shared_ptr<void> busy = self.keep_busy();
    return work();
  };
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def("world_rank", &Communicator::world_rank)
      .def("with_timeout",
           [](Self self, double time) { return self.with_timeout(comm::Seconds(time)); })
      .def(
          "send", [](Self self, Tensor tensor, int peer) { return self.send(tensor, peer); },
          WithoutGil())
      .def(
          "receive", [](Self self, Tensor tensor, int peer) { return self.receive(tensor, peer); },
          WithoutGil())
      .def("all_reduce", &Communicator::all_reduce, py::arg("tensor"),
           py::arg("reduction") = comm::Reduction::sum, WithoutGil())
      .def("all_to_all", &Communicator::all_to_all, WithoutGil())
      .def("wait", &Communicator::wait, WithoutGil())
      .def("exchange", &comm::exchange, WithoutGil())
      .def("raise_alarm", &Communicator::raise_alarm, WithoutGil())
      .def("is_alarmed", &Communicator::is_alarmed)
      .def("while_busy", while_busy)
      .def(
          "abandon",
          [](Self self, const std::string& reason) {
            self.abandon(std::make_exception_ptr(Error(reason)));
          },
          WithoutGil());
}

}  // namespace headrace::python
