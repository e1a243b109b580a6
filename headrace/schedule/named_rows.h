// The named schedules as rows, for a search that verifies only the one it keeps.
#pragma once

#include <optional>
#include <string_view>

#include "headrace/schedule/walk.h"

namespace headrace::schedule {

/// The rows of `make_schedule`, not yet verified.
Rows named_rows(std::string_view name, int ranks, int microbatches,
                std::optional<int> stages_per_rank = {});

}  // namespace headrace::schedule
