// Maps a timeline's intervals to columns of text.
#include "headrace/schedule/picture.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <iomanip>
#include <vector>

#include "headrace/base/text.h"

namespace headrace::schedule {
namespace {

struct TextScale {
  double columns_per_time = 0;
  bool numbered = false;

  /// The nudge keeps equal times, summed in different orders, in the same column.
  [[nodiscard]] size_t column(double time) const {
    return static_cast<size_t>((time * columns_per_time) + 0.501);
  }
};

double shortest_interval(const Timeline& timeline) {
  double shortest = timeline.step;
  for (const RankTimeline& rank : timeline.ranks) {
    for (const auto& [start, end] : rank.intervals) {
      shortest = end > start ? std::min(shortest, end - start) : shortest;
    }
  }
  return shortest;
}

/// Gives the shortest action a whole number of columns if it can, so that equals look equal.
TextScale fit_scale(const Timeline& timeline, int microbatches, int columns) {
  const double densest = columns / timeline.step;
  if (!std::isfinite(densest)) {
    return {};
  }
  const double shortest = shortest_interval(timeline);
  const auto label = static_cast<double>(concat('F', microbatches - 1).size());
  const double cell = std::min(std::floor(shortest * densest), label + 1);
  return {.columns_per_time = cell >= 1 ? cell / shortest : densest, .numbered = cell >= label};
}

std::vector<bool> lower_case_stages(const Schedule& schedule) {
  std::vector<bool> lower;
  std::vector<int> seen(schedule.ranks());
  for (const int rank : schedule.placement()) {
    lower.push_back(seen[rank]++ % 2 == 1);
  }
  return lower;
}

std::string draw_action(const Action& action, bool lower, size_t columns, bool numbered) {
  const char upper = letter(action.pass);
  const char mark = lower ? static_cast<char>(std::tolower(upper)) : upper;
  std::string cell = numbered ? concat(mark, action.microbatch) : "";
  cell.resize(columns, numbered ? '-' : mark);
  return cell;
}

}  // namespace

std::string draw_text(const Schedule& schedule, const Timeline& timeline, int width) {
  const int digits = static_cast<int>(concat(schedule.ranks() - 1).size());
  const int margin = static_cast<int>(std::string_view("rank  ").size()) + digits;
  const TextScale scale =
      fit_scale(timeline, schedule.microbatches(), std::max(width, 20) - margin);
  const std::vector<bool> lower = lower_case_stages(schedule);
  std::string text;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    std::string line;
    for (size_t index = 0; const Action& action : schedule.actions(rank)) {
      const auto [start, end] = timeline.ranks.at(rank).intervals.at(index++);
      line.resize(scale.column(start), '.');
      line +=
          draw_action(action, lower[action.stage], scale.column(end) - line.size(), scale.numbered);
    }
    line.resize(scale.column(timeline.step), '.');
    text += concat("rank ", std::setw(digits), rank, ' ', line, '\n');
  }
  return text;
}

}  // namespace headrace::schedule
