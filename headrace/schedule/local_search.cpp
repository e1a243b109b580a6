#include "headrace/schedule/local_search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/greedy.h"
#include "headrace/schedule/problem.h"

namespace headrace::schedule {

// Races a few starting policies on each placement, varying them as they go.

namespace {

/// On random problems, each is the one that adds the most to those before it.
constexpr std::array kStartingPolicies{
    Policy{0.8, 0.8, 1.5, 1, 1, 1, 0, 0, 0.5, 0.5},
    Policy{1.25, 2, 1.5, 1, 1, 1, 1, 0.25, 0.25, 0.5},
    Policy{0.8, 0.8, 1, 1, 1, 3, 1, 0, 0, 0.5},
    Policy{0.4, 0.8, 2, 0, 0, 1, 0, 0, 0.5, 0.5},
    Policy{1, 0.8, 1, 0.75, 0.75, 1, 3, 0, 0, 0.5},
    Policy{0.9, 0.8, 0.5, 0.5, 2, 1, 1, 0.25, 0.5, 1},
    Policy{2, 1.25, 1.5, 1, 1.5, 1, 0, 0.25, 0.25, 0.5},
    Policy{0.9, 0.8, 1.5, 1, 1, 0, 0, 0, 1, 0.5},
};

/// A member of `Policy`, which the search varies from 0 to `most`.
struct Knob {
  double Policy::* value;
  double most;
};

constexpr std::array kKnobs{
    Knob{&Policy::depth, 2},
    Knob{&Policy::rounding, 3},
    Knob{&Policy::forward_stretch, 2},
    Knob{&Policy::backward_stretch, 2},
    Knob{&Policy::lean, 3},
    Knob{&Policy::reluctance, 3},
    Knob{&Policy::patience, 1},
    Knob{&Policy::weight_patience, 1},
    Knob{&Policy::spare_patience, 1},
    Knob{&Policy::opening_depth, 2},
};

struct Runner {
  StageRanks placement;
  /// If set, the policy orders only this draft's cool-down.
  const Draft* model = nullptr;
  Policy policy = {};
  Score score = {};
};

void turn_a_knob(Policy& policy, SeededRandom& random) {
  const auto [value, most] = kKnobs.at(random.below(kKnobs.size()));
  const double reach = std::ldexp(most, -random.below(4));
  policy.*value = std::clamp(policy.*value + random.between(-reach, reach), 0.0, most);
}

/// Hands a stage other than the first to another rank, or swaps two. Every rank keeps a stage.
void move_a_stage(StageRanks& placement, SeededRandom& random) {
  int& one = placement[1 + random.below(placement.size() - 1)];
  int& other = placement[1 + random.below(placement.size() - 1)];
  if (random.below(2) == 0 && std::ranges::count(placement, one) > 1) {
    one = other;
  } else {
    std::swap(one, other);
  }
}

class Race {
 public:
  Race(const Problem& problem, int runs, double enough)
      : problem_(&problem), runs_(runs), enough_(enough) {}

  /// Tries each entrant with the starting policies, for up to half of the runs.
  void start(const std::vector<Runner>& entrants) {
    const int reserved = runs_ / 2;
    for (const Policy& policy : kStartingPolicies) {
      for (Runner runner : entrants) {
        if (runs_ > 0 && !solved() && promises(runner.placement)) {
          runner.policy = policy;
          run(runner);
          runners_.push_back(std::move(runner));
        }
      }
      if (runs_ <= reserved) {
        break;
      }
    }
  }

  /// Each heat has the same number of runs, and the slower half of the runners then drops out.
  Draft finish() && {
    for (int heats = std::bit_width(runners_.size()); heats > 0; --heats) {
      std::ranges::stable_sort(runners_, {}, [](const Runner& one) { return one.score.guide; });
      runners_.resize((runners_.size() + 1) / 2);
      for (int left = runs_ / heats; left > 0 && !solved(); --left) {
        improve(runners_[(left - 1) % runners_.size()]);
      }
    }
    return std::move(best_);
  }

