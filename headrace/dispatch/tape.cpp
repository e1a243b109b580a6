#include "headrace/dispatch/tape.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "headrace/base/error.h"
#include "headrace/dispatch/interceptor.h"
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

namespace {

// A tape's own passes stop before a stage's input, so another pass has brought this gradient.
Tensors refuse_escaped(const at::Tensor& /*gradient*/) {
  fail("Pipeline: backward() reached a tensor that left its stage in an attribute, a hook or a ",
       "global, from where no gradient can travel to earlier stages. Return it from the layer, ",
       "or detach() it.");
}

// Has no memory, and sends its gradient along `edge`.
at::Tensor stand_in_for(const Edge& edge) {
  const autograd::InputMetadata& metadata = edge.function->input_metadata(edge.input_nr);
  const at::Tensor tensor = at::empty({}, metadata.options())
                                .expand_symint(metadata.shape_as_dim_vector())
                                .variable_data();
  autograd::impl::set_gradient_edge(tensor, edge);
  return tensor;
}

Edge edge_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() ? autograd::impl::gradient_edge(tensor)
                                                    : Edge();
}

// Those that skip the work for an edge that is cut, and so can be run once for each half.
bool can_run_in_halves(Node& node) {
  static constexpr std::array<std::string_view, 9> kNames{
      "AddmmBackward0",       "MmBackward0",     "BmmBackward0",
      "BaddbmmBackward0",     "MvBackward0",     "AddmvBackward0",
      "ConvolutionBackward0", "LinearBackward0", "MatmulBackward0"};
  return !has_hooks(node) && std::ranges::count(kNames, node.name()) > 0;
}

// The threads that have recorded a stage.
class StageThreads {
 public:
  static uint64_t join() {
    const std::scoped_lock lock(mutex);
    return *threads.insert(at::RecordFunction::currentThreadId()).first;
  }
  static bool contains(uint64_t thread) {
    const std::scoped_lock lock(mutex);
    return threads.contains(thread);
  }

 private:
  static inline std::mutex mutex;
  static inline std::unordered_set<uint64_t> threads;
};

}  // namespace

at::Tensor history_of(const at::Tensor& tensor) {
  const Unobserved unobserved;
  const Edge edge = edge_of(tensor);
  const Bypass bypass;
  return edge.is_valid() ? stand_in_for(edge) : at::Tensor();
}

class Tape::Graph {
 public:
  struct Recording {
    uint64_t thread = StageThreads::join();
    uint64_t first_node = at::sequence_number::peek();
  };

  explicit Graph(std::optional<Recording> recording) : recording_(recording) {}

  void add_input(const Edge& edge) {
    inputs_.push_back(edge);
    if (edge.is_valid()) is_input_.insert(edge);
  }

  void close(const Tensors& outputs) {
    for (const at::Tensor& output : outputs) outputs_.push_back(edge_of(output));
    for (const Edge& edge : outputs_) explore(edge);
    for (const Edge& edge : outputs_) note_weight(edge);
    for (const NodePointer& node : own_) {
      for (const Edge& edge : node->next_edges()) note_weight(edge);
    }
  }

  Tensors backward(const Tensors& cotangents, const Collect& collect) {
    Tensors gradients(inputs_.size());
    Routes routes = weight_sinks(collect);
    add_input_sinks(routes, gradients);
    Rewiring rewiring;
    for (const NodePointer& node : own_) {
      rewiring.replace(*node, [&](const Edge& edge) { return route(routes, edge); });
    }
    execute(roots_for(cotangents), routes, retain_graph);
    return gradients;
  }

  Tensors input_gradients(const Tensors& cotangents) {
    Tensors gradients(inputs_.size());
    pending_.clear();
    Routes routes;
    add_input_sinks(routes, gradients);
    Rewiring rewiring;
    for (const NodePointer& node : own_) {
      if (places_.at(node.get()) == Place::spine) stop_at_weights(node, routes, rewiring);
    }
    for (const Edge& edge : outputs_) {
      if (is_weight_side(edge)) hold(edge, routes);
    }
    execute(roots_for(cotangents), routes, retain_graph);
    return gradients;
  }

