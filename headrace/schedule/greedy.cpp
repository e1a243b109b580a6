// An event-driven list scheduler under a memory limit.
#include "headrace/schedule/greedy.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <limits>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace headrace::schedule {

// Keeps a rank's account of memory.

MemoryBudget::MemoryBudget(std::vector<int> stages, const Costs& costs, double limit)
    : stages_(std::move(stages)), costs_(&costs), limit_(limit), forwards_(stages_.size()) {
  for (const int stage : stages_) {
    claimed_ += memory_of(stage);
  }
}

void MemoryBudget::record(const Action& action) {
  held_ += costs_->stages[action.stage].memory_change(action.pass);
  if (action.pass != Pass::forward) {
    return;
  }
  ++forwards_[std::ranges::lower_bound(stages_, action.stage) - stages_.begin()];
  if (action.microbatch > lead_) {
    claimed_ += memory_of(action.stage);
  } else if (action.stage == stages_.back()) {
    pass_the_lead_on();
  }
}

void MemoryBudget::pass_the_lead_on() {
  ++lead_;
  claimed_ = 0;
  for (size_t index = 0; index < stages_.size(); ++index) {
    claimed_ += memory_of(stages_[index]) * std::max(1, forwards_[index] - lead_);
  }
}

// Derives each stage's window and phases from the path of one micro-batch.

namespace {

/// With more memory than this many round trips need, favouring forwards further gains nothing.
constexpr double kMostStretch = 3;

/// In units of the busiest rank's time for one micro-batch.
std::vector<Trip> trips_in_periods(const StageRanks& placement, const Costs& costs) {
  const double period = std::max({std::ranges::max(rank_loads(placement, costs)),
                                  costs.latency * 1e-6, std::numeric_limits<double>::min()});
  std::vector<Trip> trips = round_trips(placement, costs);
  for (Trip& trip : trips) {
    trip = {.out = trip.out / period, .back = trip.back / period};
  }
  return trips;
}

/// How many times as long the trips may take before a rank's memory is full.
double affordable_stretch(const Problem& problem, const StageRanks& placement,
                          const std::vector<Trip>& trips) {
  const double held = std::ranges::max(rank_sums(placement, [&](int stage) {
    return problem.costs.stages[stage].memory * (trips[stage].out + trips[stage].back);
  }));
  constexpr double kAmple = 1e9;
  return problem.memory < held * kAmple ? problem.memory / held : kAmple;
}

}  // namespace

std::vector<StageRule> stage_rules(const Problem& problem, const StageRanks& placement,
                                   const Policy& policy) {
  const std::vector<Trip> trips = trips_in_periods(placement, problem.costs);
  const double affordable = affordable_stretch(problem, placement, trips);
  const double stretch = std::min(affordable, kMostStretch);
  std::vector<StageRule> rules;
  rules.reserve(trips.size());
  for (const auto& [out, back] : trips) {
    const auto window = [&, trip = out + back](double depth) {
      const double size = depth * affordable * trip + policy.rounding;
      return static_cast<int>(std::clamp<double>(size, 1, problem.microbatches));
    };
    rules.push_back({
        .window = window(policy.depth),
        .opening = window(policy.opening_depth),
        .forward_phase = -policy.forward_stretch * stretch * out,
        .input_phase = policy.backward_stretch * stretch * back + policy.lean - 1,
    });
  }
  return rules;
}

namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

/// Each rank's next turn, in a tournament tree that keeps the earliest at its root.
class Turntable {
 public:
  explicit Turntable(size_t ranks) : leaves_(std::bit_ceil(ranks)), tree_(2 * leaves_) {}

  [[nodiscard]] int next_rank() const { return tree_[1].rank; }
  [[nodiscard]] double next_time() const { return tree_[1].time; }
  [[nodiscard]] double time_of(int rank) const { return tree_[leaves_ + rank].time; }

  void set(int rank, double time) {
    size_t node = leaves_ + rank;
    tree_[node] = {time, rank};
    for (node /= 2; node > 0; node /= 2) {
      tree_[node] = tree_[2 * node + (tree_[2 * node + 1].time < tree_[2 * node].time ? 1 : 0)];
    }
  }

