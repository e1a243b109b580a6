// The part of autograd's graph between a stage's inputs and its outputs, run whole or in two
// halves. Its gradients go to the caller and not to `.grad`, so no hook on a weight runs.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <ranges>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/nodes.h"

namespace headrace::dispatch {

// Runs a part of autograd's graph: points the edges at which it should stop to nodes of our own,
// runs the engine as a plain `backward()` would, and puts the edges back. Unlike `autograd::grad`,
// that leaves nested backward passes legal and frees saved tensors as it goes. For this layer only.

using autograd::Edge;
using autograd::Node;

/// A node with one input, which it hands to a function.
class Relay final : public Node {
 public:
  using Function = std::function<Tensors(at::Tensor)>;

  Relay(uint64_t priority, autograd::edge_list next, Function function)
      : Node(priority), function_(std::move(function)) {
    next_edges() = std::move(next);
  }

  [[nodiscard]] std::string name() const override { return "StageEdge"; }

 protected:
  Tensors apply(Tensors&& gradients) override { return function_(std::move(gradients[0])); }

 private:
  Function function_;
};

/// An edge that accepts what `replaced` does.
Edge relay_for(const Edge& replaced, uint64_t priority, autograd::edge_list next,
               Relay::Function function);

/// One that ends there, and runs as soon as it can.
Edge sink_for(const Edge& replaced, std::function<void(at::Tensor)> take);

/// Replaces edges for as long as it lives.
class Rewiring {
 public:
  Rewiring() = default;
  Rewiring(const Rewiring&) = delete;
  Rewiring& operator=(const Rewiring&) = delete;
  ~Rewiring() {
    for (auto& [place, edge] : std::views::reverse(replaced_)) *place = std::move(edge);
  }

  using Choose = c10::function_ref<Edge(const Edge&)>;

  void replace(Node& node, Choose choose, size_t first = 0);

 private:
  std::vector<std::pair<Edge*, Edge>> replaced_;
  std::vector<NodePointer> wrapped_;
};

using Roots = std::vector<std::pair<Edge, at::Tensor>>;
using Routes = std::unordered_map<Edge, Edge>;

/// `edge` itself if it has no route.
Edge route(const Routes& routes, const Edge& edge);

/// Leaves out roots with no edge or no gradient.
void execute(const Roots& roots, const Routes& routes, bool retain_graph);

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
  /// Whether a backward pass would run a hook or a custom function.
  [[nodiscard]] bool has_user_code() const;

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