  void weight_gradients(const Collect& collect) {
    const Routes routes = weight_sinks(collect);
    Rewiring rewiring;
    for (const NodePointer& node : own_) {
      rewiring.replace(*node, [&](const Edge& edge) {
        return is_weight_side(edge) ? route(routes, edge) : Edge();
      });
    }
    execute(retain_graph ? pending_ : std::exchange(pending_, {}), routes, retain_graph);
  }

  [[nodiscard]] bool has_user_code() const {
    return std::ranges::any_of(own_, [](const NodePointer& node) {
      return dynamic_cast<Relay*>(node.get()) != nullptr ? has_hooks(*node)
                                                         : !is_own_formula(*node);
    });
  }

  Tensors weights;
  bool retain_graph = false;

 private:
  enum class Place : std::uint8_t {
    outside,
    branch,  // leads to weights alone
    spine,   // leads to an input
  };

  [[nodiscard]] Place place_of(const Edge& edge) const {
    if (!edge.is_valid()) return Place::outside;
    return is_input_.contains(edge) ? Place::spine : places_.at(edge.function.get());
  }

  [[nodiscard]] bool is_weight_side(const Edge& edge) const {
    return edge.is_valid() && place_of(edge) != Place::spine;
  }

  [[nodiscard]] bool was_recorded(Node& node) const {
    if (dynamic_cast<autograd::AccumulateGrad*>(&node) != nullptr) return false;
    if (!recording_) return true;
    if (node.thread_id() == recording_->thread && node.sequence_nr() >= recording_->first_node) {
      return true;
    }
    if (StageThreads::contains(node.thread_id())) {
      fail(
          "Pipeline: a layer or the loss reads a tensor, made by ", node.name(), ", that was left ",
          "behind by another stage or micro-batch, in an attribute, a hook or a global. Return it ",
          "from the layer, or pass it with stash and pop.");
    }
    return false;
  }

  // Depth first, so that a node comes after those it leads to. One that another thread made is
  // ours if it leads to one of ours.
  void explore(const Edge& root) {
    struct Visit {
      NodePointer node;
      Place place;
      size_t next = 0;
    };
    std::vector<Visit> path;
    const auto enter = [&](const Edge& edge) {
      if (!edge.is_valid() || is_input_.contains(edge) || places_.contains(edge.function.get())) {
        return false;
      }
      path.push_back(
          {edge.function, was_recorded(*edge.function) ? Place::branch : Place::outside});
      return true;
    };
    for (enter(root); !path.empty();) {
      Visit& visit = path.back();
      if (visit.next == visit.node->num_outputs()) {
        places_[visit.node.get()] = visit.place;
        if (visit.place != Place::outside) own_.push_back(visit.node);
        path.pop_back();
      } else if (const Edge& edge = visit.node->next_edge(visit.next); !enter(edge)) {
        visit.place = std::max(visit.place, place_of(edge));
        ++visit.next;
      }
    }
  }

  void note_weight(const Edge& edge) {
    if (!edge.is_valid() || place_of(edge) != Place::outside) return;
    if (!weight_edges_.try_emplace(edge, weights.size()).second) return;
    const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(edge.function.get());
    weights.push_back(leaf != nullptr ? leaf->variable : stand_in_for(edge));
  }

  [[nodiscard]] Roots roots_for(const Tensors& cotangents) const {
    Roots roots;
    roots.reserve(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) roots.emplace_back(outputs_[i], cotangents.at(i));
    return roots;
  }

  [[nodiscard]] Routes weight_sinks(const Collect& collect) const {
    Routes routes;
    for (const auto& [edge, index] : weight_edges_) {
      routes[edge] = sink_for(edge, [&collect, &weight = weights[index]](at::Tensor term) {
        collect(weight, std::move(term));
      });
    }
    return routes;
  }

