// Turns the options of `headrace check` into a timed schedule.
#include "cli/check_command.h"

#include <utility>

#include "cli/report.h"
#include "cli/timing.h"

namespace headrace::cli {

std::string run_check(const CheckRequest& request) {
  Schedule plan = Schedule::load(request.file);
  const auto costs = requested_costs("check", request.timing, plan.ranks(), plan.stages());
  const TimedSchedule timed = with_timeline(std::move(plan), costs);
  check_memory("check", timed, request.timing);
  return report(timed, request.timing.objective, request.output);
}

}  // namespace headrace::cli
