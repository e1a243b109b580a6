// The model's writes to its buffers and arguments, which happen only if the whole call succeeds.
#pragma once

#include <unordered_set>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/pipeline/compiled/task.h"

namespace headrace::pipeline {

// Deferred BatchNorm: running statistics that move once per step, as the whole batch would move
// them.

/// Once the stages have run, gives the whole batch's mean and variance to the first micro-batch
/// that calls each BatchNorm. Returns the identities of the buffers that only it should update.
std::unordered_set<const void*> pool_statistics(MicroBatches& microbatches);

using compile::Write;

/// Gives the stages their own copy of what is written, since a backward pass may follow the write.
/// Where they compute with it, each micro-batch's has the earlier ones' writes.
void prepare_updates(MicroBatches& microbatches);

/// Once the stages have run. Changes nothing.
std::vector<Write> collect_updates(MicroBatches& microbatches, bool deferred_batch_norm);

/// The entries of the state that the model writes to.
std::vector<graph::NamedTensor> updated_state(const MicroBatches& microbatches);

/// The writes that take back what the model itself would write to its state.
std::vector<Write> undoing_updates(MicroBatches& microbatches);

}  // namespace headrace::pipeline
