// What processes that each compile a model for themselves must know about a variant.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "headrace/compile/tracer.h"
#include "headrace/pipeline/compiled/task.h"
#include "headrace/runtime/holdings.h"
#include "headrace/shard/partition.h"

namespace headrace::pipeline {

/// Those under which the micro-batches' stages fit together.
runtime::Facts facts_of(const MicroBatches& microbatches);

/// Under which replicas can exchange tokens with each other's experts.
runtime::Fact fact_of_experts(const std::vector<const Variant*>& variants);

/// And under which they compute with the same numbers, of those that the code has made.
runtime::Facts facts_of(std::span<const compile::Traced> traces);

/// Any other operator may be written in Python.
bool runs_only_aten(const MicroBatches& microbatches);

/// The state that each rank reads, in its stages or to finish the call.
std::vector<runtime::Need> needs_of(const std::vector<std::shared_ptr<const Variant>>& variants,
                                    const Schedule& schedule);

/// The same for a whole batch. The caller keeps the old contents of what the model writes to, and
/// so needs that too if the pipeline `gathers` weights.
std::vector<runtime::Need> needs_of(
    const shard::Partition& partition,
    const std::vector<std::vector<std::shared_ptr<const Variant>>>& rounds,
    const Schedule& schedule, bool gathers);

/// And for batches of their own, where each process computes for itself what one leaves in the
/// state for the next.
std::vector<runtime::Need> needs_with_updates(
    const std::vector<std::shared_ptr<const Variant>>& variants, const Schedule& schedule);

/// The values that a rank's stages leave for the caller, micro-batch by micro-batch.
std::vector<std::pair<MicroBatch*, graph::ValueId>> results_of(MicroBatches& microbatches,
                                                               const Schedule& schedule, int rank,
                                                               runtime::Passes passes);

}  // namespace headrace::pipeline
