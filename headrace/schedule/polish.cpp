// A local search over the order of each row, which accepts small setbacks at first.
#include "headrace/schedule/polish.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/bound.h"
#include "headrace/schedule/dice.h"

namespace headrace::schedule {
namespace {

/// The most places by which an action moves at once.
constexpr int kLongestMove = 8;
/// Most moves are refused before they are timed. This bounds those too.
constexpr int kTriesPerRun = 8;
/// The setback that is accepted at first, in mean actions.
constexpr double kSetback = 1.5;

/// Actions that run back to back on the critical path, from `first` to `last` in a rank's row.
struct Stretch {
  int rank = 0;
  int first = 0;
  int last = 0;
};

/// For two actions in an order that can run: whether it is their only order.
bool depends_on(const Action& later, const Action& earlier) {
  return later.microbatch == earlier.microbatch && earlier.pass != Pass::weight_gradient &&
         (later.pass != Pass::weight_gradient || earlier.pass == Pass::forward ||
          later.stage <= earlier.stage);
}

/// Carries the action at `from` to `to`. Where it meets one of its own lane, that one goes on in
/// its place. Stops short rather than overtake what it needs, or fall behind what needs it.
bool carry(std::vector<Action>& row, int from, int to) {
  bool changed = false;
  for (const int step = to > from ? 1 : -1; from != to; from += step) {
    Action& earlier = row[std::min(from, from + step)];
    Action& later = row[std::max(from, from + step)];
    if (lane_of(earlier) == lane_of(later)) {
      continue;
    }
    if (depends_on(later, earlier)) {
      break;
    }
    std::swap(earlier, later);
    changed = true;
  }
  return changed;
}

class Polisher {
 public:
  Polisher(const Problem& problem, Draft draft)
      : problem_(&problem),
        draft_(std::move(draft)),
        timer_(draft_.placement, problem.microbatches, problem.costs) {
    std::ranges::for_each(draft_.rows, split_backwards);
    timer_.run(draft_.rows);
    accept(score_of(draft_.rows, timer_, problem.objective));
  }

  Draft run(int runs) && {
    const double enough = least_length(*problem_, draft_.placement);
    const double mean_action = enough / static_cast<double>(draft_.rows.front().size());
    for (int tries = runs * kTriesPerRun;
         tries > 0 && timed_ < runs && !within(best_.score.length, enough); --tries) {
      try_a_move(kSetback * mean_action * (runs - timed_) / runs);
    }
    return std::move(best_);
  }

 private:
  void try_a_move(double setback) {
    const Stretch stretch = path_[dice_.below(path_.size())];
    std::vector<Action>& row = draft_.rows[stretch.rank];
    const auto [from, to] = draw_move(stretch, static_cast<int>(row.size()));
    const auto first = row.begin() + std::min(from, to);
    saved_.assign(first, first + std::abs(to - from) + 1);
    if (carry(row, from, to) && within(peak_memory_of(row, problem_->costs), problem_->memory)) {
      ++timed_;
      const Score score =
          timer_.run(draft_.rows) ? score_of(draft_.rows, timer_, problem_->objective) : Score{};
      if (within(score.guide, draft_.score.guide + setback * dice_.between(0, 1))) {
        accept(score);
        return;
      }
    }
    std::ranges::copy(saved_, first);
  }

  /// Only a move across an end of a stretch can shorten it. The others make room for one.
  std::pair<int, int> draw_move(const Stretch& stretch, int size) {
    const auto near = [&] { return dice_.below(1 + dice_.below(kLongestMove)); };
    const auto inside = [&](int place) { return std::clamp(place, stretch.first, stretch.last); };
    std::pair<int, int> move;
    switch (dice_.below(3)) {
      case 0:
        move = {inside(stretch.first + 1 + near()), stretch.first - near() / 2};
        break;
      case 1:
        move = {inside(stretch.last - 1 - near()), stretch.last + near() / 2};
        break;
      default:
        move.first = stretch.first + dice_.below(stretch.last - stretch.first + 1);
        move.second = move.first + (dice_.below(2) == 0 ? 1 + near() : -1 - near());
    }
    return {move.first, std::clamp(move.second, 0, size - 1)};
  }

  void accept(const Score& score) {
    draft_.score = score;
    if (score.beats(best_.score)) {
      best_ = draft_;
    }
    trace_path();
  }

  /// From the end of the slowest rank back to the start of the step.
  void trace_path() {
    path_.clear();
    std::vector<int> places(draft_.rows.size());
    std::ranges::transform(draft_.rows, places.begin(),
                           [](const auto& row) { return static_cast<int>(row.size()) - 1; });
    std::optional<Action> last = draft_.rows[draft_.score.slowest_rank].back();
    while (last) {
      const int rank = draft_.placement[last->stage];
      const std::vector<Action>& row = draft_.rows[rank];
      int& place = places[rank];
      while (row[place] != *last) {
        --place;
      }
      path_.push_back({.rank = rank, .last = place});
      while (place > 0 && timer_.end(row[place - 1]) >= timer_.start(row[place])) {
        --place;
      }
      path_.back().first = place;
      last = timer_.last_sender(row[place]);
    }
    // A lone action leaves nothing to reorder. The first entry stays, so there is always one.
    path_.erase(std::remove_if(path_.begin() + 1, path_.end(),
                               [](const Stretch& one) { return one.first == one.last; }),
                path_.end());
  }

  const Problem* problem_;
  Draft draft_;
  Draft best_;
  Timer timer_;
  Dice dice_;
  std::vector<Stretch> path_;
  std::vector<Action> saved_;
  int timed_ = 0;
};

}  // namespace

Draft polish(const Problem& problem, Draft draft, int runs) {
  return Polisher(problem, std::move(draft)).run(runs);
}

}  // namespace headrace::schedule
