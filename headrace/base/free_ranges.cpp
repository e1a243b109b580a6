#include "headrace/base/free_ranges.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace headrace {

std::optional<FreeRanges::Range> FreeRanges::best_fit(int64_t bytes, int64_t floor,
                                                      int64_t ceiling) const {
  std::optional<Range> best;
  auto range = std::ranges::upper_bound(ranges_, floor, {}, &Range::end);
  for (; range != ranges_.end() && range->begin < ceiling; ++range) {
    const int64_t begin = std::max(range->begin, floor);
    const int64_t end = std::min(range->end, ceiling);
    const int64_t room = end - begin;
    if (room < bytes || (best && room >= best->end - best->begin)) continue;
    best = {.begin = begin, .end = end};
    if (room == bytes) break;
  }
  return best;
}

bool FreeRanges::take(Range range) {
  const auto around = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
  if (around == ranges_.end() || around->begin > range.begin || around->end < range.end)
    return false;
  const Range before{.begin = std::exchange(around->begin, range.end), .end = range.begin};
  if (around->begin == around->end && before.begin == before.end) {
    ranges_.erase(around);
  } else if (around->begin == around->end) {
    *around = before;
  } else if (before.begin != before.end) {
    ranges_.insert(around, before);
  }
  return true;
}

void FreeRanges::give_back(Range range) {
  const auto next = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
  const bool joins_next = next != ranges_.end() && next->begin == range.end;
  if (next != ranges_.begin() && std::prev(next)->end == range.begin) {
    std::prev(next)->end = joins_next ? next->end : range.end;
    if (joins_next) ranges_.erase(next);
  } else if (joins_next) {
    next->begin = range.begin;
  } else {
    ranges_.insert(next, range);
  }
}

}  // namespace headrace
