// Finds how the outputs of eager stages follow the batch, with no graph to tell.
#pragma once

#include <vector>

#include "headrace/pipeline/outputs.h"

namespace headrace::pipeline {

/// By output. One follows the batch unless it is the same for all micro-batches and is no sum over
/// their rows.
std::vector<bool> find_followers(const std::vector<Outputs>& microbatches);

}  // namespace headrace::pipeline