 private:
  struct Turn {
    double time = kNever;
    int rank = 0;
  };

  size_t leaves_;
  std::vector<Turn> tree_;
};

/// An action whose senders have started, so that its arrival is known.
struct Offer {
  Action action;
  double arrival = 0;
  /// The lower, the more urgent.
  double key = 0;
};

struct GreedyRank {
  MemoryBudget budget;
  /// The next F or I of each lane that has one.
  std::vector<Offer> offers = {};
  /// The W's that can run, oldest first.
  std::deque<Action> weights = {};
  /// What the rank must run before it may choose.
  std::span<const Action> script = {};
  double free = 0;
  /// The rank's length if it never idles again.
  double length = 0;
};

class ListScheduler {
 public:
  ListScheduler(const Problem& problem, const StageRanks& placement, const Policy& policy)
      : problem_(&problem),
        policy_(policy),
        rules_(stage_rules(problem, placement, policy)),
        draft_{.placement = placement, .rows = Rows(problem.ranks), .score = {}},
        timer_(placement, problem.microbatches, problem.costs),
        turns_(problem.ranks),
        lanes_(placement.size() * kLanesPerStage) {
    const std::vector<double> loads = rank_loads(placement, problem.costs);
    for (std::vector<int>& stages : stages_by_rank(placement)) {
      const size_t forwards = stages.size() * problem.microbatches;
      draft_.rows[ranks_.size()].reserve(kLanesPerStage * forwards);
      ranks_.push_back({.budget = MemoryBudget(std::move(stages), problem.costs, problem.memory),
                        .length = loads[ranks_.size()] * problem.microbatches});
      longest_ = std::max(longest_, ranks_.back().length);
    }
  }

  /// `rows` have no B, and outlive the run.
  void follow(const Rows& rows) {
    for (size_t rank = 0; rank < rows.size(); ++rank) {
      const Action entry{rows[rank].front().stage, Pass::forward, problem_->microbatches - 1};
      ranks_[rank].script = {rows[rank].begin(), std::ranges::find(rows[rank], entry) + 1};
    }
    for (StageRule& rule : rules_) {
      rule.window = problem_->microbatches;
    }
  }

  Draft run() && {
    offer(0, Pass::forward);
    while (turns_.next_time() < kNever) {
      const int rank = turns_.next_rank();
      if (ranks_[rank].script.empty()) {
        take_turn(rank, turns_.next_time());
      } else {
        take_scripted_turn(rank);
      }
    }
    if (started(0, Pass::weight_gradient) < problem_->microbatches) {
      return {};
    }
    draft_.score = score_of(draft_.rows, timer_, problem_->objective);
    return std::move(draft_);
  }

 private:
  struct Lane {
    int started = 0;
    bool offered = false;
  };

  [[nodiscard]] int started(int stage, Pass pass) const {
    return lanes_[lane_of({stage, pass})].started;
  }

  /// How many of a lane's actions have what they need under way.
  [[nodiscard]] int enabled(int stage, Pass pass) const {
    if (pass == Pass::forward) {
      return std::min(stage == 0 ? problem_->microbatches : started(stage - 1, pass),
                      std::max(rules_[stage].opening,
                               started(stage, Pass::input_gradient) + rules_[stage].window));
    }
    const bool last = std::cmp_equal(stage + 1, rules_.size());
    return last ? started(stage, Pass::forward) : started(stage + 1, pass);
  }

  void offer(int stage, Pass pass) {
    Lane& lane = lanes_[lane_of({stage, pass})];
    if (lane.offered || lane.started >= enabled(stage, pass)) {
      return;
    }
    lane.offered = true;
    const Action action{stage, pass, lane.started};
    const StageRule& rule = rules_[stage];
    const double phase = pass == Pass::forward ? rule.forward_phase : rule.input_phase;
    const double arrival = timer_.arrival(action);
    const int rank = draft_.placement[stage];
    ranks_[rank].offers.push_back({action, arrival, action.microbatch + phase});
    if (const double turn = std::max(arrival, ranks_[rank].free); turn < turns_.time_of(rank)) {
      turns_.set(rank, turn);
    }
  }

