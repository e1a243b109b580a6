// Checks a step's gradients against plain autograd on the unsplit model.
#pragma once

#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {

/// It requires grad if `argument` does, and may be written to.
at::Tensor independent_copy(const at::Tensor& argument);

/// For a batch whose stages have run. Changes nothing, and throws `Error` if a gradient differs.
void compare_with_unsplit(const Call& call, Batch& batch, const Loss& loss, Gradients& gradients);

}  // namespace headrace::pipeline
