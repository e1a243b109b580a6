// Compares a step's gradients with those of the unsplit model.
#pragma once

#include <optional>

#include "headrace/pipeline/batch.h"

namespace headrace::pipeline {

/// With the same values and `requires_grad`, and no part in the original's history.
at::Tensor independent_copy(const at::Tensor& argument);

/// `batch` has taken a step, with that seed, on copies of the call's inputs. Throws `Error` where
/// the relative difference in norm passes `tolerance`, which by default suits the precision.
void compare_with_unsplit(const Call& call, Batch& batch, const runtime::Parameters& parameters,
                          uint64_t seed, const Loss& loss, runtime::Gradients& gradients,
                          std::optional<double> tolerance);

}  // namespace headrace::pipeline
