#include "headrace/schedule/families.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/schedule/clock.h"
#include "headrace/schedule/placement.h"

namespace headrace::schedule {

// Weaves each rank's forwards, backwards and weight gradients into one row.

namespace {

/// The longest come first.
std::vector<int> round_sizes(Rounds rounds, int ranks, int stages_per_rank, int microbatches) {
  const bool single = rounds == Rounds::single || stages_per_rank == 1;
  const int count = single ? 1 : std::max(1, microbatches / ranks);
  std::vector sizes(count, microbatches / count);
  std::fill_n(sizes.begin(), microbatches % count, sizes.front() + 1);
  return sizes;
}

/// Each round crosses the ranks in clock ticks, once for each of a rank's stages.
Rows forward_streams(const std::vector<int>& sizes, int ranks, int stages_per_rank) {
  Rows streams(ranks);
  int first = 0;
  for (const int size : sizes) {
    const std::vector<Tick> ticks = clock_cycles(size, ranks);
    for (int lap = 0; lap < stages_per_rank; ++lap) {
      for (const Tick& tick : ticks) {
        for (const auto& [microbatch, rank] : tick) {
          streams[rank].push_back({.stage = lap * ranks + rank, .microbatch = first + microbatch});
        }
      }
    }
    first += size;
  }
  return streams;
}

/// The backwards follow the order of the forwards, with the rank's stages reversed.
std::vector<Action> weave(const std::vector<Action>& forwards, int warm_up,
                          std::optional<int> lag) {
  const int count = static_cast<int>(forwards.size());
  const int mirror = forwards.front().stage + forwards.back().stage;
  std::vector<Action> row;
  row.reserve(forwards.size() * (lag ? 3 : 2));
  const auto add = [&](Pass pass, int index) {
    if (index >= 0 && index < count) {
      const auto [stage, _, microbatch] = forwards[index];
      row.push_back({pass == Pass::forward ? stage : mirror - stage, pass, microbatch});
    }
  };
  const int delay = std::min(lag.value_or(0), count);
  for (int turn = -std::min(warm_up, count); turn < count + delay; ++turn) {
    add(Pass::forward, turn + std::min(warm_up, count));
    add(lag ? Pass::input_gradient : Pass::backward, turn);
    if (lag) {
      add(Pass::weight_gradient, turn - delay);
    }
  }
  return row;
}

}  // namespace

Rows looped_rows(const Loop& loop, int ranks, int stages_per_rank, int microbatches) {
  const std::vector<int> sizes = round_sizes(loop.rounds, ranks, stages_per_rank, microbatches);
  const int laps_ahead = loop.rounds == Rounds::single ? stages_per_rank : stages_per_rank - 1;
  Rows rows = forward_streams(sizes, ranks, stages_per_rank);
  for (int rank = 0; rank < ranks; ++rank) {
    const int warm_up = laps_ahead * sizes.front() + loop.lead * (ranks - 1 - rank);
    rows[rank] = weave(rows[rank], warm_up, loop.lag ? std::optional(*loop.lag * rank) : loop.lag);
  }
  return rows;
}

// Places actions one at a time, each in the first gap that suits it.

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
  Packer(const StageRanks& placement, int microbatches, int capacity, CoolDown cool_down)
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

  const StageRanks* placement_;
  int capacity_;
  CoolDown cool_down_;
  ActionTable<int> ends_;
  std::vector<PackedRank> ranks_;
};

}  // namespace

Rows pack(const std::vector<std::vector<Action>>& ticks, const StageRanks& placement,
          int microbatches, int capacity, CoolDown cool_down) {
  Packer packer(placement, microbatches, capacity, cool_down);
  for (const auto& tick : ticks) {
    for (const Action& action : tick) {
      packer.add(action);
    }
  }
  return std::move(packer).finish();
}

// Lays one micro-batch's path on a grid of ticks, and repeats it.

namespace {

constexpr int kPeriod = 6;

/// When a stage runs each pass of micro-batch 0.
struct StageTicks {
  int forward = 0;
  int input_gradient = 0;
  int weight_gradient = 0;

