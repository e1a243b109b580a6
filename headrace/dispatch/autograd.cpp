#include "headrace/dispatch/autograd.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/nodes.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tape.h"

namespace headrace::dispatch {
namespace {

class FunctionNode : public autograd::Node {
 public:
  FunctionNode(std::string name, const Tensors& inputs, BackwardFunction backward)
      : Node(autograd::collect_next_edges(inputs)),
        name_(std::move(name)),
        backward_(std::move(backward)) {
    for (const at::Tensor& input : inputs) inputs_.emplace_back(input, false);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (autograd::SavedVariable& input : inputs_) input.reset_data();
    backward_ = nullptr;
  }

 protected:
  Tensors apply(Tensors&& gradients) override {
    const std::scoped_lock lock(mutex_);
    for (const autograd::SavedVariable& input : inputs_) input.unpack();  // checks its version
    TORCH_CHECK(!c10::GradMode::is_enabled(), name_,
                " cannot be differentiated twice. Leave out create_graph=True.");
    return backward_(gradients);
  }

 private:
  std::string name_;
  std::vector<autograd::SavedVariable> inputs_;
  BackwardFunction backward_;
};

}  // namespace

bool is_own_formula(autograd::Node& node) {
  if (has_hooks(node)) return false;
  if (const auto* slices = dynamic_cast<const autograd::CopySlices*>(&node))
    return slices->fn && is_own_formula(*slices->fn);
  // The generated classes have no base in common but `Node`, and their header is slow to compile.
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated") ||
         dynamic_cast<const autograd::CopyBackwards*>(&node) != nullptr;
}

Tensors differentiate(const Tensors& outputs, const Tensors& cotangents, const Tensors& inputs) {
  std::vector<std::vector<std::unique_ptr<autograd::FunctionPreHook>>> hooks(inputs.size());
  const auto swap_hooks = [&] {
    for (size_t i = 0; i < inputs.size(); ++i) hooks[i].swap(autograd::impl::hooks(inputs[i]));
  };
  swap_hooks();
  const auto restore = c10::make_scope_exit(swap_hooks);
  const NoAutocast no_autocast;
  return autograd::grad(outputs, inputs, cotangents, /*retain_graph=*/false, /*create_graph=*/false,
                        /*allow_unused=*/true);
}

Tensors differentiate_nested(const Tensors& outputs, const Tensors& cotangents,
                             const Tensors& inputs) {
  const GradientShelter shelter(inputs);
  Tensors gradients(inputs.size());
  const auto add = [&](const at::Tensor& leaf, const at::Tensor& term) {
    const auto found =
        std::ranges::find_if(inputs, [&](const at::Tensor& each) { return each.is_same(leaf); });
    if (found == inputs.end() || !term.defined()) return;
    at::Tensor& sum = gradients[found - inputs.begin()];
    sum = sum.defined() ? sum.add(term) : term;
  };
  Tape(outputs, {}).backward(cotangents, add);
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& input : inputs) add(input, input.grad());
  return gradients;
}

GraphOutline outline_graph(const Tensors& roots,
                           c10::function_ref<int64_t(const at::Tensor&)> number_leaf,
                           c10::function_ref<int64_t(uint64_t)> number_node) {
  GraphOutline outline;
  std::vector<NodePointer> nodes;
  std::unordered_map<const autograd::Node*, int64_t> numbers{{nullptr, -1}};
  const auto follow = [&](const autograd::Edge& edge) {
    const auto [place, is_new] = numbers.try_emplace(edge.function.get(), nodes.size());
    if (is_new) nodes.push_back(edge.function);
    outline.shape.insert(outline.shape.end(), {place->second, edge.input_nr});
  };
  for (const at::Tensor& root : roots) follow(autograd::impl::gradient_edge(root));
  for (size_t visited = 0; visited < nodes.size();) {  // which grows meanwhile
    autograd::Node& node = *nodes[visited++];
    outline.shape.push_back(std::bit_cast<int64_t>(&typeid(node)));
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(&node)) {
      const int64_t number = number_leaf(leaf->variable);
      outline.shape.push_back(number);
      // One that the model has made may have hooks, or be kept for its gradient.
      outline.has_user_code |= number < 0;
      continue;
    }
    outline.has_user_code |= !is_own_formula(node);
    outline.shape.push_back(number_node(node.sequence_nr()));
    std::ranges::for_each(node.next_edges(), follow);
  }
  return outline;
}

