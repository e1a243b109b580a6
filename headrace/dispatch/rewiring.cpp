#include "headrace/dispatch/rewiring.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "headrace/dispatch/modes.h"

namespace headrace::dispatch {

Edge relay_for(const Edge& replaced, uint64_t priority, autograd::edge_list next,
               Relay::Function function) {
  const NodePointer relay = make_node<Relay>(priority, std::move(next), std::move(function));
  autograd::InputMetadata* metadata =
      &relay->mutable_input_metadata(relay->add_input_metadata(Node::undefined_input()));
  std::destroy_at(metadata);  // it cannot be assigned to
  std::construct_at(metadata, replaced.function->input_metadata(replaced.input_nr));
  return {relay, 0};
}

Edge sink_for(const Edge& replaced, std::function<void(at::Tensor)> take) {
  return relay_for(replaced, UINT64_MAX, {}, [take = std::move(take)](at::Tensor gradient) {
    if (gradient.defined()) take(std::move(gradient));
    return Tensors();
  });
}

void Rewiring::replace(Node& node, Choose choose, size_t first) {
  for (Edge& place : node.next_edges() | std::views::drop(first)) {
    Edge edge = choose(place);
    if (place != edge) replaced_.emplace_back(&place, std::exchange(place, std::move(edge)));
  }
  // A write to a view wraps its operator's node, which shares all its edges but the first.
  const auto* wrapper = dynamic_cast<autograd::CopySlices*>(&node);
  if (wrapper == nullptr || !wrapper->fn) return;
  wrapped_.push_back(wrapper->fn);  // the wrapper lets go of it once it has run
  size_t next = 1;
  replace(*wrapper->fn, [&](const Edge& /*own*/) { return node.next_edge(next++); }, 1);
}

Edge route(const Routes& routes, const Edge& edge) {
  const auto found = routes.find(edge);
  return found != routes.end() ? found->second : edge;
}

void execute(const Roots& roots, const Routes& routes, bool retain_graph) {
  autograd::edge_list edges;
  Tensors gradients;
  for (const auto& [edge, gradient] : roots) {
    if (!edge.is_valid() || !gradient.defined()) continue;
    edges.push_back(route(routes, edge));
    gradients.push_back(gradient);
  }
  if (edges.empty()) return;
  const NoAutocast no_autocast;
  autograd::Engine::get_default_engine().execute(edges, gradients, retain_graph,
                                                 /*create_graph=*/false, /*accumulate_grad=*/true);
}

}  // namespace headrace::dispatch
