#include "headrace/dispatch/compiled_node.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/nodes.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::dispatch {
namespace {

class SavingNode : public autograd::Node {
 public:
  SavingNode(std::string name, const Tensors& inputs, const Tensors& saved, SavingBackward backward)
      : Node(autograd::collect_next_edges(inputs)),
        name_(std::move(name)),
        backward_(std::move(backward)) {
    saved_.reserve(saved.size());
    for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, false);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

 protected:
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(!c10::GradMode::is_enabled(), name_, " cannot be differentiated twice. Leave out ",
                "create_graph=True, or call the original function.");
    Tensors saved = unpack();
    if (!is_retaining_graph()) release_variables();
    return backward_(gradients, std::move(saved));
  }

 private:
  Tensors unpack() {
    const std::scoped_lock lock(mutex_);
    Tensors saved;
    saved.reserve(saved_.size());
    for (const autograd::SavedVariable& variable : saved_) saved.push_back(variable.unpack());
    return saved;
  }

  std::string name_;
  std::vector<autograd::SavedVariable> saved_;
  SavingBackward backward_;
};

class AliasNode : public autograd::Node {
 public:
  explicit AliasNode(const at::Tensor& input) : Node(autograd::collect_next_edges(input)) {}

  std::string name() const override { return "ArgumentBackward"; }

 protected:
  Tensors apply(Tensors&& gradients) override { return std::move(gradients); }
};

// PyTorch numbers its own nodes, as in ViewBackward0, and no custom function's.
bool only_rearranges(autograd::Node& node) {
  return std::isdigit(static_cast<unsigned char>(node.name().back())) != 0 &&
         node.num_inputs() == 1 && node.num_outputs() == 1 && node.tensor_pre_hooks().empty() &&
         node.pre_hooks().empty() && node.post_hooks().empty();
}

}  // namespace

void attach_saving_backward(std::string name, const Tensors& inputs, const Tensors& outputs,
                            const Tensors& saved, SavingBackward backward) {
  autograd::set_history(outputs,
                        make_node<SavingNode>(std::move(name), inputs, saved, std::move(backward)));
}

at::Tensor writable_alias(const at::Tensor& tensor) {
  at::Tensor alias = tensor_over(tensor.storage(), TensorType::of(tensor));
  autograd::set_history(alias, make_node<AliasNode>(tensor));
  return alias;
}

bool is_strided_view(const at::Tensor& tensor) {
  if (!tensor.is_view()) return false;
  const at::Tensor base(tensor._base());
  if (base.dtype() != tensor.dtype() || base.is_conj() != tensor.is_conj() ||
      base.is_neg() != tensor.is_neg() || base.requires_grad() != tensor.requires_grad() ||
      may_repeat_elements(base.sizes(), base.strides())) {
    return false;
  }
  if (!base.requires_grad()) return true;
  const NodePointer end = autograd::impl::gradient_edge(base).function;
  NodePointer node = tensor.grad_fn();
  while (node && node != end && only_rearranges(*node)) node = node->next_edge(0).function;
  return node == end;
}

NoSavedTensorHooks::NoSavedTensorHooks()
    : restore_([state = at::SavedTensorDefaultHooks::get_tls_state()] {
        at::SavedTensorDefaultHooks::set_tls_state(state);
      }) {
  at::SavedTensorDefaultHooks::set_tls_state({});
}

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
