// Places actions one at a time, each in the first gap that suits it.
#include "headrace/schedule/pack.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace headrace::schedule {
namespace {

/// The ticks in which a rank is free.
class Calendar {
 public:
  /// Takes the first `length` free ticks in a row from `earliest` on, and returns their end.
  int book(int earliest, int length) {
    auto gap = std::ranges::upper_bound(gaps_, earliest, {}, &Gap::end);
    while (std::max(gap->start, earliest) + length > gap->end) {
      ++gap;
    }
    const Gap before{gap->start, std::max(gap->start, earliest)};
    gap->start = before.end + length;
    if (gap->start == gap->end) {
      gap = gaps_.erase(gap);
    }
    if (before.start < before.end) {
      gaps_.insert(gap, before);
    }
    return before.end + length;
  }

 private:
  struct Gap {
    int start = 0;
    int end = std::numeric_limits<int>::max();
  };

  std::vector<Gap> gaps_{Gap{}};
};

struct PackedRank {
  Calendar calendar;
  /// Each action with its end.
  std::vector<std::pair<int, Action>> placed;
  /// Entry i is a tick by which i + 1 activations have been freed.
  std::vector<int> freed;
  std::vector<Action> put_off;
  int forwards = 0;
  int all_forwards = 0;
  bool cooling = false;
};

class Packer {
 public:
  Packer(const Placement& placement, int microbatches, int capacity, CoolDown cool_down)
      : placement_(&placement),
        capacity_(capacity),
        cool_down_(cool_down),
        ends_(placement.size(), microbatches),
        ranks_(rank_count(placement)) {
    for (const int rank : placement) {
      ranks_[rank].all_forwards += microbatches;
    }
    for (PackedRank& rank : ranks_) {
      rank.placed.reserve(3 * rank.all_forwards);
    }
  }

  void add(const Action& action) {
    PackedRank& rank = ranks_[(*placement_)[action.stage]];
    if (action.pass == Pass::weight_gradient && rank.cooling) {
      rank.put_off.push_back(action);
      return;
    }
    if (action.pass == Pass::backward) {
      catch_up(rank);  // its W must not overtake those of earlier micro-batches
    }
    place(action, rank);
  }

  Rows finish() && {
    Rows rows;
    for (PackedRank& rank : ranks_) {
      catch_up(rank);
      std::ranges::stable_sort(rank.placed, {}, &std::pair<int, Action>::first);
      auto& row = rows.emplace_back(rank.placed.size());
      std::ranges::transform(rank.placed, row.begin(), &std::pair<int, Action>::second);
      rank = {};
    }
    return rows;
  }

 private:
  [[nodiscard]] int earliest(const Action& action, const PackedRank& rank) const {
    int tick = 0;
    const auto stages = static_cast<int>(placement_->size());
    for (const auto& needed : {saver_of(action), sender_of(action, stages)}) {
      tick = needed ? std::max(tick, ends_[*needed]) : tick;
    }
    if (action.microbatch > 0) {
      const Pass pass = action.pass == Pass::backward ? Pass::weight_gradient : action.pass;
      tick = std::max(tick, ends_[{action.stage, pass, action.microbatch - 1}]);
    }
    if (action.pass == Pass::forward && rank.forwards >= capacity_) {
      tick = std::max(tick, rank.freed.at(rank.forwards - capacity_));
    }
    return tick;
  }

  void catch_up(PackedRank& rank) {
    for (const Action& action : std::exchange(rank.put_off, {})) {
      place(action, rank);
    }
  }

  void place(const Action& action, PackedRank& rank) {
    const int end =
        rank.calendar.book(earliest(action, rank), action.pass == Pass::backward ? 2 : 1);
    ends_[action] = end;
    rank.placed.emplace_back(end, action);
    if (action.pass == Pass::forward) {
      ++rank.forwards;
    } else if (action.pass != Pass::input_gradient) {
      ends_[with_pass(action, Pass::weight_gradient)] = end;
      rank.freed.push_back(std::max(end, rank.freed.empty() ? 0 : rank.freed.back()));
      rank.cooling = rank.forwards == rank.all_forwards;
    }
    if (cool_down_ == CoolDown::early) {
      rank.cooling = std::ssize(rank.freed) + capacity_ >= rank.all_forwards;
    }
  }

  const Placement* placement_;
  int capacity_;
  CoolDown cool_down_;
  ActionTable<int> ends_;
  std::vector<PackedRank> ranks_;
};

}  // namespace

Rows pack(const std::vector<std::vector<Action>>& ticks, const Placement& placement,
          int microbatches, int capacity, CoolDown cool_down) {
  Packer packer(placement, microbatches, capacity, cool_down);
  for (const auto& tick : ticks) {
    for (const Action& action : tick) {
      packer.add(action);
    }
  }
  return std::move(packer).finish();
}

}  // namespace headrace::schedule
