// Maps a timeline's intervals to columns of text.
#include "headrace/schedule/picture.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <numeric>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/schedule/accounting.h"
#include "headrace/schedule/drawing.h"

namespace headrace::schedule {
namespace {

constexpr int kMaxTextRanks = 64;
constexpr int kSampledRanks = 32;

/// `#`, `FFF`, `F3-` or `2F3-`.
enum class TextDetail : std::uint8_t { slices, letters, microbatches, stages };

struct TextScale {
  double columns_per_time = 0;
  TextDetail detail = TextDetail::letters;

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
/// Upper and lower case tell two stages of a rank apart; more need their numbers.
TextScale fit_scale(const Schedule& schedule, const Timeline& timeline, int most_slot,
                    int columns) {
  const double densest = columns / timeline.step;
  if (!std::isfinite(densest)) return {};
  if (!within(1, typical_duration(timeline) * densest)) return {densest, TextDetail::slices};
  const double shortest = shortest_interval(timeline);
  const double room = std::floor((shortest * densest) + 1e-9);
  const double label = concat('F', schedule.microbatches() - 1).size();
  const double staged = label + concat(schedule.stages() - 1).size() + 1;
  if (most_slot > 1 && room >= staged) return {staged / shortest, TextDetail::stages};
  if (room >= label) return {std::min(room, label + 1) / shortest, TextDetail::microbatches};
  return {room >= 1 ? room / shortest : densest, TextDetail::letters};
}

std::string draw_action(const Action& action, int slot, size_t columns, TextDetail detail) {
  const char upper = letter(action.pass);
  const char mark = slot % 2 == 1 ? static_cast<char>(std::tolower(upper)) : upper;
  std::string cell;
  if (detail == TextDetail::stages) cell = concat(action);
  if (detail == TextDetail::microbatches) cell = concat(mark, action.microbatch);
  cell.resize(columns, cell.empty() ? mark : '-');
  return cell;
}

std::string draw_actions(const std::vector<Action>& actions, const RankTimeline& times,
                         const std::vector<int>& slots, const TextScale& scale) {
  std::string line;
  for (size_t index = 0; const Action& action : actions) {
    const auto [start, end] = times.intervals[index++];
    line.resize(scale.column(start), '.');
    line += draw_action(action, slots[action.stage], scale.column(end) - line.size(), scale.detail);
  }
  return line;
}

char slice_mark(const PassShares& shares) {
  constexpr double kNearlyAll = 0.95;
  const double busy = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (busy < kNearlyAll) return busy > 1 - kNearlyAll ? ':' : '.';
  const auto* largest = std::ranges::max_element(shares);
  return *largest >= kNearlyAll ? letter(static_cast<Pass>(largest - shares.begin())) : '#';
}

std::string draw_slices(const Schedule& schedule, const Timeline& timeline, int rank, int columns) {
  std::string line;
  for (const PassShares& shares : slice_time(schedule, timeline, rank, rank, columns)) {
    line += slice_mark(shares);
  }
  return line;
}

std::string text_key(TextDetail detail, int most_slot) {
  const std::string key = "F forward, I input gradient, W weight gradient, B both, . idle\n";
  if (detail == TextDetail::slices) {
    return key + "A column covers several actions: # is a mix of passes, : is partly idle.\n";
  }
  if (detail == TextDetail::stages) return key + "2F3 is stage 2, F, micro-batch 3.\n";
  if (most_slot > 1) return key + "Lower case is a rank's second, fourth, ... stage.\n";
  return most_slot == 1 ? key + "Lower case is a rank's second stage.\n" : key;
}

}  // namespace

TextPicture draw_text(const Schedule& schedule, const Timeline& timeline, int width) {
  const Timeline times = drawable("draw_text", schedule, timeline);
  const int ranks = schedule.ranks();
  const int digits = static_cast<int>(concat(ranks - 1).size());
  const int columns = std::max(width, 20) - digits - std::string_view("rank  ").size();
  const std::vector<int> slots = stage_slots(schedule);
  const int most_slot = std::ranges::max(slots);
  const TextScale scale = fit_scale(schedule, times, most_slot, columns);
  const int shown = ranks > kMaxTextRanks ? kSampledRanks : ranks;
  TextPicture picture{.key = text_key(scale.detail, most_slot)};
  for (int index = 0; index < shown; ++index) {
    const int rank = shown == ranks ? index : index * (ranks - 1) / (shown - 1);
    std::string line = scale.detail == TextDetail::slices
                           ? draw_slices(schedule, times, rank, columns)
                           : draw_actions(schedule.actions(rank), times.ranks[rank], slots, scale);
    line.resize(scale.column(times.step), '.');
    picture.lines += concat("rank ", std::setw(digits), rank, ' ', line, '\n');
  }
  if (shown < ranks) picture.key += concat(shown, " of the ", ranks, " ranks are shown.\n");
  return picture;
}

}  // namespace headrace::schedule