 private:
  [[nodiscard]] bool solved() const { return within(best_.score.length, enough_); }

  [[nodiscard]] bool promises(const StageRanks& placement) const {
    return least_length(*problem_, placement) < best_.score.length;
  }

  void run(Runner& runner) {
    --runs_;
    Draft draft = runner.model ? greedy_ending(*problem_, *runner.model, runner.policy)
                               : greedy_draft(*problem_, runner.placement, runner.policy);
    runner.score = draft.score;
    if (draft.score.beats(best_.score)) {
      best_ = std::move(draft);
    }
  }

  void improve(Runner& runner) {
    Runner rival = runner;
    const bool movable =
        rival.model == nullptr && std::cmp_greater(rival.placement.size(), problem_->ranks);
    if (movable && random_.below(4) == 0) {
      move_a_stage(rival.placement, random_);
    }
    if (rival.placement == runner.placement || !promises(rival.placement)) {
      rival.placement = runner.placement;
      for (int turns = 1 + random_.below(3); turns > 0; --turns) {
        turn_a_knob(rival.policy, random_);
      }
    }
    run(rival);
    if (within(rival.score.guide, runner.score.guide)) {
      runner = std::move(rival);
    }
  }

  const Problem* problem_;
  int runs_;
  double enough_;
  SeededRandom random_;
  std::vector<Runner> runners_;
  Draft best_;
};

}  // namespace

Draft tune(const Problem& problem, const std::vector<StageRanks>& placements, Draft model, int runs,
           double enough) {
  std::vector<Runner> entrants;
  std::ranges::for_each(model.rows, split_backwards);
  for (const StageRanks& placement : placements) {
    entrants.push_back({placement});
    if (placement == model.placement) {
      entrants.insert(entrants.begin(), {placement, &model});
    }
  }
  Race race(problem, runs, enough);
  race.start(entrants);
  return std::move(race).finish();
}

// A local search over the order of each row, which accepts small setbacks at first.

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
    const Stretch stretch = path_[random_.below(path_.size())];
    std::vector<Action>& row = draft_.rows[stretch.rank];
    const auto [from, to] = draw_move(stretch, static_cast<int>(row.size()));
    const auto first = row.begin() + std::min(from, to);
    saved_.assign(first, first + std::abs(to - from) + 1);
    if (carry(row, from, to) && within(peak_memory_of(row, problem_->costs), problem_->memory)) {
      ++timed_;
      const Score score =
          timer_.run(draft_.rows) ? score_of(draft_.rows, timer_, problem_->objective) : Score{};
      if (within(score.guide, draft_.score.guide + setback * random_.between(0, 1))) {
        accept(score);
        return;
      }
    }
    std::ranges::copy(saved_, first);
  }

  /// Only a move across an end of a stretch can shorten it. The others make room for one.
  std::pair<int, int> draw_move(const Stretch& stretch, int size) {
    const auto near = [&] { return random_.below(1 + random_.below(kLongestMove)); };
    const auto inside = [&](int place) { return std::clamp(place, stretch.first, stretch.last); };
    std::pair<int, int> move;
    switch (random_.below(3)) {
      case 0:
        move = {inside(stretch.first + 1 + near()), stretch.first - near() / 2};
        break;
      case 1:
        move = {inside(stretch.last - 1 - near()), stretch.last + near() / 2};
        break;
      default:
        move.first = stretch.first + random_.below(stretch.last - stretch.first + 1);
        move.second = move.first + (random_.below(2) == 0 ? 1 + near() : -1 - near());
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
  SeededRandom random_;
  std::vector<Stretch> path_;
  std::vector<Action> saved_;
  int timed_ = 0;
};

}  // namespace

Draft polish(const Problem& problem, Draft draft, int runs) {
  return Polisher(problem, std::move(draft)).run(runs);
}

}  // namespace headrace::schedule
