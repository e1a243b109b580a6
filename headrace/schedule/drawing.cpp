// Checks a timeline against its schedule and summarises it.
#include "headrace/schedule/drawing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/accounting.h"

namespace headrace::schedule {
namespace {

void check_intervals(std::string_view call, const std::vector<Action>& actions,
                     const std::vector<Interval>& intervals, int rank) {
  if (intervals.size() != actions.size()) {
    fail<ArgumentError>(call, ": rank ", rank, " has ", counted(actions.size(), "action"), " but ",
                        counted(intervals.size(), "interval"), ". Pass one interval per action.");
  }
  for (size_t index = 0; index < actions.size(); ++index) {
    const auto [start, end] = intervals[index];
    const bool in_turn = index == 0 || within(intervals[index - 1].end, start);
    if (!std::isfinite(end - start) || start < 0 || end < start || !in_turn) {
      fail<ArgumentError>(call, ": ", actions[index], " runs from ", start, " to ", end,
                          ". Times must be finite, from 0 up, and in order along a rank.");
    }
  }
}

/// Also removes the overlaps that rounding leaves. Returns the time spent computing.
double shift_intervals(std::vector<Interval>& intervals, double origin) {
  double busy = 0;
  double free_at = 0;
  for (auto& [start, end] : intervals) {
    start = std::max(start - origin, free_at);
    end = free_at = std::max(end - origin, start);
    busy += end - start;
  }
  return busy;
}

}  // namespace

std::string_view pass_name(Pass pass) {
  constexpr std::array kNames{"forward", "input gradient", "weight gradient", "backward"};
  return kNames.at(static_cast<size_t>(pass));
}

Timeline drawable(std::string_view call, const Schedule& schedule, Timeline timeline) {
  if (std::cmp_not_equal(timeline.ranks.size(), schedule.ranks())) {
    fail<ArgumentError>(call, ": the schedule has ", counted(schedule.ranks(), "rank"),
                        " but the timeline has ", timeline.ranks.size(),
                        ". Pass the timeline of this schedule.");
  }
  double origin = std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    check_intervals(call, schedule.actions(rank), timeline.ranks[rank].intervals, rank);
    origin = std::min(origin, timeline.ranks[rank].intervals.front().start);
  }
  timeline.step = timeline.span = timeline.work = 0;
  for (RankTimeline& rank : timeline.ranks) {
    timeline.work += shift_intervals(rank.intervals, origin) / schedule.ranks();
    const double finish = rank.intervals.back().end;
    timeline.step = std::max(timeline.step, finish);
    timeline.span = std::max(timeline.span, finish - rank.intervals.front().start);
  }
  return timeline;
}

size_t count_actions(const Schedule& schedule) {
  size_t count = 0;
  for (const auto& row : schedule.rows()) count += row.size();
  return count;
}

double typical_duration(const Timeline& timeline) {
  std::vector<double> durations;
  for (const RankTimeline& rank : timeline.ranks) {
    for (const auto& [start, end] : rank.intervals) {
      if (end > start) durations.push_back(end - start);
    }
  }
  if (durations.empty()) return 0;
  const auto middle = durations.begin() + ((durations.size() - 1) / 2);
  std::ranges::nth_element(durations, middle);
  return *middle;
}

std::vector<int> stage_slots(const Schedule& schedule) {
  std::vector<int> slots;
  std::vector<int> seen(schedule.ranks());
  for (const int rank : schedule.placement()) slots.push_back(seen[rank]++);
  return slots;
}

std::vector<PassShares> slice_time(const Schedule& schedule, const Timeline& timeline, int first,
                                   int last, int slices) {
  std::vector<PassShares> shares(slices);
  for (int rank = first; rank <= last && timeline.step > 0; ++rank) {
    for (size_t index = 0; const Action& action : schedule.actions(rank)) {
      const Interval interval = timeline.ranks[rank].intervals[index++];
      const double start = interval.start / timeline.step * slices;
      const double end = interval.end / timeline.step * slices;
      for (int slice = static_cast<int>(start); slice < end && slice < slices; ++slice) {
        const double covered = std::min<double>(end, slice + 1) - std::max<double>(start, slice);
        shares[slice][static_cast<size_t>(action.pass)] += covered / (last - first + 1);
      }
    }
  }
  return shares;
}

}  // namespace headrace::schedule
