// The named schedules.
#pragma once

#include <string_view>
#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace {

/// Works for any positive sizes. On every stage, each pass takes the micro-batches in order.
/// Throws `ArgumentError` for a name that is not in `schedule::names()`.
Schedule make_schedule(std::string_view name, int ranks, int microbatches);

namespace schedule {

/// What `make_schedule` accepts, oldest family first. "auto" needs costs: see `choose`.
std::vector<std::string_view> names();

int stages_per_rank(std::string_view name);

}  // namespace schedule
}  // namespace headrace
