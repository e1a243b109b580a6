// The backward pass of one eager stage, whole or in two halves, for those who run stages
// themselves.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace headrace {

namespace dispatch {
class Tape;
}

// In all three, tensors may be undefined or need no gradient, and a gradient is undefined where
// there is none. `output_gradients` has one per output, or none if the outputs are losses. The pass
// stops at the inputs, even where they are no leaves.

/// Returns the inputs' gradients, and adds to the `.grad()` of every other leaf.
std::vector<at::Tensor> stage_backward(const std::vector<at::Tensor>& outputs,
                                       const std::vector<at::Tensor>& output_gradients,
                                       const std::vector<at::Tensor>& inputs);

/// The half of a backward pass that is still to run.
class WeightPass {
 public:
  explicit WeightPass(std::shared_ptr<dispatch::Tape> tape) : tape_(std::move(tape)) {}

 private:
  friend void stage_backward_weight(const std::vector<at::Tensor>& weights, WeightPass& pass,
                                    bool retain_graph);
  std::shared_ptr<dispatch::Tape> tape_;
};

struct InputGradients {
  std::vector<at::Tensor> gradients;
  WeightPass rest;
};

/// Adds to the inputs' `.grad()` too, and to no weight's.
InputGradients stage_backward_input(const std::vector<at::Tensor>& outputs,
                                    const std::vector<at::Tensor>& output_gradients,
                                    const std::vector<at::Tensor>& inputs);

/// Adds to the `.grad()` of these weights, and repeats none of the first half's work. Throws
/// `ArgumentError` if the pass has run before without `retain_graph`.
void stage_backward_weight(const std::vector<at::Tensor>& weights, WeightPass& pass,
                           bool retain_graph = false);

}  // namespace headrace
