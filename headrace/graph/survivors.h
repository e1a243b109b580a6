// The phantoms that a model keeps after it has returned, in a list, an attribute or a member. They
// get their data once the call has computed it.
#pragma once

#include <vector>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/graph.h"

namespace headrace::graph {

/// The tensors over one storage.
struct Survivor {
  ValueId value = kBlank;
  const c10::StorageImpl* storage = nullptr;
  std::vector<dispatch::WeakTensor> tensors;

  /// Those that are still alive and over it.
  [[nodiscard]] Tensors alive() const;
  /// Gives them a copy of the value's buffer.
  void fill(const at::Tensor& buffer) const;
};

}  // namespace headrace::graph
