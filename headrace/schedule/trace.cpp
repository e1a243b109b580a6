// Reads a trace's options and picks its format.
#include "headrace/schedule/trace.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/drawing.h"
#include "headrace/schedule/label.h"
#include "headrace/schedule/user_file.h"

namespace headrace::schedule {

TraceText trace_text(std::string_view call, const Schedule& schedule, const TraceOptions& options) {
  constexpr size_t kLongestLabel = 200;
  const auto& labels = options.stage_labels;
  if (!labels.empty() && std::cmp_not_equal(labels.size(), schedule.stages())) {
    fail<ArgumentError>(call, ": the schedule has ", counted(schedule.stages(), "stage"),
                        " but stage_labels has ", labels.size(), ". Pass one per stage, or none.");
  }
  const std::string& title = options.title.empty() ? schedule.name() : options.title;
  TraceText text{.title = printable(title, kLongestLabel)};
  for (const std::string& label : labels) text.labels.push_back(printable(label, kLongestLabel));
  text.labels.resize(schedule.stages());
  return text;
}

double microseconds_in(TimeUnit unit) {
  constexpr std::array kMicroseconds{1e3, 1e6, 1e3, 1.0};
  return kMicroseconds.at(static_cast<size_t>(unit));
}

void write_trace(const std::filesystem::path& path, const Schedule& schedule,
                 const Timeline& timeline, const TraceOptions& options) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  if (extension != ".svg" && extension != ".json") {
    fail<ArgumentError>("trace: cannot tell the format of ", quoted_path(path),
                        ". End the name with .svg for a picture or .json for Perfetto.");
  }
  const auto format = extension == ".svg" ? draw_svg : perfetto_json;
  write_user_file("trace", path, format(schedule, timeline, options));
}

}  // namespace headrace::schedule
