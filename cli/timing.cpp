// Turns --cost, --kept-for-w and --memory into costs and a check.
#include "cli/timing.h"

#include <cmath>
#include <sstream>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/schedule/accounting.h"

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

void check_memory_options(std::string_view command, const TimingRequest& request) {
  if (!schedule::is_cost(request.kept_for_w) || request.kept_for_w > 1) {
    fail<ArgumentError>(command, ": --kept-for-w is ", request.kept_for_w,
                        " but must be from 0 to 1.");
  }
  if (const double memory = request.memory.value_or(0); std::isnan(memory) || memory < 0) {
    fail<ArgumentError>(command, ": --memory is ", memory, " but must be a number from 0 up.");
  }
}

}  // namespace

schedule::Costs requested_costs(std::string_view command, const TimingRequest& request, int ranks,
                                int stages) {
  check_memory_options(command, request);
  const std::vector<double> cost = parse_costs(request.cost);
  if (cost.size() != 3 && cost.size() != 4) {
    fail<ArgumentError>(command, ": --cost is \"", request.cost,
                        "\" but must be F,I,W or F,I,W,LATENCY, each a number from 0 to 1e100, ",
                        "as in --cost 2,2,1,0.1.");
  }
  const schedule::StageCost share{
      .forward = cost[0],
      .input_gradient = cost[1],
      .weight_gradient = cost[2],
      .kept_for_w = request.kept_for_w,
  };
  return schedule::even_costs(ranks, stages, share, cost.size() == 4 ? cost[3] : 0);
}

TimedSchedule with_timeline(Schedule plan, const schedule::Costs& costs) {
  schedule::Timeline timeline = schedule::simulate(plan, costs);
  return {.schedule = std::move(plan), .timeline = std::move(timeline)};
}

void check_memory(std::string_view command, const TimedSchedule& timed,
                  const TimingRequest& request) {
  if (request.memory && !schedule::within(timed.timeline.peak_memory, *request.memory)) {
    fail<ArgumentError>(command, ": ", timed.schedule.name(), " needs memory ",
                        timed.timeline.peak_memory, " but --memory is ", *request.memory,
                        ". Raise it, or use the schedule auto.");
  }
}

}  // namespace headrace::cli
