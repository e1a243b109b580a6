#include "headrace/dispatch/linked_outputs.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/nodes.h"

namespace headrace::dispatch {
namespace {

using Tensors = std::vector<at::Tensor>;

bool is_observed(autograd::Node& node) {
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty()) return true;
  const auto* tasks = autograd::get_current_graph_task_exec_info();
  if (tasks == nullptr) return false;
  const auto found = tasks->find(&node);
  return found != tasks->end() && found->second.captures_ != nullptr;
}

// It passes an output's gradient on. Its other edges lead to the sources, and carry nothing.
class LinkNode : public autograd::Node {
 public:
  explicit LinkNode(const Tensors& inputs) : Node(autograd::collect_next_edges(inputs)) {}

  std::string name() const override { return "CompiledBackward"; }

 protected:
  Tensors apply(Tensors&& gradients) override {
    for (size_t i = 1; i < num_outputs(); ++i) {
      if (!next_edge(i).function || !is_observed(*next_edge(i).function)) continue;
      fail(
          "compile: a hook, retain_grad() or autograd.grad asks for the gradient of a result from ",
          "which the function computes another, and would miss that use. Compile the two parts ",
          "apart.");
    }
    gradients.resize(num_outputs());
    return std::move(gradients);
  }
};

}  // namespace

std::vector<OutputLink> find_links(const Tensors& outputs, const Tensors& arguments) {
  using End = std::pair<autograd::Node*, uint32_t>;
  std::map<End, size_t> by_end;
  for (size_t i = 0; outputs.size() > 1 && i < outputs.size(); ++i) {
    const auto is_it = [&](const at::Tensor& each) { return each.is_same(outputs[i]); };
    if (outputs[i].grad_fn() && std::ranges::none_of(arguments, is_it))
      by_end.try_emplace({outputs[i].grad_fn().get(), outputs[i].output_nr()}, i);
  }
  if (by_end.size() < 2) return {};
  std::map<size_t, std::set<size_t>> sources;
  for (const auto& [end, output] : by_end) {
    std::set<const autograd::Node*> seen;
    for (std::vector<const autograd::Node*> open{end.first}; !open.empty();) {
      const autograd::Node* node = open.back();
      open.pop_back();
      for (const autograd::Edge& edge : node->next_edges()) {
        const auto source = by_end.find({edge.function.get(), edge.input_nr});
        if (source == by_end.end()) {
          if (edge.function && seen.insert(edge.function.get()).second)
            open.push_back(edge.function.get());
        } else if (!outputs[output].is_view() ||
                   !outputs[output]._base().is_same(outputs[source->second])) {
          sources[output].insert(source->second);
          sources.try_emplace(source->second);
        }
      }
    }
  }
  std::vector<OutputLink> links;
  links.reserve(sources.size());
  for (const auto& [output, own] : sources) links.push_back({output, {own.begin(), own.end()}});
  std::ranges::sort(links, {}, [&](const OutputLink& link) {
    return outputs[link.output].grad_fn()->topological_nr();
  });
  return links;
}

void guard_links(const Tensors& outputs, const std::vector<OutputLink>& links) {
  for (const OutputLink& link : links) {
    Tensors inputs{outputs[link.output]};
    if (!inputs[0].grad_fn()) continue;
    for (const size_t source : link.sources) inputs.push_back(outputs[source]);
    autograd::set_history(inputs[0], make_node<LinkNode>(inputs));
  }
}

}  // namespace headrace::dispatch
