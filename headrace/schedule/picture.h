// Draws a timeline for the terminal.
#pragma once

#include <string>

#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {

/// A line per rank, with time running to the right, in at most `width` columns (but at least 20).
/// An action shows its letter, and its micro-batch if all have room for that; idle time is dots.
/// A rank's second, fourth, ... stage is in lower case.
std::string draw_text(const Schedule& schedule, const Timeline& timeline, int width);

}  // namespace headrace::schedule
