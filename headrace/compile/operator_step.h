// A step that calls one node's operator.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "headrace/compile/step.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::compile {

class OperatorStep : public Step {
 public:
  OperatorStep(const graph::Graph& graph, const graph::Node& node);

  void run(Machine& machine) const override;
  [[nodiscard]] bool can_be_captured() const override;

  [[nodiscard]] bool may_have_effects() const override {
    return node_.has_effect || !(node_.name().starts_with("aten::") || dispatch::is_move(node_.op));
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return print.node(node_);
  }

 protected:
  const graph::Graph& graph_;
  const graph::Node& node_;
  mutable std::vector<std::atomic<int>> allocations_;  // by result, as in `ArenaGuard`

 private:
  void run_with_own_results(Machine& machine) const;

  // Each lets its result lie in the arena.
  bool is_copy_ = false;
  bool is_embedding_ = false;
  std::optional<graph::Operator> out_form_;
};

}  // namespace headrace::compile
