// Clipping gradients by their joint norm.
#pragma once

#include <vector>

#include "headrace/graph/subject.h"

namespace headrace::pipeline {

class Site;

/// Takes the parameters that this process holds, and returns the norm over all ranks.
at::Tensor clip_grad_norm(const std::vector<graph::NamedTensor>& parameters, double max_norm,
                          const Site& site);

}  // namespace headrace::pipeline
