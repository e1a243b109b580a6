// Deferred BatchNorm: running statistics that move once per step, as the whole batch would move
// them.
#pragma once

#include <unordered_set>

#include "headrace/pipeline/compiled/binding.h"

namespace headrace::pipeline {

/// Once the stages have run, gives the whole batch's mean and variance to the first micro-batch
/// that calls each BatchNorm. Returns the identities of the buffers that only it should update.
std::unordered_set<const void*> pool_statistics(MicroBatches& microbatches);

}  // namespace headrace::pipeline