  // An input that is listed twice gets its gradient in the first place.
  void add_input_sinks(Routes& routes, Tensors& gradients) const {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!inputs_[i].is_valid()) continue;
      routes.try_emplace(inputs_[i], sink_for(inputs_[i], [&sum = gradients[i]](at::Tensor term) {
                           sum = sum.defined() ? sum.add(term) : std::move(term);
                         }));
    }
  }

  void defer(const Edge& edge, at::Tensor gradient) {
    const std::scoped_lock lock(deferring_);
    pending_.emplace_back(edge, std::move(gradient));
  }

  void hold(const Edge& edge, Routes& routes) {
    if (routes.contains(edge)) return;
    routes[edge] = sink_for(edge, [this, edge](at::Tensor term) { defer(edge, std::move(term)); });
  }

  // The engine runs a relay in place of a node that is to run again, and so does not release it.
  void stop_at_weights(const NodePointer& node, Routes& routes, Rewiring& rewiring) {
    const auto to_weights = [this](const Edge& edge) { return is_weight_side(edge); };
    const bool runs_again =
        std::ranges::any_of(node->next_edges(), to_weights) && can_run_in_halves(*node);
    rewiring.replace(*node, [&](const Edge& edge) {
      if (to_weights(edge) && runs_again) return Edge();
      if (to_weights(edge)) hold(edge, routes);
      return route(routes, edge);
    });
    if (!runs_again) return;
    const Edge own(node, 0);
    routes[own] = relay_for(own, node->sequence_nr(), node->next_edges(),
                            [this, own](const at::Tensor& gradient) {
                              defer(own, gradient);
                              return (*own.function)({gradient});
                            });
  }

  std::optional<Recording> recording_;
  autograd::edge_list inputs_;
  autograd::edge_list outputs_;
  std::unordered_set<Edge> is_input_;
  std::unordered_map<const Node*, Place> places_;
  std::vector<NodePointer> own_;
  std::unordered_map<Edge, size_t> weight_edges_;
  std::mutex deferring_;  // autograd has a thread per device
  Roots pending_;         // where the first half stopped
};

Tape::Tape() : graph_(std::make_unique<Graph>(Graph::Recording())) {}

Tape::Tape(const Tensors& outputs, const Tensors& inputs)
    : graph_(std::make_unique<Graph>(std::nullopt)) {
  for (const at::Tensor& input : inputs) graph_->add_input(edge_of(input));
  graph_->close(outputs);
}

Tape::Tape(Tape&&) noexcept = default;
Tape& Tape::operator=(Tape&&) noexcept = default;
Tape::~Tape() = default;

// The tensor's node is one step inside the tape, so that hooks on the tensor run.
at::Tensor Tape::admit(const at::Tensor& data, bool requires_grad) {
  if (!requires_grad) {
    graph_->add_input({});
    return data;
  }
  const auto pass_on = [](at::Tensor gradient) { return Tensors{std::move(gradient)}; };
  const NodePointer end = make_node<Relay>(0, autograd::edge_list(), refuse_escaped);
  const Edge input(end, end->add_input_metadata(data));
  graph_->add_input(input);
  at::Tensor tensor = data.variable_data();
  autograd::impl::set_version_counter(tensor, autograd::impl::version_counter(data));
  autograd::set_history(tensor, make_node<Relay>(at::sequence_number::get_and_increment(),
                                                 autograd::edge_list{input}, pass_on));
  return tensor;
}

void Tape::close(const Tensors& outputs) { graph_->close(outputs); }

const Tensors& Tape::weights() const { return graph_->weights; }

bool Tape::has_user_code() const { return graph_->has_user_code(); }

Tensors Tape::backward(const Tensors& cotangents, const Collect& collect) {
  return graph_->backward(cotangents, collect);
}

Tensors Tape::input_gradients(const Tensors& cotangents) {
  return graph_->input_gradients(cotangents);
}

void Tape::weight_gradients(const Collect& collect) { graph_->weight_gradients(collect); }

void Tape::retain_graph(bool retain) { graph_->retain_graph = retain; }

}  // namespace headrace::dispatch
