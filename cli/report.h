// The printed forms of a timed schedule.
#pragma once

#include <string>

#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::cli {

struct TimedSchedule {
  Schedule schedule;
  schedule::Timeline timeline;
};

/// A picture as wide as the terminal, then the bubble and the peak memory.
std::string text_report(const TimedSchedule& timed, schedule::Objective objective);

/// The same figures, with the start and end of every action.
std::string json_report(const TimedSchedule& timed, schedule::Objective objective);

}  // namespace headrace::cli
