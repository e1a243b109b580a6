#include "headrace/pipeline/eager/replicas.h"

#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"

namespace headrace::pipeline {
namespace {

// BatchNorm, for one, writes to its buffers and leaves their versions.
bool have_same_bytes(const at::Tensor& original, const at::Tensor& copy) {
  if (!dispatch::is_plain(original)) return true;
  const dispatch::Bypass bypass;
  return dispatch::bytes_of(dispatch::copy_to(original, copy.device()))
      .equal(dispatch::bytes_of(copy));
}

}  // namespace

// The front ends name a tensor after the first module that holds it.
Homes homes_of(const graph::Subject& subject, const detail::Chain& chain,
               const EagerLayout& layout) {
  std::unordered_map<std::string, c10::Device> by_layer;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    for (const detail::Layer& layer : layout.layers_of(chain, stage)) {
      by_layer.emplace(layer.name, layout.plan.stages[stage].device);
    }
  }
  by_layer.emplace("loss_fn", layout.plan.stages.back().device);
  Homes homes;
  for (const graph::NamedTensor& entry : subject.state) {
    auto layer = by_layer.end();
    for (size_t dot = entry.name.find('.'); layer == by_layer.end() && dot != std::string::npos;
         dot = entry.name.find('.', dot + 1)) {
      layer = by_layer.find(entry.name.substr(0, dot));
    }
    homes.push_back(layer != by_layer.end() ? std::optional(layer->second) : std::nullopt);
  }
  return homes;
}

Replicas::Replicas(const graph::Subject& subject, c10::Device device) : device_(device) {
  for (size_t i = 0; i < subject.state.size(); ++i) {
    const auto& [name, tensor] = subject.state[i];
    if (tensor.device() == device || tensor.is_meta() || !tensor.is_leaf()) continue;
    entries_[tensor.unsafeGetTensorImpl()] = {.name = name,
                                              .original = tensor,
                                              .is_buffer = i >= subject.parameters,
                                              .version = dispatch::version_of(tensor)};
  }
}

void Replicas::substitute_all(dispatch::Stack& arguments) {
  const auto local = [this](const at::Tensor& tensor) {
    const auto found = entries_.find(tensor.unsafeGetTensorImpl());
    if (found == entries_.end()) return tensor;
    at::Tensor& copy = found->second.copy;
    if (!copy.defined()) {
      copy = dispatch::copy_to(tensor, device_).set_requires_grad(tensor.requires_grad());
      originals_[copy.unsafeGetTensorImpl()] = tensor;
    }
    return copy;
  };
  for (c10::IValue& argument : arguments) argument = graph::map_tensors(argument, local);
}

const at::Tensor& Replicas::original_of(const at::Tensor& tensor) const {
  const auto found = originals_.find(tensor.unsafeGetTensorImpl());
  return found != originals_.end() ? found->second : tensor;
}

void Replicas::collect(Gradients& gradients, int stage, int rank) const {
  for (const auto& [identity, entry] : entries_) {
    if (!entry.copy.defined() || !entry.copy.grad().defined()) continue;
    gradients.add(entry.original, stage, rank, std::exchange(entry.copy.mutable_grad(), {}));
  }
}

void Replicas::check_unwritten() const {
  for (const auto& [identity, entry] : entries_) {
    if (!entry.copy.defined()) continue;
    if (dispatch::version_of(entry.original) == entry.version &&
        dispatch::version_of(entry.copy) == 0 &&
        (!entry.is_buffer || have_same_bytes(entry.original, entry.copy))) {
      continue;
    }
    fail("Pipeline: \"", entry.name, "\" is written to while stages on ", entry.original.device(),
         " and ", device_, " use it. Keep those layers in one stage with split, or use ",
         "compile=True.");
  }
}

}  // namespace headrace::pipeline
