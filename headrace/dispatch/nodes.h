// Autograd's nodes, for the files of this layer. It is slow to compile: include it nowhere else.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>
#include <utility>

namespace headrace::dispatch {

namespace autograd = torch::autograd;

/// PyTorch 2.11 holds its nodes in shared pointers, and 2.13 in intrusive ones.
using NodePointer = decltype(autograd::Edge::function);

template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

inline bool has_hooks(autograd::Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

/// Whether it runs nothing but one of autograd's own formulas.
bool is_own_formula(autograd::Node& node);

}  // namespace headrace::dispatch
