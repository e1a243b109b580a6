// What autograd must know of sharded tensors: where a gradient changes its layout.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace headrace::dispatch {

/// From now on, the gradient of a leaf or a plain tensor passes through `gradient_for`, ahead of
/// any hook of the user's. Does nothing for other tensors.
void keep_gradient_layout(const at::Tensor& tensor);

using Pullback = std::function<at::Tensor(const at::Tensor& gradient)>;

/// If autograd is following `input`, makes `output` a linear function of it, which saves nothing.
/// `name` is a literal. For an output that `is_alias`, autograd then refuses writes that it could
/// not follow.
void attach_pullback(const char* name, const at::Tensor& input, const at::Tensor& output,
                     Pullback pullback, bool is_alias = false);

/// The leaves whose gradients come from these tensors by way of a sharded one that is a leaf, or of
/// a pullback.
std::vector<at::Tensor> leaves_behind_sharding(const std::vector<at::Tensor>& tensors);

/// The leaf that gets the first gradient of the backward node that this thread is running, if any.
at::Tensor leaf_being_differentiated();

}  // namespace headrace::dispatch
