// Times a schedule with the costs on the command line. Errors begin with the name of `command`.
#pragma once

#include <string_view>

#include "cli/request.h"
#include "headrace/schedule/schedule.h"

namespace headrace::cli {

struct TimedSchedule {
  Schedule schedule;
  schedule::Timeline timeline;
};

/// Equal stages. Throws `ArgumentError` for an option that is out of range.
schedule::Costs requested_costs(std::string_view command, const TimingRequest& request, int ranks,
                                int stages);

TimedSchedule with_timeline(Schedule plan, const schedule::Costs& costs);

/// Throws `ArgumentError` if the peak is over `--memory`.
void check_memory(std::string_view command, const TimedSchedule& timed,
                  const TimingRequest& request);

}  // namespace headrace::cli
