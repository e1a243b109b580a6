// What eager stages have written to their buffers, once all have run.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "headrace/pipeline/eager/buffers.h"
#include "headrace/pipeline/eager/observer.h"
#include "headrace/pipeline/eager/planner.h"

namespace headrace::pipeline {

std::unordered_set<const void*> identities(const BufferSnapshot& buffers);

/// Refuses any as a mixing of rows, since the whole batch would make it once.
void check_no_updates(const BufferSnapshot& before);

/// Throws `Error` if a buffer that two stages hold has been written to.
void check_updates(const BufferSnapshot& before, const detail::Chain& chain,
                   const EagerLayout& layout);

/// Moves each BatchNorm's running statistics once, from those of each micro-batch's calls.
void apply_deferred(const std::vector<std::vector<DeferredStatistics>>& microbatches,
                    const BufferSnapshot& before);

}  // namespace headrace::pipeline
