// A step that calls one node's operator.
#pragma once

#include <string>

#include "headrace/compile/step.h"

namespace headrace::compile {

class Call : public Step {
 public:
  Call(const graph::Graph& graph, const graph::Node& node) : graph_(graph), node_(node) {
    reads = node.inputs();
    writes = node.outputs();
  }

  void run(Machine& machine) const override {
    graph::run_node(graph_, node_, machine, machine.context().seed);
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return print.node(node_);
  }

 protected:
  const graph::Graph& graph_;
  const graph::Node& node_;
};

}  // namespace headrace::compile
