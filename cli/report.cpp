// Formats a timed schedule for people and for programs.
#include "cli/report.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <iomanip>
#include <nlohmann/json.hpp>

#include "headrace/base/text.h"
#include "headrace/schedule/picture.h"
#include "headrace/schedule/trace.h"
#include "headrace/schedule/user_file.h"

namespace headrace::cli {
namespace {

using Json = nlohmann::ordered_json;

int terminal_width() {
  winsize size{};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : 120;
}

const char* objective_name(schedule::Objective objective) {
  return objective == schedule::Objective::step ? "step" : "span";
}

Json row_json(const std::vector<Action>& actions, const schedule::RankTimeline& timeline) {
  Json row = Json::array();
  for (size_t index = 0; index < actions.size(); ++index) {
    row.push_back({
        {"action", concat(actions[index])},
        {"start", timeline.intervals[index].start},
        {"end", timeline.intervals[index].end},
    });
  }
  return row;
}

std::string heading(const Schedule& plan) {
  return concat(plan.name(), ": ", counted(plan.ranks(), "rank"), ", ",
                counted(plan.stages(), "stage"), ", ", counted(plan.microbatches(), "micro-batch"),
                '\n');
}

std::string figures(const schedule::Timeline& timeline, schedule::Objective objective) {
  return concat("\nstep         ", timeline.step,         //
                "\nspan         ", timeline.span,         //
                "\npeak memory  ", timeline.peak_memory,  //
                "\nbubble       ", std::fixed, std::setprecision(4), timeline.bubble(objective),
                " (by ", objective_name(objective), ")\n");
}

std::string text_report(const TimedSchedule& timed, schedule::Objective objective) {
  const auto& [plan, timeline] = timed;
  const auto [lines, key] = schedule::draw_text(plan, timeline, terminal_width());
  return concat(heading(plan), '\n', lines, '\n', key, figures(timeline, objective));
}

std::string json_report(const TimedSchedule& timed, schedule::Objective objective) {
  const auto& [plan, timeline] = timed;
  Json report{
      {"name", plan.name()},
      {"ranks", plan.ranks()},
      {"stages", plan.stages()},
      {"microbatches", plan.microbatches()},
      {"placement", plan.placement()},
      {"objective", objective_name(objective)},
      {"step", timeline.step},
      {"span", timeline.span},
      {"bubble", timeline.bubble(objective)},
      {"peak_memory", timeline.peak_memory},
  };
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    report["timeline"].push_back(row_json(plan.actions(rank), timeline.ranks[rank]));
  }
  return report.dump() + '\n';
}

}  // namespace

std::string report(const TimedSchedule& timed, schedule::Objective objective,
                   const OutputRequest& output) {
  const auto& [plan, timeline] = timed;
  const schedule::TraceOptions options{.objective = objective};
  switch (output.format) {
    case Format::timeline:
      return text_report(timed, objective);
    case Format::csv:
      return plan.csv();
    case Format::json:
      return json_report(timed, objective);
    case Format::svg:
      schedule::write_user_file("--svg", output.file, schedule::draw_svg(plan, timeline, options));
      break;
    case Format::trace:
      schedule::write_trace(output.file, plan, timeline, options);
      break;
  }
  return heading(plan) + figures(timeline, objective);
}

}  // namespace headrace::cli
