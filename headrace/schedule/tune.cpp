// Races a few starting policies on each placement, varying them as they go.
#include "headrace/schedule/tune.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/bound.h"
#include "headrace/schedule/dice.h"
#include "headrace/schedule/greedy.h"

namespace headrace::schedule {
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
  Placement placement;
  /// If set, the policy orders only this draft's cool-down.
  const Draft* model = nullptr;
  Policy policy = {};
  Score score = {};
};

void turn_a_knob(Policy& policy, Dice& dice) {
  const auto [value, most] = kKnobs.at(dice.below(kKnobs.size()));
  const double reach = std::ldexp(most, -dice.below(4));
  policy.*value = std::clamp(policy.*value + dice.between(-reach, reach), 0.0, most);
}

/// Hands a stage other than the first to another rank, or swaps two. Every rank keeps a stage.
void move_a_stage(Placement& placement, Dice& dice) {
  int& one = placement[1 + dice.below(placement.size() - 1)];
  int& other = placement[1 + dice.below(placement.size() - 1)];
  if (dice.below(2) == 0 && std::ranges::count(placement, one) > 1) {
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

  [[nodiscard]] bool promises(const Placement& placement) const {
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
    if (movable && dice_.below(4) == 0) {
      move_a_stage(rival.placement, dice_);
    }
    if (rival.placement == runner.placement || !promises(rival.placement)) {
      rival.placement = runner.placement;
      for (int turns = 1 + dice_.below(3); turns > 0; --turns) {
        turn_a_knob(rival.policy, dice_);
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
  Dice dice_;
  std::vector<Runner> runners_;
  Draft best_;
};

}  // namespace

Draft tune(const Problem& problem, const std::vector<Placement>& placements, Draft model, int runs,
           double enough) {
  std::vector<Runner> entrants;
  std::ranges::for_each(model.rows, split_backwards);
  for (const Placement& placement : placements) {
    entrants.push_back({placement});
    if (placement == model.placement) {
      entrants.insert(entrants.begin(), {placement, &model});
    }
  }
  Race race(problem, runs, enough);
  race.start(entrants);
  return std::move(race).finish();
}

}  // namespace headrace::schedule
