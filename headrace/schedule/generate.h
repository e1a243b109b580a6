// The named schedules.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace {

/// Works for any positive sizes. On every stage, each pass takes the micro-batches in order.
/// Throws `ArgumentError` for a name that is not in `schedule::names()`, or for a number of stages
/// per rank that the family does not allow.
Schedule make_schedule(std::string_view name, int ranks, int microbatches,
                       std::optional<int> stages_per_rank = {});

namespace schedule {

/// What `make_schedule` accepts. "auto" needs costs: see `choose` and `search`.
std::vector<std::string_view> names();

/// The family's own number, or its default if it takes any.
int stages_per_rank(std::string_view name);

bool allows_stages_per_rank(std::string_view name, int count);

}  // namespace schedule
}  // namespace headrace
