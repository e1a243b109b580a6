// The ticks in which micro-batches move through a pipeline in lockstep.
#pragma once

#include <utility>
#include <vector>

namespace headrace::schedule {

/// The (micro-batch, stage) pairs that run at once, by stage.
using Tick = std::vector<std::pair<int, int>>;

/// GPipe's forward: stage s runs micro-batch m in tick m + s. For two of each, that is
/// `{{0, 0}}, {{1, 0}, {0, 1}}, {{1, 1}}`.
std::vector<Tick> clock_cycles(int microbatches, int stages);

}  // namespace headrace::schedule
