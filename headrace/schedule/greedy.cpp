// An event-driven list scheduler under a memory limit.
#include "headrace/schedule/greedy.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

namespace headrace::schedule {
namespace {

/// Counts a rank's memory, with room for one micro-batch always set aside in every stage. The
/// oldest micro-batch in flight can therefore always advance, which rules out deadlock.
class MemoryLedger {
 public:
  MemoryLedger(const Placement& placement, const Costs& costs)
      : costs_(&costs), held_(placement.size()), claimed_(std::ranges::max(placement) + 1) {
    for (size_t stage = 0; stage < placement.size(); ++stage) {
      claimed_[placement[stage]] += costs.stages[stage].memory;
    }
  }

  [[nodiscard]] double largest_claim() const { return std::ranges::max(claimed_); }

  [[nodiscard]] bool admits(int rank, const Action& action, double limit) const {
    return held_[action.stage].passes == 0 || within(claimed_[rank] + growth(action), limit);
  }

  void record(int rank, const Action& action) {
    claimed_[rank] += growth(action);
    held_[action.stage].memory += costs_->stages[action.stage].memory_change(action.pass);
    held_[action.stage].passes += action.pass == Pass::forward ? 2 : -1;
  }

 private:
  struct Held {
    double memory = 0;
    /// The I's and W's still owed: exactly 0 when the stage is empty, unlike a rounded sum.
    int passes = 0;
  };

  [[nodiscard]] double growth(const Action& action) const {
    const StageCost& cost = costs_->stages[action.stage];
    const double before = held_[action.stage].memory;
    const double after = before + cost.memory_change(action.pass);
    return std::max(after, cost.memory) - std::max(before, cost.memory);
  }

  const Costs* costs_;
  std::vector<Held> held_;
  std::vector<double> claimed_;
};

/// Orders the ready actions of one pass: the oldest micro-batch first, as it is furthest along.
struct LessUrgent {
  static std::pair<int, int> urgency(const Action& action) {
    return {-action.microbatch, action.stage};
  }
  bool operator()(const Action& a, const Action& b) const { return urgency(a) < urgency(b); }
};

using ReadyQueue = std::priority_queue<Action, std::vector<Action>, LessUrgent>;

struct GreedyRank {
  ReadyQueue forwards;
  ReadyQueue input_gradients;
  ReadyQueue weight_gradients;
  int forwards_left = 0;
  /// Whether a turn of this rank is among the events.
  bool has_turn = false;

  void offer(const Action& action) {
    if (action.pass == Pass::forward) {
      forwards.push(action);
    } else {
      (action.pass == Pass::input_gradient ? input_gradients : weight_gradients).push(action);
    }
  }
};

/// An action becomes ready on `rank` or, with none, the rank has its turn to start one.
struct GreedyEvent {
  double time = 0;
  int rank = 0;
  std::optional<Action> ready = std::nullopt;

  /// A turn sees everything that arrives at the same time.
  [[nodiscard]] auto key() const { return std::tuple(time, !ready.has_value(), rank); }
  bool operator>(const GreedyEvent& other) const { return key() > other.key(); }
};

class ListScheduler {
 public:
  ListScheduler(const Placement& placement, int microbatches, const Costs& costs, double memory,
                Fallback fallback)
      : placement_(&placement),
        costs_(&costs),
        microbatches_(microbatches),
        memory_(memory),
        fallback_(fallback),
        ledger_(placement, costs),
        ranks_(std::ranges::max(placement) + 1),
        rows_(ranks_.size()) {
    for (const int rank : placement) {
      ranks_[rank].forwards_left += microbatches;
    }
  }

  Rows run() && {
    events_.push({.rank = placement_->front(), .ready = Action{}});
    while (!events_.empty()) {
      const GreedyEvent event = events_.top();
      events_.pop();
      if (event.ready) {
        ranks_[event.rank].offer(*event.ready);
        give_turn(event.rank, event.time);
      } else {
        take_turn(event.rank, event.time);
      }
    }
    return std::move(rows_);
  }

 private:
  void give_turn(int rank, double time) {
    if (!std::exchange(ranks_[rank].has_turn, true)) {
      events_.push({.time = time, .rank = rank});
    }
  }

  void take_turn(int rank, double time) {
    ranks_[rank].has_turn = false;
    ReadyQueue& queue = best_queue(rank);
    if (queue.empty()) {
      return;
    }
    const Action action = queue.top();
    queue.pop();
    rows_[rank].push_back(action);
    ledger_.record(rank, action);
    ranks_[rank].forwards_left -= action.pass == Pass::forward ? 1 : 0;
    const double end = time + costs_->stages[action.stage].time(action.pass);
    release_successors(rank, action, end);
    give_turn(rank, end);
  }

  /// Empty only if the rank has to wait.
  ReadyQueue& best_queue(int rank) {
    GreedyRank& state = ranks_[rank];
    if (!state.forwards.empty() && ledger_.admits(rank, state.forwards.top(), memory_)) {
      return state.forwards;
    }
    const bool make_room = fallback_ == Fallback::weight_gradient && state.forwards_left > 0 &&
                           !state.weight_gradients.empty();
    return make_room || state.input_gradients.empty() ? state.weight_gradients
                                                      : state.input_gradients;
  }

  /// The rank is busy until `end`, so what follows on the same stage needs no event.
  void release_successors(int rank, const Action& action, double end) {
    const auto [stage, pass, microbatch] = action;
    const int stages = static_cast<int>(placement_->size());
    GreedyRank& state = ranks_[rank];
    if (pass == Pass::forward && stage == 0 && microbatch + 1 < microbatches_) {
      state.offer({.stage = 0, .pass = Pass::forward, .microbatch = microbatch + 1});
    }
    if (pass == Pass::forward && stage == stages - 1) {
      state.offer({.stage = stage, .pass = Pass::input_gradient, .microbatch = microbatch});
    }
    if (pass == Pass::input_gradient) {
      state.offer({.stage = stage, .pass = Pass::weight_gradient, .microbatch = microbatch});
    }
    if (const auto receiver = receiver_of(action, stages)) {
      const int peer = (*placement_)[receiver->stage];
      const double arrival = end + (peer == rank ? 0 : costs_->latency);
      events_.push({.time = arrival, .rank = peer, .ready = receiver});
    }
  }

  const Placement* placement_;
  const Costs* costs_;
  int microbatches_;
  double memory_;
  Fallback fallback_;
  MemoryLedger ledger_;
  std::vector<GreedyRank> ranks_;
  Rows rows_;
  std::priority_queue<GreedyEvent, std::vector<GreedyEvent>, std::greater<>> events_;
};

}  // namespace

double least_memory(const Placement& placement, const Costs& costs) {
  return MemoryLedger(placement, costs).largest_claim();
}

Rows greedy_rows(const Placement& placement, int microbatches, const Costs& costs, double memory,
                 Fallback fallback) {
  return ListScheduler(placement, microbatches, costs, memory, fallback).run();
}

}  // namespace headrace::schedule
