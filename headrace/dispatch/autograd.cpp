#include "headrace/dispatch/autograd.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "headrace/dispatch/modes.h"

namespace headrace::dispatch {
namespace {

namespace autograd = torch::autograd;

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
    for (autograd::SavedVariable& input : inputs_) input.reset_data();
    backward_ = nullptr;
  }

 protected:
  Tensors apply(Tensors&& gradients) override {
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

// PyTorch 2.11 holds its nodes in shared pointers, and 2.13 in intrusive ones.
template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace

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

void attach_backward(std::string name, const Tensors& inputs, const Tensors& outputs,
                     BackwardFunction backward) {
  autograd::set_history(outputs,
                        make_node<FunctionNode>(std::move(name), inputs, std::move(backward)));
}

}  // namespace headrace::dispatch
