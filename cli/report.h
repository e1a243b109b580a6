// The forms in which a timed schedule is printed or saved.
#pragma once

#include <string>

#include "cli/request.h"
#include "cli/timing.h"

namespace headrace::cli {

/// Writes the file that `output` asks for, if any, and returns what to print.
std::string report(const TimedSchedule& timed, schedule::Objective objective,
                   const OutputRequest& output);

}  // namespace headrace::cli