  [[nodiscard]] StageTicks after(int microbatches) const {
    const int shift = kPeriod * microbatches;
    return {forward + shift, input_gradient + shift, weight_gradient + shift};
  }
};

using Block = std::vector<StageTicks>;

Block lay_path(const Vee& vee, int ranks, const Turns& turns) {
  const int stages = 2 * ranks;
  const auto reach = [&](int hops, int turn) {
    return hops < ranks ? hops * vee.down : (ranks - 1) * vee.down + turn + (hops - ranks) * vee.up;
  };
  const int back = reach(stages - 1, turns[0]) + turns[1];
  Block block(stages);
  for (int stage = 0; stage < stages; ++stage) {
    block[stage] = {reach(stage, turns[0]), back + reach(stages - 1 - stage, turns[2])};
  }
  return block;
}

/// Gives each W the first free tick after its I. False if the rank's F's and I's collide.
bool fit_weight_gradients(StageTicks& down, StageTicks& up) {
  std::bitset<kPeriod> taken;
  for (const int tick : {down.forward, up.forward, up.input_gradient, down.input_gradient}) {
    taken.set(tick % kPeriod);
  }
  if (taken.count() < 4) {
    return false;
  }
  for (StageTicks* stage : {&up, &down}) {
    stage->weight_gradient = stage->input_gradient;
    while (taken.test(stage->weight_gradient % kPeriod)) {
      ++stage->weight_gradient;
    }
    taken.set(stage->weight_gradient % kPeriod);
  }
  return true;
}

std::optional<Block> lay_block(const Vee& vee, int ranks, const Turns& turns) {
  Block block = lay_path(vee, ranks, turns);
  for (int rank = 0; rank < ranks; ++rank) {
    if (!fit_weight_gradients(block[rank], block[block.size() - 1 - rank])) {
      return std::nullopt;
    }
  }
  return block;
}

/// The most activations that a rank holds in the steady state, each from its F to its W.
int most_held(const Block& block) {
  int most = 0;
  for (size_t rank = 0; 2 * rank < block.size(); ++rank) {
    const std::array stages{block[rank], block[block.size() - 1 - rank]};
    for (int step = 0; step < kPeriod; ++step) {
      const int now = stages[0].weight_gradient + kPeriod + step;
      int held = 0;
      for (const StageTicks& stage : stages) {
        held += (now - stage.forward) / kPeriod - (now - stage.weight_gradient) / kPeriod;
      }
      most = std::max(most, held);
    }
  }
  return most;
}

/// Of the turns that repeat without collision, those that hold the least, then the quickest.
Block tightest_block(const Vee& vee, int ranks) {
  const auto size = [](const Block& block) {
    return std::pair(most_held(block), block.front().input_gradient);
  };
  std::optional<Block> best;
  for (int code = 0; code < kPeriod * kPeriod * kPeriod; ++code) {
    const Turns turns{1 + code / kPeriod / kPeriod, 1 + code / kPeriod % kPeriod,
                      1 + code % kPeriod};
    auto block = lay_block(vee, ranks, turns);
    if (block && (!best || size(*block) < size(*best))) {
      best = std::move(block);
    }
  }
  if (!best) {
    fail("vee_rows: strides ", vee.down, " and ", vee.up, " collide on ", counted(ranks, "rank"));
  }
  return std::move(*best);
}

/// How many forwards each stage can run before any backward. A rank's second stage takes as many
/// as it holds in the steady state, and its first takes the rest of the rank's room.
std::vector<int> warm_ups(const Block& block) {
  const int capacity = most_held(block);
  std::vector<int> counts;
  int count = capacity;
  for (size_t stage = 0; stage < block.size(); ++stage) {
    const size_t second = std::max(stage, block.size() - 1 - stage);
    const int held = (block[second].weight_gradient - block[second].forward) / kPeriod + 1;
    count = std::min(count, stage == second ? held : capacity - held);
    counts.push_back(count);
  }
  return counts;
}

/// The actions of each tick. A paired block runs B from a rank's first full cycle to its last F.
/// In any other, the warm-up's forwards go at full speed.
std::vector<std::vector<Action>> repeat_block(const Block& block, int microbatches, bool paired) {
  std::vector<std::vector<Action>> ticks(block.front().weight_gradient + kPeriod * microbatches);
  const std::vector<int> early = warm_ups(block);
  const int stages = static_cast<int>(block.size());
  for (int stage = 0; stage < stages; ++stage) {
    const int rank = std::min(stage, stages - 1 - stage);
    const int steady_from = block[rank].input_gradient - kPeriod;
    const int steady_to = block[stages - 1 - rank].forward + kPeriod * (microbatches - 1);
    for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
      auto [forward, input, weight] = block[stage].after(microbatch);
      if (!paired && microbatch < early[stage]) {
        forward = std::min(forward, stage + 2 * microbatch);
      }
      ticks[forward].push_back({stage, Pass::forward, microbatch});
      if (paired && input > steady_from && input < steady_to) {
        ticks[input].push_back({stage, Pass::backward, microbatch});
      } else {
        ticks[input].push_back({stage, Pass::input_gradient, microbatch});
        ticks[weight].push_back({stage, Pass::weight_gradient, microbatch});
      }
    }
  }
  return ticks;
}

}  // namespace

Rows vee_rows(const Vee& vee, int ranks, int microbatches) {
  const Block block =
      vee.turns ? lay_block(vee, ranks, *vee.turns).value() : tightest_block(vee, ranks);
  return pack(repeat_block(block, microbatches, vee.paired), zigzag_placement(ranks, 2 * ranks),
              microbatches, most_held(block), vee.cool_down);
}

}  // namespace headrace::schedule
