// Draws a timeline for the terminal.
#pragma once

#include <string>

#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {

struct TextPicture {
  /// A line per rank, with time running to the right.
  std::string lines;
  /// What the marks in these lines mean.
  std::string key;
};

/// The lines have at most `width` columns (but at least 20). An action shows its letter, and its
/// numbers if all have room for them. Where most actions are narrower than a column, a column sums
/// up its slice of time. Of more than 64 ranks, 32 are shown.
TextPicture draw_text(const Schedule& schedule, const Timeline& timeline, int width);

}  // namespace headrace::schedule
