#include "headrace/pipeline/eager/access.h"

#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/graph/graph.h"

namespace headrace::pipeline {
namespace {

const void* storage_behind(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

}  // namespace

ParameterAccess::ParameterAccess(const graph::Subject& subject,
                                 const runtime::Coordinator& coordinator,
                                 const runtime::Holdings& holdings) {
  for (const graph::NamedTensor& entry : holdings.parameters()) {
    if (coordinator.replica_peers().ranks() > 1 || holdings.holders(entry.name).size() > 1)
      shared_.emplace_back(entry, dispatch::version_of(entry.tensor));
  }
  for (const auto& [name, tensor] : subject.state) absent_.emplace(storage_behind(tensor), name);
  for (const auto& [name, tensor] : subject.state) {
    if (holdings.holds(coordinator.rank(), name)) absent_.erase(storage_behind(tensor));
  }
  absent_.erase(nullptr);
}

void ParameterAccess::check_reads(const dispatch::Stack& arguments) const {
  const auto check = [this](const at::Tensor& tensor) {
    const auto found = absent_.find(storage_behind(tensor));
    if (found == absent_.end()) return;
    fail("Pipeline: a layer reads \"", found->second, "\", which it does not register and only ",
         "another process holds. Register it in that layer too, or use compile=True.");
  };
  for (const c10::IValue& argument : arguments) graph::for_each_tensor(argument, check);
}

void ParameterAccess::check_unwritten() const {
  for (const auto& [entry, version] : shared_) {
    if (dispatch::version_of(entry.tensor) == version) continue;
    fail("Pipeline: a layer writes to the parameter \"", entry.name, "\", of which other ",
         "processes have copies. Write to it outside the model, on every rank.");
  }
}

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
runtime::Homes homes_of(const graph::Subject& subject, const detail::Chain& chain,
                        const EagerLayout& layout) {
  std::unordered_map<std::string, c10::Device> by_layer;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    for (const detail::Layer& layer : layout.layers_of(chain, stage)) {
      by_layer.emplace(layer.name, layout.plan.stages[stage].device);
    }
  }
  by_layer.emplace("loss_fn", layout.plan.stages.back().device);
  runtime::Homes homes;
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

void Replicas::collect(runtime::Gradients& gradients, int stage, int rank) const {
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
