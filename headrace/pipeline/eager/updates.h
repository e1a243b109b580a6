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

/// Throws `Error` for a buffer that was written while two stages hold it. Returns a warning, or
/// nothing, about one whose updates the whole batch would not have made.
std::string check_updates(const BufferSnapshot& before, const detail::Chain& chain,
                          const EagerLayout& layout, bool is_divided);

/// Moves each BatchNorm's running statistics once, from those of each micro-batch's calls.
void apply_deferred(const std::vector<std::vector<DeferredStatistics>>& microbatches,
                    const BufferSnapshot& before);

}  // namespace headrace::pipeline
