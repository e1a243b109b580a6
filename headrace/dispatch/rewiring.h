// Runs a part of autograd's graph: points the edges at which it should stop to nodes of our own,
// runs the engine as a plain `backward()` would, and puts the edges back. Unlike `autograd::grad`,
// that leaves nested backward passes legal and frees saved tensors as it goes. For this layer only.
#pragma once

#include <functional>
#include <ranges>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/nodes.h"

namespace headrace::dispatch {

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

}  // namespace headrace::dispatch
