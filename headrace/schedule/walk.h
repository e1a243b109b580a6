// What each action waits for, and a walk over a schedule that respects it.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// For each rank, its actions in order. Unlike a `Schedule`, not yet verified.
using Rows = std::vector<std::vector<Action>>;

/// A value per action. A B shares the entry of the I that it contains.
template <class Value>
class ActionTable {
 public:
  ActionTable(size_t stages, int microbatches, Value initial = {})
      : microbatches_(microbatches), values_(stages * kPasses * microbatches_, initial) {}

  decltype(auto) operator[](const Action& action) { return values_[index(action)]; }
  decltype(auto) operator[](const Action& action) const { return values_[index(action)]; }

 private:
  static constexpr size_t kPasses = 3;

  [[nodiscard]] size_t index(const Action& action) const {
    const Pass pass = action.pass == Pass::backward ? Pass::input_gradient : action.pass;
    const size_t lane = (action.stage * kPasses) + static_cast<size_t>(pass);
    return (lane * microbatches_) + action.microbatch;
  }

  size_t microbatches_;
  std::vector<Value> values_;
};

/// The action of a neighbouring stage whose message `action` needs; an I stands for a B too.
/// Skip edges add nothing, since the chain of stages implies them.
std::optional<Action> sender_of(const Action& action, int stages);

/// The inverse of `sender_of`.
std::optional<Action> receiver_of(const Action& action, int stages);

/// Calls `visit(rank, action)` for each action after its sender and those before it in its row, in
/// linear time. Returns how far each row got, which is short of its end only in a deadlock.
std::vector<size_t> walk(const Rows& rows, const Placement& placement, int microbatches,
                         const std::function<void(int, const Action&)>& visit);

}  // namespace headrace::schedule
