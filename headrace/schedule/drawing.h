// What the pictures of a timeline share.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"
#include "headrace/schedule/trace.h"

namespace headrace::schedule {

// What both kinds of trace take from their options.

/// All printable.
struct TraceText {
  std::string title;
  /// One per stage, empty where there is none.
  std::vector<std::string> labels;
};

/// Throws `ArgumentError`, in the name of `call`, if there are labels but not one per stage.
TraceText trace_text(std::string_view call, const Schedule& schedule, const TraceOptions& options);

/// `TimeUnit::none` counts as a millisecond.
double microseconds_in(TimeUnit unit);

inline constexpr std::array kAllPasses{Pass::forward, Pass::input_gradient, Pass::weight_gradient,
                                       Pass::backward};

/// "forward", "input gradient", "weight gradient" or "backward".
std::string_view pass_name(Pass pass);

/// A copy that starts at time 0, with its step, span and work taken from the intervals. Throws
/// `ArgumentError`, in the name of `call`, unless each action has an interval after the one before.
Timeline drawable(std::string_view call, const Schedule& schedule, Timeline timeline);

size_t count_actions(const Schedule& schedule);

/// The median length of the intervals that take any time, or 0.
double typical_duration(const Timeline& timeline);

/// For each stage, how many earlier stages its rank holds.
std::vector<int> stage_slots(const Schedule& schedule);

/// The fraction of a slice of time that each `Pass` takes. The rest is idle.
using PassShares = std::array<double, kAllPasses.size()>;

/// Cuts the step of a drawable timeline into equal slices, and averages ranks `first` to `last`.
std::vector<PassShares> slice_time(const Schedule& schedule, const Timeline& timeline, int first,
                                   int last, int slices);

}  // namespace headrace::schedule
