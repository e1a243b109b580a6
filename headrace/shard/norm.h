// The norm of many sharded tensors together.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace headrace::shard {

/// The 2-norm of all that are on one mesh, for each of their meshes, with one collective on each.
std::vector<at::Tensor> norms_by_mesh(const std::vector<at::Tensor>& tensors);

}  // namespace headrace::shard
