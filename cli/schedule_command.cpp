// Turns the options of `headrace schedule` into a timed schedule.
#include "cli/schedule_command.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "cli/report.h"
#include "headrace/base/error.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/sizes.h"

namespace headrace::cli {
namespace {

/// Empty unless every comma-separated field is a cost.
std::vector<double> parse_costs(const std::string& text) {
  std::vector<double> values;
  std::istringstream fields(text + ',');
  for (std::string field; std::getline(fields, field, ',');) {
    std::istringstream number(field);
    double value = 0;
    if (!(number >> value) || !(number >> std::ws).eof() || !schedule::is_cost(value)) {
      return {};
    }
    values.push_back(value);
  }
  return values;
}

schedule::Costs requested_costs(const ScheduleRequest& request, int stages_per_rank) {
  const std::int64_t stages = std::int64_t{request.ranks} * stages_per_rank;
  schedule::check_sizes("schedule", request.ranks, stages, request.microbatches);
  const std::vector<double> cost = parse_costs(request.cost);
  if (cost.size() != 3 && cost.size() != 4) {
    fail<ArgumentError>("schedule: --cost is \"", request.cost,
                        "\" but must be F,I,W or F,I,W,LATENCY, each a number from 0 to 1e100, ",
                        "as in --cost 2,2,1,0.1.");
  }
  const schedule::StageCost share{
      .forward = cost[0],
      .input_gradient = cost[1],
      .weight_gradient = cost[2],
      .kept_for_w = request.kept_for_w,
  };
  return schedule::even_costs(request.ranks, static_cast<int>(stages), share,
                              cost.size() == 4 ? cost[3] : 0);
}

void check_request(const ScheduleRequest& request) {
  const auto names = schedule::names();
  if (request.name != "auto" && std::ranges::find(names, request.name) == names.end()) {
    fail<ArgumentError>("schedule: unknown schedule \"", request.name, "\". Choose from ",
                        join(names), ", or auto.");
  }
  if (!schedule::is_cost(request.kept_for_w) || request.kept_for_w > 1) {
    fail<ArgumentError>("schedule: --kept-for-w is ", request.kept_for_w,
                        " but must be from 0 to 1.");
  }
}

TimedSchedule with_timeline(Schedule plan, const schedule::Costs& costs) {
  schedule::Timeline timeline = schedule::simulate(plan, costs);
  return {.schedule = std::move(plan), .timeline = std::move(timeline)};
}

TimedSchedule time_named(const ScheduleRequest& request) {
  const auto costs = requested_costs(request, schedule::stages_per_rank(request.name));
  TimedSchedule timed =
      with_timeline(make_schedule(request.name, request.ranks, request.microbatches), costs);
  if (request.memory && !schedule::within(timed.timeline.peak_memory, *request.memory)) {
    fail<ArgumentError>("schedule: ", request.name, " needs memory ", timed.timeline.peak_memory,
                        " but --memory is ", *request.memory, ". Raise it, or use auto.");
  }
  return timed;
}

TimedSchedule time_chosen(const ScheduleRequest& request, int stages_per_rank) {
  const auto costs = requested_costs(request, stages_per_rank);
  return with_timeline(schedule::choose(request.ranks, request.microbatches, costs, request.memory,
                                        request.objective),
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
    if (!schedule::within(best.timeline.length(request.objective),
                          other.timeline.length(request.objective))) {
      best = std::move(other);
    }
  }
  return best;
}

}  // namespace

std::string run_schedule(const ScheduleRequest& request) {
  check_request(request);
  const TimedSchedule timed = request.name == "auto" ? time_auto(request) : time_named(request);
  switch (request.format) {
    case Format::csv:
      return timed.schedule.csv();
    case Format::json:
      return json_report(timed, request.objective);
    default:
      return text_report(timed, request.objective);
  }
}

}  // namespace headrace::cli
