// A simulated or measured timeline as a file: an SVG to look at, or JSON for Perfetto.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {

/// What the numbers in a `Timeline` count. A simulation's are in the unit of its costs: `none`.
enum class TimeUnit : std::uint8_t { none, seconds, milliseconds, microseconds };

/// One kind of what the ranks hold.
struct MemoryPart {
  std::string kind;
  std::vector<std::int64_t> bytes = {};  // by rank
};

/// The strings may hold any bytes. They are shown as text, and cut if they are very long.
struct TraceOptions {
  /// Default: the schedule's name.
  std::string title;
  TimeUnit unit = TimeUnit::none;
  /// One per stage, or none.
  std::vector<std::string> stage_labels;
  /// The length that the SVG's bubble goes by.
  Objective objective = Objective::step;
  /// For a bar of each rank's memory in the SVG.
  std::vector<MemoryPart> memory = {};
};

// Of a timeline, these read only each rank's intervals, and `peak_memory` if it is not 0. Time
// counts from the earliest start, so a clock's readings will do. They throw `ArgumentError` if the
// timeline or the labels do not match the schedule.

/// Has no background of its own, and reads on light and dark pages. Its size is bounded: a large
/// schedule shows each pass's share of the time instead of a box per action.
std::string draw_svg(const Schedule& schedule, const Timeline& timeline,
                     const TraceOptions& options = {});

/// Chrome's trace event format: a thread per rank and a slice per action. With `TimeUnit::none`,
/// one unit is shown as a millisecond.
std::string perfetto_json(const Schedule& schedule, const Timeline& timeline,
                          const TraceOptions& options = {});

/// Writes one of the two, by the extension `.svg` or `.json`. A file that is already there is
/// replaced whole or, on an error, left as it was.
void write_trace(const std::filesystem::path& path, const Schedule& schedule,
                 const Timeline& timeline, const TraceOptions& options = {});

}  // namespace headrace::schedule
