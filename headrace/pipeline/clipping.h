// Clipping gradients by their joint norm.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace headrace::pipeline {

/// Returns the norm that they had.
at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm);

}  // namespace headrace::pipeline
