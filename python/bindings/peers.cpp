// Messages between ranks. Only the tests use these, to run every transport through one suite.
#include "bindings.h"

#include "headrace/comm/collectives.h"
#include "headrace/comm/peers.h"

namespace headrace::python {
namespace {

using comm::Message;
using comm::Peers;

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

void bind_peers(py::module_& module) {
  bind_message(module);
  py::enum_<comm::Combine>(module, "Combine")
      .value("sum", comm::Combine::sum)
      .value("product", comm::Combine::product)
      .value("minimum", comm::Combine::minimum)
      .value("maximum", comm::Combine::maximum);
  const auto follow = [](Peers& peers, const std::vector<std::tuple<int, comm::Tag, bool>>& order) {
    std::vector<comm::Transfer> transfers;
    transfers.reserve(order.size());
    for (const auto& [peer, tag, is_sent] : order) transfers.push_back({peer, tag, is_sent});
    peers.follow(std::move(transfers));
  };
  const auto while_busy = [](Peers& peers, const py::function& work) {
    const std::shared_ptr<void> busy = peers.keep_busy();
    return work();
  };
  const auto abandon = [](Peers& peers, const std::string& reason) {
    peers.abandon(std::make_exception_ptr(Error(reason)));
  };
  py::class_<Peers, std::shared_ptr<Peers>>(module, "Peers")
      .def_property_readonly("is_ordered", &Peers::is_ordered)
      .def("world_rank", &Peers::world_rank)
      .def("with_timeout",
           [](const Peers& peers, double seconds) {
             return peers.with_timeout(comm::Seconds(seconds));
           })
      .def("send", &Peers::send, WithoutGil())
      .def("receive", &Peers::receive, WithoutGil())
      .def("follow", follow, WithoutGil())
      .def("flush", &Peers::flush, WithoutGil())
      .def("raise_alarm", &Peers::raise_alarm, WithoutGil())
      .def("is_alarmed", &Peers::is_alarmed)
      .def("while_busy", while_busy)
      .def("abandon", abandon, WithoutGil())
      .def("all_to_all", &comm::all_to_all, WithoutGil())
      .def("all_gather", &comm::all_gather, WithoutGil())
      .def("broadcast", &comm::broadcast, WithoutGil())
      .def("all_reduce", &comm::all_reduce, py::arg("tensor"),
           py::arg("combine") = comm::Combine::sum, WithoutGil());
}

}  // namespace headrace::python
