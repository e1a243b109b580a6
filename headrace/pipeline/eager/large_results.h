// Lets eager layers run on the whole batch in little memory, where only what they call matters.
#pragma once

#include "headrace/dispatch/interceptor.h"
#include "headrace/graph/shapes.h"

namespace headrace::pipeline {

/// Autograd saves nothing for an operator with a large result.
class LargeResults {
 public:
  /// Unless it `computes` them, they are phantoms, as is all that is computed from one.
  explicit LargeResults(bool computes) : computes_(computes) {}

  /// For an operator on the rows of the batch, or any while it `is_casting`. `run` computes it, and
  /// `proceed` does so with the operators inside it observed.
  void observe(const graph::Operator& op, graph::Stack& stack, dispatch::Proceed run,
               dispatch::Proceed proceed);
  /// Whether autocast is running an operator, which it calls again with the casts of its operands.
  [[nodiscard]] bool is_casting() const { return is_casting_; }

  [[nodiscard]] bool has_made_phantoms() const { return has_made_phantoms_; }

 private:
  graph::Stack make_phantoms(const graph::Shapes& shapes, const graph::Tensors& operands);

  bool computes_;
  bool is_casting_ = false;
  bool has_made_phantoms_ = false;
};

/// If it is a phantom.
void fill_with_zeros(const at::Tensor& tensor);

}  // namespace headrace::pipeline
