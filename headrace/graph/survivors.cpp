#include "headrace/graph/survivors.h"

#include "headrace/dispatch/copies.h"

namespace headrace::graph {

Tensors Survivor::alive() const {
  Tensors found;
  for (const dispatch::WeakTensor& weak : tensors) {
    at::Tensor tensor = weak.lock();
    if (tensor.defined() && tensor.storage().unsafeGetStorageImpl() == storage)
      found.push_back(std::move(tensor));
  }
  return found;
}

void Survivor::fill(const at::Tensor& buffer) const {
  at::Tensor data;
  for (const at::Tensor& tensor : alive()) {
    if (!data.defined()) data = dispatch::copy_to(buffer, tensor.device());
    dispatch::rebind(tensor, data.storage(), TensorType::of(tensor));
  }
}

}  // namespace headrace::graph
