// What each action waits for, and so when it ends: the one model of time that all searches share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {

// What each action waits for, and a walk over a schedule that respects it.

/// For each rank, its actions in order. Unlike a `Schedule`, not yet verified.
using Rows = std::vector<std::vector<Action>>;

inline constexpr int kLanesPerStage = 3;

/// A lane is one pass of one stage, over all micro-batches. A B is in the lane of its I.
inline int lane_of(const Action& action) {
  const Pass pass = action.pass == Pass::backward ? Pass::input_gradient : action.pass;
  return action.stage * kLanesPerStage + static_cast<int>(pass);
}

inline Action with_pass(Action action, Pass pass) {
  action.pass = pass;
  return action;
}

/// A value per action. A B shares the entry of the I that it contains.
template <class Value>
class ActionTable {
 public:
  ActionTable(size_t stages, int microbatches)
      : stride_(microbatches + microbatches / 100), values_(stages * kLanesPerStage * stride_) {}

  decltype(auto) operator[](const Action& action) { return values_[index(action)]; }
  decltype(auto) operator[](const Action& action) const { return values_[index(action)]; }

 private:
  [[nodiscard]] size_t index(const Action& action) const {
    return lane_of(action) * stride_ + action.microbatch;
  }

  /// Padded, since lanes a large power of two apart would share cache sets.
  size_t stride_;
  std::vector<Value> values_;
};

/// The same work, `hops` stages along the direction in which its pass travels.
inline std::optional<Action> downstream(const Action& action, int hops, int stages) {
  const bool forward = action.pass == Pass::forward;
  const int stage = action.stage + (forward ? hops : -hops);
  if (action.pass == Pass::weight_gradient || stage < 0 || stage >= stages) {
    return std::nullopt;
  }
  return Action{stage, forward ? Pass::forward : Pass::input_gradient, action.microbatch};
}

/// The action of a neighbouring stage whose message `action` needs; an I stands for a B too.
/// Once it is done, so are the senders along all skip edges, which the chain of stages passes.
inline std::optional<Action> sender_of(const Action& action, int stages) {
  return downstream(action, -1, stages);
}

/// The inverse of `sender_of`.
inline std::optional<Action> receiver_of(const Action& action, int stages) {
  return downstream(action, 1, stages);
}

/// The action of the same stage whose saved values `action` reads.
inline std::optional<Action> saver_of(const Action& action) {
  if (action.pass == Pass::forward) {
    return std::nullopt;
  }
  return with_pass(action,
                   action.pass == Pass::weight_gradient ? Pass::input_gradient : Pass::forward);
}

/// Calls `visit(rank, action)` for each action after its sender and those before it in its row, in
/// linear time. Returns how far each row got, which is short of its end only in a deadlock.
template <class Visit>
std::vector<size_t> walk(const Rows& rows, const StageRanks& placement, int microbatches,
                         Visit visit) {
  enum class State : std::uint8_t { pending, awaited, done };
  const int stages = static_cast<int>(placement.size());
  ActionTable<State> states(stages, microbatches);
  std::vector<size_t> reached(rows.size());
  std::vector<int> woken(rows.size());
  std::iota(woken.begin(), woken.end(), 0);
  while (!woken.empty()) {
    const int rank = woken.back();
    woken.pop_back();
    for (size_t& next = reached[rank]; next < rows[rank].size(); ++next) {
      const Action& action = rows[rank][next];
      if (const auto sender = sender_of(action, stages); sender && states[*sender] != State::done) {
        states[*sender] = State::awaited;
        break;
      }
      visit(rank, action);
      if (std::exchange(states[action], State::done) == State::awaited) {
        woken.push_back(placement[receiver_of(action, stages)->stage]);
      }
    }
  }
  return reached;
}

// When each action ends: the one model of time that the simulator and the search share.

class Timer {
 public:
  /// Keeps a reference to `costs`.
  Timer(StageRanks placement, int microbatches, const Costs& costs);

  /// Times every action. False in a deadlock.
  bool run(const Rows& rows);

  /// Times one action, whose senders have been timed, on a rank that is free from `free` on.
  /// Returns its end.
  double run(const Action& action, double free) {
    const double start = std::max(free, arrival(action));
    times_[action] = {.start = start, .end = start + duration(action)};
    return times_[action].end;
  }

  /// When the last message that `action` needs is there.
  [[nodiscard]] double arrival(const Action& action) const {
    double last = 0;
    for (const Inlet& inlet : inlets_[lane_of(action)]) {
      last = std::max(last, end(sender(inlet, action)) + inlet.delay);
    }
    return last;
  }

  /// The sender of that message.
  [[nodiscard]] std::optional<Action> last_sender(const Action& action) const;

  [[nodiscard]] double start(const Action& action) const { return times_[action].start; }
  [[nodiscard]] double end(const Action& action) const { return times_[action].end; }
  [[nodiscard]] double duration(const Action& action) const {
    return costs_->stages[action.stage].time(action.pass);
  }

 private:
  /// An edge into a lane, from the same pass of another stage.
  struct Inlet {
    int stage = 0;
    double delay = 0;
  };

  static Action sender(const Inlet& inlet, const Action& action) {
    return {inlet.stage, action.pass, action.microbatch};
  }

  void connect(const Skip& edge);

  StageRanks placement_;
  int microbatches_;
  const Costs* costs_;
  std::vector<std::vector<Inlet>> inlets_;
  ActionTable<Interval> times_;
};

}  // namespace headrace::schedule
