#include "headrace/dispatch/autograd.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <mutex>
#include <utility>

#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/nodes.h"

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

Tensors differentiate(const Tensors& outputs, const Tensors& cotangents, const Tensors& inputs) {
  std::vector<std::vector<std::unique_ptr<autograd::FunctionPreHook>>> hooks(inputs.size());
  const auto swap_hooks = [&] {
    for (size_t i = 0; i < inputs.size(); ++i) hooks[i].swap(autograd::impl::hooks(inputs[i]));
  };
  swap_hooks();
  const auto restore = c10::make_scope_exit(swap_hooks);
  // Autograd would give each device a thread, and a handler expects one operator at a time.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto reset = c10::make_scope_exit([&state, was = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(was);
  });
  state.set_multithreading_enabled(false);
  const NoAutocast no_autocast;
  return autograd::grad(outputs, inputs, cotangents, /*retain_graph=*/false, /*create_graph=*/false,
                        /*allow_unused=*/true);
}

void backpropagate(const Tensors& tensors, const Tensors& gradients) {
  const NoAutocast no_autocast;
  autograd::backward(tensors, gradients);
}

bool needs_autograd(const at::Tensor& tensor) {
  if (!tensor.is_leaf()) return true;
  const auto accumulator = autograd::impl::try_get_grad_accumulator(tensor);
  return !autograd::impl::hooks(tensor).empty() ||
         autograd::impl::post_acc_grad_hooks(tensor) != nullptr ||
         (accumulator && !(accumulator->pre_hooks().empty() && accumulator->post_hooks().empty()));
}

std::optional<uint64_t> running_backward_node() {
  const auto node = autograd::get_current_node();
  return node ? std::optional(node->sequence_nr()) : std::nullopt;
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

GradientShelter::~GradientShelter() {
  for (Entry& entry : entries_) entry.swap();
}

}  // namespace headrace::dispatch
