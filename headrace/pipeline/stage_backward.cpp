#include "headrace/pipeline/stage_backward.h"

#include <ATen/ops/ones_like.h>

#include <mutex>
#include <unordered_set>

#include "headrace/base/error.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/tape.h"

namespace headrace {
namespace {

using dispatch::Tensors;

Tensors cotangents_for(std::string_view call, const Tensors& outputs, Tensors gradients) {
  const bool are_losses = gradients.empty();
  if (are_losses) gradients.resize(outputs.size());
  if (gradients.size() != outputs.size()) {
    fail<ArgumentError>(call, ": there are ", counted(gradients.size(), "gradient"), " for ",
                        counted(outputs.size(), "output"),
                        ". Pass one for each, or none for a loss.");
  }
  for (size_t i = 0; i < outputs.size() && are_losses; ++i) {
    if (!outputs[i].defined() || !outputs[i].requires_grad()) continue;
    if (outputs[i].numel() != 1) {
      fail<ArgumentError>(call, ": output ", i, " has the shape ", outputs[i].sizes(),
                          ", so it is no loss. Pass its gradient.");
    }
    gradients[i] = at::ones_like(outputs[i]);
  }
  return gradients;
}

// Hands gradients to autograd afterwards, which runs each leaf's hooks.
class LeafGradients {
 public:
  void add(const at::Tensor& leaf, at::Tensor gradient) {
    const std::scoped_lock lock(mutex_);
    leaves_.push_back(leaf);
    gradients_.push_back(std::move(gradient));
  }

  void commit() const {
    if (!leaves_.empty()) dispatch::backpropagate(leaves_, gradients_);
  }

 private:
  std::mutex mutex_;  // autograd has a thread per device
  Tensors leaves_;
  Tensors gradients_;
};

}  // namespace

Tensors stage_backward(const Tensors& outputs, const Tensors& output_gradients,
                       const Tensors& inputs) {
  LeafGradients weights;
  Tensors gradients = dispatch::Tape(outputs, inputs)
                          .backward(cotangents_for("stage_backward", outputs, output_gradients),
                                    std::bind_front(&LeafGradients::add, &weights));
  weights.commit();
  return gradients;
}

InputGradients stage_backward_input(const Tensors& outputs, const Tensors& output_gradients,
                                    const Tensors& inputs) {
  auto tape = std::make_shared<dispatch::Tape>(outputs, inputs);
  Tensors gradients =
      tape->input_gradients(cotangents_for("stage_backward_input", outputs, output_gradients));
  LeafGradients leaves;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].defined()) continue;
    if (inputs[i].is_leaf()) {
      leaves.add(inputs[i], gradients[i]);
    } else {
      at::Tensor& sum = inputs[i].mutable_grad();
      sum = sum.defined() ? sum.add(gradients[i]) : gradients[i];
    }
  }
  leaves.commit();
  return {.gradients = std::move(gradients), .rest = WeightPass(std::move(tape))};
}

void stage_backward_weight(const Tensors& weights, WeightPass& pass, bool retain_graph) {
  if (!pass.tape_) {
    fail<ArgumentError>("stage_backward_weight: this pass has run already. To run it twice, pass ",
                        "retain_graph=True the first time.");
  }
  const auto tape = retain_graph ? pass.tape_ : std::move(pass.tape_);
  std::unordered_set<const void*> wanted;
  for (const at::Tensor& weight : weights) wanted.insert(weight.unsafeGetTensorImpl());
  LeafGradients gradients;
  tape->retain_graph(retain_graph);
  tape->weight_gradients([&](const at::Tensor& weight, at::Tensor gradient) {
    if (wanted.contains(weight.unsafeGetTensorImpl())) gradients.add(weight, std::move(gradient));
  });
  gradients.commit();
}

}  // namespace headrace
