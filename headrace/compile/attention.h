// Steps that compute attention and its gradients by `linalg/`.
#pragma once

#include <memory>

#include "headrace/compile/step.h"

namespace headrace::compile {

/// Null unless the node is ATen's attention for the CPU or its backward pass, with no dropout and
/// with heads that fit the cache.
std::unique_ptr<Step> make_attention(const graph::Graph& graph, const graph::Node& node);

}  // namespace headrace::compile