bool runs_own_formula() {
  const auto node = autograd::get_current_node();
  return node && is_own_formula(*node);
}

void cut_history(const at::Tensor& tensor, const std::string& message) {
  if (tensor.is_inference() || !tensor.grad_fn()) return;
  autograd::set_history(tensor, make_node<FunctionNode>("KeptBackward", Tensors(),
                                                        [message](const Tensors&) -> Tensors {
                                                          throw Error(message);
                                                        }));
}

SingleThreaded::SingleThreaded()
    : was_enabled_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

SingleThreaded::~SingleThreaded() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_enabled_);
}

void backpropagate(const Tensors& tensors, const Tensors& gradients) {
  const NoAutocast no_autocast;
  autograd::backward(tensors, gradients);
}

bool needs_autograd(const at::Tensor& tensor, bool is_laid_out) {
  if (!tensor.is_leaf()) return true;
  const auto accumulator = autograd::impl::try_get_grad_accumulator(tensor);
  const size_t idle = is_laid_out && keeps_gradient_layout(tensor) ? 1 : 0;
  return autograd::impl::hooks(tensor).size() > idle ||
         autograd::impl::post_acc_grad_hooks(tensor) != nullptr ||
         (accumulator && !(accumulator->pre_hooks().empty() && accumulator->post_hooks().empty()));
}

std::optional<uint64_t> running_backward_node() {
  const auto node = autograd::get_current_node();
  return node ? std::optional(node->sequence_nr()) : std::nullopt;
}

at::Tensor running_accumulation() {
  const auto node = autograd::get_current_node();
  const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(node.get());
  return leaf != nullptr ? leaf->variable : at::Tensor();
}

bool is_retaining_graph() { return autograd::get_current_graph_task_keep_graph(); }

void forget_accumulator(const at::Tensor& leaf) {
  if (leaf.requires_grad())
    torch::autograd::impl::get_autograd_meta(leaf)->grad_accumulator_.reset();
}

void mark_written(const at::Tensor& tensor) { autograd::impl::bump_version(tensor); }

void attach_backward(std::string name, const Tensors& inputs, const Tensors& outputs,
                     BackwardFunction backward) {
  autograd::set_history(outputs,
                        make_node<FunctionNode>(std::move(name), inputs, std::move(backward)));
}

struct GradientShelter::Entry {
  at::Tensor weight;
  at::Tensor gradient;
  std::vector<std::unique_ptr<autograd::FunctionPreHook>> hooks;
  std::unique_ptr<autograd::PostAccumulateGradHook> final_hook;

  void swap() {
    std::swap(gradient, weight.mutable_grad());
    hooks.swap(autograd::impl::hooks(weight));
    final_hook.swap(autograd::impl::post_acc_grad_hooks(weight));
  }
};

GradientShelter::GradientShelter(const Tensors& weights) {
  entries_.reserve(weights.size());
  for (const at::Tensor& weight : weights) entries_.emplace_back(Entry{.weight = weight}).swap();
}

bool GradientShelter::has_new_hooks() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) {
    return !autograd::impl::hooks(entry.weight).empty() ||
           autograd::impl::post_acc_grad_hooks(entry.weight) != nullptr;
  });
}

GradientShelter::~GradientShelter() {
  for (Entry& entry : entries_) entry.swap();
}

}  // namespace headrace::dispatch
