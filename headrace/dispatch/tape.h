// The part of autograd's graph between a stage's inputs and its outputs, run whole or in two
// halves. Its gradients go to the caller and not to `.grad`, so no hook on a weight runs.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace headrace::dispatch {

using Tensors = std::vector<at::Tensor>;

/// A tensor with no memory whose gradient goes where that of `tensor` now does, whatever is written
/// to `tensor` later. Undefined if that needs none.
at::Tensor history_of(const at::Tensor& tensor);

class Tape {
 public:
  /// Takes a weight and one term of its gradient.
  using Collect = std::function<void(const at::Tensor&, at::Tensor)>;

  /// For a stage that this thread is about to run. Call `admit` for each input, run the stage, and
  /// call `close`.
  Tape();
  /// For a graph that exists. It ends at the inputs and at leaves. Outputs and inputs may be
  /// undefined, or not require grad.
  Tape(const Tensors& outputs, const Tensors& inputs);
  Tape(Tape&&) noexcept;
  Tape& operator=(Tape&&) noexcept;
  ~Tape();

  /// The next input, over the memory of `data`, which has no history. It is no leaf, so the stage
  /// may write to it.
  at::Tensor admit(const at::Tensor& data, bool requires_grad);

  /// Throws `Error` if an output depends on a tensor that another stage or micro-batch made.
  /// Keeps the outputs' history and not their memory.
  void close(const Tensors& outputs);

  /// All else that gets a gradient: leaves, and stand-ins for tensors computed before the stage.
  [[nodiscard]] const Tensors& weights() const;

  // The next two take a cotangent per output and return a gradient per input, undefined where
  // there is none.

  Tensors backward(const Tensors& cotangents, const Collect& collect);

  /// Leaves the matmuls and convolutions that only the weights need to `weight_gradients`.
  Tensors input_gradients(const Tensors& cotangents);
  void weight_gradients(const Collect& collect);

  /// Whether later passes keep the saved tensors, so that they can run again.
  void retain_graph(bool retain);

 private:
  class Graph;
  std::unique_ptr<Graph> graph_;
};

}  // namespace headrace::dispatch
