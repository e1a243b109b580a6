// Writes a timeline in Chrome's trace event format, which Perfetto opens.
#include <cmath>
#include <nlohmann/json.hpp>

#include "headrace/base/error.h"
#include "headrace/schedule/drawing.h"
#include "headrace/schedule/trace.h"

namespace headrace::schedule {
namespace {

using TraceEvent = nlohmann::ordered_json;

/// Viewers reserve the id 0 for the system's idle task.
constexpr int kTraceProcess = 1;
int thread_of(int rank) { return rank + 1; }

constexpr size_t kMaxTraceEvents = 1'048'576;

/// Viewers count nanoseconds in 64 bits.
constexpr double kLongestTraceMicroseconds = 9e15;

std::string metadata_event(const char* name, int thread, const TraceEvent& arguments) {
  const TraceEvent event{
      {"name", name}, {"ph", "M"}, {"pid", kTraceProcess}, {"tid", thread}, {"args", arguments}};
  return event.dump();
}

/// Both ends are rounded to nanoseconds first, so that neighbours touch and never overlap.
void set_times(TraceEvent& event, const Interval& interval, TimeUnit unit) {
  const double start = std::round(interval.start * microseconds_in(unit) * 1e3);
  const double end = std::round(interval.end * microseconds_in(unit) * 1e3);
  event["ts"] = start / 1e3;
  event["dur"] = (end - start) / 1e3;
}

void set_action(TraceEvent& event, const Action& action, const std::string& label) {
  event["name"] = concat(action);
  event["cat"] = pass_name(action.pass);
  TraceEvent& arguments = event["args"];
  arguments["stage"] = action.stage;
  arguments["microbatch"] = action.microbatch;
  arguments.erase("label");
  if (!label.empty()) arguments["label"] = label;
}

void check_trace_size(const Schedule& schedule, const Timeline& timeline, TimeUnit unit) {
  if (count_actions(schedule) > kMaxTraceEvents) {
    fail<ArgumentError>("trace: ", count_actions(schedule), " actions are over the limit of ",
                        kMaxTraceEvents, " for Perfetto. Write an SVG or use fewer micro-batches.");
  }
  const double longest = kLongestTraceMicroseconds / microseconds_in(unit);
  if (timeline.step > longest) {
    fail<ArgumentError>("trace: a step of ", timeline.step, " is over the limit of ", longest,
                        " for Perfetto. Give the times in a larger unit.");
  }
}

}  // namespace

std::string perfetto_json(const Schedule& schedule, const Timeline& timeline,
                          const TraceOptions& options) {
  const TraceText text = trace_text("trace", schedule, options);
  const Timeline times = drawable("trace", schedule, timeline);
  check_trace_size(schedule, times, options.unit);
  // Events are dumped one by one, since a tree of a million would take gigabytes.
  std::string json = "{\"traceEvents\":[\n";
  json += metadata_event("process_name", 0, {{"name", text.title}});
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    const int thread = thread_of(rank);
    json += ",\n" + metadata_event("thread_name", thread, {{"name", concat("rank ", rank)}});
    json += ",\n" + metadata_event("thread_sort_index", thread, {{"sort_index", rank}});
    TraceEvent event{{"name", ""}, {"ph", "X"}, {"pid", kTraceProcess}, {"tid", thread}};
    for (size_t index = 0; const Action& action : schedule.actions(rank)) {
      set_times(event, times.ranks[rank].intervals[index++], options.unit);
      set_action(event, action, text.labels[action.stage]);
      json += ",\n" + event.dump();
    }
  }
  json += "\n]}\n";
  return json;
}

}  // namespace headrace::schedule