  /// The offer itself, a W in its place if it needs the room, or nothing.
  [[nodiscard]] std::optional<Offer> answer(const GreedyRank& state, const Offer& offer) const {
    if (offer.action.pass != Pass::forward) {
      return offer;
    }
    if (!state.budget.spares_the_lead(offer.action)) {
      return std::nullopt;
    }
    return state.budget.has_room(offer.action) ? offer
                                               : weight(state, offer.key + policy_.reluctance);
  }

  static std::optional<Offer> weight(const GreedyRank& state, double key) {
    if (state.weights.empty()) {
      return std::nullopt;
    }
    return Offer{.action = state.weights.front(), .key = key};
  }

  /// How long a rank would rather wait for something more urgent than start `action`.
  [[nodiscard]] double patience(const GreedyRank& state, const Action& action) const {
    constexpr double kRounding = 1e-6;
    const double duration = timer_.duration(action);
    const double own =
        action.pass == Pass::weight_gradient ? policy_.weight_patience : policy_.patience;
    return std::max(std::max(own, kRounding) * duration,
                    std::min(policy_.spare_patience * duration, longest_ - state.length));
  }

  void take_scripted_turn(int rank) {
    std::span<const Action>& script = ranks_[rank].script;
    const Action action = script.front();
    if (action.pass == Pass::weight_gradient || lanes_[lane_of(action)].offered) {
      script = script.subspan(1);
      start(rank, action);
    } else {
      turns_.set(rank, kNever);
    }
  }

  void take_turn(int rank, double now) {
    const GreedyRank& state = ranks_[rank];
    std::optional<Offer> best = weight(state, kNever);
    for (const Offer& offer : state.offers) {
      const auto candidate = answer(state, offer);
      if (candidate && candidate->arrival <= now && (!best || candidate->key < best->key)) {
        best = candidate;
      }
    }
    double next = kNever;
    for (const Offer& offer : state.offers) {
      if (offer.arrival > now && (!best || offer.key < best->key)) {
        const auto candidate = answer(state, offer);
        next = candidate && candidate->arrival > now ? std::min(next, offer.arrival) : next;
      }
    }
    if (best && next - state.free >= patience(state, best->action)) {
      start(rank, best->action);
    } else {
      turns_.set(rank, next);
    }
  }

  void start(int rank, const Action& action) {
    GreedyRank& state = ranks_[rank];
    const double end = timer_.run(action, state.free);
    if (problem_->objective == Objective::step || !draft_.rows[rank].empty()) {
      state.length += timer_.start(action) - state.free;
      longest_ = std::max(longest_, state.length);
    }
    state.free = end;
    state.budget.record(action);
    draft_.rows[rank].push_back(action);
    lanes_[lane_of(action)] = {.started = action.microbatch + 1};
    turns_.set(rank, end);
    if (action.pass == Pass::weight_gradient) {
      state.weights.erase(std::ranges::find(state.weights, action));
    } else {
      std::erase_if(state.offers, [&](const Offer& offer) { return offer.action == action; });
      offer_successors(state, action);
    }
  }

  void offer_successors(GreedyRank& state, const Action& action) {
    offer(action.stage, Pass::forward);
    offer(action.stage, Pass::input_gradient);
    if (const auto receiver = receiver_of(action, static_cast<int>(rules_.size()))) {
      offer(receiver->stage, receiver->pass);
    }
    if (action.pass == Pass::input_gradient) {
      state.weights.push_back(with_pass(action, Pass::weight_gradient));
    }
  }

  const Problem* problem_;
  Policy policy_;
  std::vector<StageRule> rules_;
  Draft draft_;
  Timer timer_;
  Turntable turns_;
  std::vector<Lane> lanes_;
  std::vector<GreedyRank> ranks_;
  double longest_ = 0;
};

}  // namespace

Draft greedy_draft(const Problem& problem, const StageRanks& placement, const Policy& policy) {
  return ListScheduler(problem, placement, policy).run();
}

Draft greedy_ending(const Problem& problem, const Draft& model, const Policy& policy) {
  ListScheduler scheduler(problem, model.placement, policy);
  scheduler.follow(model.rows);
  return std::move(scheduler).run();
}

}  // namespace headrace::schedule
