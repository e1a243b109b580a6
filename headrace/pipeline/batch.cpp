#include "headrace/pipeline/batch.h"

#include <unordered_set>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/random.h"

namespace headrace::pipeline {
namespace {

graph::Tensors differentiate_batch(Batch& batch, const graph::Tensors& inputs,
                                   const graph::Tensors& cotangents) {
  const auto lock = batch.site().lock();
  return batch.streams().run(cotangents, [&] {
    Gradients gradients(batch.site().gradient_buffers);
    batch.backward(cotangents, gradients);
    graph::Tensors results;
    results.reserve(inputs.size());
    for (const at::Tensor& input : inputs) results.push_back(gradients.take(input));
    return results;
  });
}

}  // namespace

void Batch::consume_seed() const {
  if (is_random()) dispatch::draw(dispatch::default_generator());
}

void finish_forward(const std::shared_ptr<Batch>& batch, const Gathered& gathered) {
  batch->consume_seed();
  batch->commit();
  graph::Tensors differentiable;
  for (const Outputs& outputs : gathered.microbatches) {
    for (const Output& output : outputs.tensors) {
      if (output.requires_grad) differentiable.push_back(output.tensor);
    }
  }
  if (differentiable.empty()) return;
  graph::Tensors inputs = batch->differentiable_inputs();
  std::unordered_set<const void*> seen;
  std::erase_if(inputs, [&](const at::Tensor& input) {
    return input.is_inference() || !seen.insert(input.unsafeGetTensorImpl()).second;
  });
  dispatch::attach_backward("PipelineBackward", inputs, differentiable,
                            [batch, inputs](const graph::Tensors& cotangents) {
                              return differentiate_batch(*batch, inputs, cotangents);
                            });
}

graph::Tensors weights_of(const graph::Subject& subject) {
  graph::Tensors weights;
  for (const graph::NamedTensor& entry : subject.state) {
    if (entry.tensor.requires_grad() && entry.tensor.is_leaf()) weights.push_back(entry.tensor);
  }
  return weights;
}

}  // namespace headrace::pipeline
