// Compares a generated kernel with the operators that it stands for, as ATen runs them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "headrace/graph/graph.h"

namespace headrace::compile {

/// Operators that run as one kernel, and the values that it reads and writes.
struct FusedNodes {
  const graph::Graph& graph;
  std::span<const graph::NodeId> nodes;
  std::span<const graph::ValueId> reads;
  std::span<const graph::ValueId> writes;

  /// From a tensor for each of `reads`, one for each of `writes`.
  [[nodiscard]] graph::Tensors run_unfused(const graph::Tensors& inputs) const;
};

using Kernel = c10::function_ref<graph::Tensors(const graph::Tensors& inputs)>;

/// Element by element. Random numbers take the place of the floating-point `inputs`, whose own
/// values, such as a gradient of zeros, could hide a fault. It waits for the device.
bool agrees_with_aten(const FusedNodes& fused, graph::Tensors inputs, Kernel kernel);

}  // namespace headrace::compile
