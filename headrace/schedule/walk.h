// What each action waits for, and a walk over a schedule that respects it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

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
std::vector<size_t> walk(const Rows& rows, const Placement& placement, int microbatches,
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

}  // namespace headrace::schedule
