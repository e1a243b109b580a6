// Turns the options of `headrace schedule` into a timed schedule.
#include "cli/schedule_command.h"

#include <algorithm>
#include <utility>

#include "cli/report.h"
#include "cli/timing.h"
#include "headrace/base/error.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/sizes.h"

namespace headrace::cli {
namespace {

void check_name(const std::string& name) {
  const auto names = schedule::names();
  if (name != "auto" && std::ranges::find(names, name) == names.end()) {
    fail<ArgumentError>("schedule: unknown schedule \"", name, "\". Choose from ", join(names),
                        ", or auto.");
  }
}

/// `shares` has one stage per rank.
Schedule requested_schedule(const ScheduleRequest& request, const schedule::Costs& shares) {
  if (request.name != "auto") {
    return make_schedule(request.name, request.ranks, request.microbatches,
                         request.stages_per_rank);
  }
  return schedule::search(request.ranks, request.microbatches,
                          {.share = shares.stages.front(),
                           .latency = shares.latency,
                           .memory = request.timing.memory,
                           .objective = request.timing.objective,
                           .stages_per_rank = request.stages_per_rank});
}

void check_sizes(const ScheduleRequest& request) {
  const int fewest = request.name == "auto" ? 1 : schedule::stages_per_rank(request.name);
  schedule::check_even_sizes("schedule", request.ranks, request.stages_per_rank.value_or(fewest),
                             request.microbatches);
}

}  // namespace

std::string run_schedule(const ScheduleRequest& request) {
  check_name(request.name);
  check_sizes(request);
  const auto costs = [&](int stages) {
    return requested_costs("schedule", request.timing, request.ranks, stages);
  };
  Schedule plan = requested_schedule(request, costs(request.ranks));
  const int stages = plan.stages();
  const TimedSchedule timed = with_timeline(std::move(plan), costs(stages));
  check_memory("schedule", timed, request.timing);
  return report(timed, request.timing.objective, request.output);
}

}  // namespace headrace::cli
