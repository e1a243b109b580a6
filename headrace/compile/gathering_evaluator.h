// Evaluates a graph whose tensors are spread over devices.
#pragma once

#include <functional>
#include <utility>

#include "headrace/graph/interpreter.h"

namespace headrace::compile {

/// Takes inputs and results on any device, and brings each to the graph's when it is read.
class GatheringEvaluator final : public graph::Evaluator {
 public:
  GatheringEvaluator(const graph::Graph& graph, std::function<at::Tensor(graph::ValueId)> input,
                     uint64_t seed)
      : Evaluator(graph, std::move(input), seed), types_(graph) {}

  const at::Tensor& get(graph::ValueId value) override;
  /// As `evaluate`, but a stage's result stays on the stage's device.
  at::Tensor evaluate_anywhere(const graph::Ref& ref);

 private:
  const graph::Graph& types_;
  graph::ValueId stays_ = graph::kBlank;
};

}  // namespace headrace::compile
