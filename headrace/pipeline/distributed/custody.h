// Remembers which ranks hold a parameter's trained values, beyond the life of the pipeline that
// trained it. Another pipeline of the same model would otherwise compute with stale copies.
#pragma once

#include <string>
#include <vector>

#include "headrace/pipeline/distributed/copies.h"

namespace headrace::pipeline {

/// From now on, the values that count are those of these holders.
void take_custody(const Crew& crew, const Holdings& holdings);

/// Gives these holders the values that count, where another pipeline has custody. If that had other
/// ranks, throws `ArgumentError` for a stale copy. `crew` may be null.
void catch_up(const std::string& caller, Crew* crew, const Holdings& holdings,
              const std::vector<graph::NamedTensor>& state);

}  // namespace headrace::pipeline
