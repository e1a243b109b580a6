// Turns the options of `headrace schedule` into a timed schedule.
#include "cli/schedule_command.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <utility>

#include "cli/report.h"
#include "cli/timing.h"
#include "headrace/base/error.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/sizes.h"

namespace headrace::cli {
namespace {

schedule::Costs costs_for(const ScheduleRequest& request, int stages_per_rank) {
  const std::int64_t stages = std::int64_t{request.ranks} * stages_per_rank;
  schedule::check_sizes("schedule", request.ranks, stages, request.microbatches);
  return requested_costs("schedule", request.timing, request.ranks, static_cast<int>(stages));
}

void check_name(const std::string& name) {
  const auto names = schedule::names();
  if (name != "auto" && std::ranges::find(names, name) == names.end()) {
    fail<ArgumentError>("schedule: unknown schedule \"", name, "\". Choose from ", join(names),
                        ", or auto.");
  }
}

TimedSchedule time_named(const ScheduleRequest& request) {
  const auto costs = costs_for(request, schedule::stages_per_rank(request.name));
  TimedSchedule timed =
      with_timeline(make_schedule(request.name, request.ranks, request.microbatches), costs);
  check_memory("schedule", timed, request.timing);
  return timed;
}

TimedSchedule time_chosen(const ScheduleRequest& request, int stages_per_rank) {
  const auto costs = costs_for(request, stages_per_rank);
  return with_timeline(schedule::choose(request.ranks, request.microbatches, costs,
                                        request.timing.memory, request.timing.objective),
                       costs);
}

/// No model fixes the number of stages here, so each that a family uses is tried.
TimedSchedule time_auto(const ScheduleRequest& request) {
  std::set<int> counts;
  for (const std::string_view name : schedule::names()) {
    counts.insert(schedule::stages_per_rank(name));
  }
  TimedSchedule best = time_chosen(request, counts.extract(counts.begin()).value());
  for (const int stages_per_rank : counts) {
    TimedSchedule other = time_chosen(request, stages_per_rank);
    if (!schedule::within(best.timeline.length(request.timing.objective),
                          other.timeline.length(request.timing.objective))) {
      best = std::move(other);
    }
  }
  return best;
}

}  // namespace

std::string run_schedule(const ScheduleRequest& request) {
  check_name(request.name);
  const TimedSchedule timed = request.name == "auto" ? time_auto(request) : time_named(request);
  return report(timed, request.timing.objective, request.output);
}

}  // namespace headrace::cli
