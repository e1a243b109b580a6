#include "headrace/dispatch/saving_node.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <cctype>
#include <mutex>
#include <utility>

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

}  // namespace headrace::dispatch
