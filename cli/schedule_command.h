// `headrace schedule`: builds, times and prints one schedule.
#pragma once

#include <optional>
#include <string>

#include "cli/request.h"

namespace headrace::cli {

struct ScheduleRequest {
  std::string name;
  int ranks = 0;
  int microbatches = 0;
  std::optional<int> stages_per_rank;
  TimingRequest timing;
  OutputRequest output;
};

/// What to print. Throws `ArgumentError` for a request that cannot be met.
std::string run_schedule(const ScheduleRequest& request);

}  // namespace headrace::cli
