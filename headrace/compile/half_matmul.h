// Multiplies matrices in half precision into one in float32, without rounding the result.
#pragma once

#include <ATen/core/Tensor.h>

namespace headrace::compile {

/// `target` = or += `left` times `right`.
void multiply_halves(const at::Tensor& left, const at::Tensor& right, at::Tensor& target,
                     bool accumulates);

}  // namespace headrace::compile
