// What both kinds of trace take from their options.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "headrace/schedule/trace.h"

namespace headrace::schedule {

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

}  // namespace headrace::schedule
