// Visits a schedule's actions in an order in which they could run.
#include "headrace/schedule/walk.h"

#include <numeric>

namespace headrace::schedule {
namespace {

/// The same work, `hops` stages along the direction in which its pass travels.
std::optional<Action> downstream(const Action& action, int hops, int stages) {
  const bool forward = action.pass == Pass::forward;
  const int stage = action.stage + (forward ? hops : -hops);
  if (action.pass == Pass::weight_gradient || stage < 0 || stage >= stages) {
    return std::nullopt;
  }
  return Action{
      .stage = stage,
      .pass = forward ? Pass::forward : Pass::input_gradient,
      .microbatch = action.microbatch,
  };
}

}  // namespace

std::optional<Action> sender_of(const Action& action, int stages) {
  return downstream(action, -1, stages);
}

std::optional<Action> receiver_of(const Action& action, int stages) {
  return downstream(action, 1, stages);
}

std::vector<size_t> walk(const Rows& rows, const Placement& placement, int microbatches,
                         const std::function<void(int, const Action&)>& visit) {
  const int stages = static_cast<int>(placement.size());
  ActionTable<bool> done(stages, microbatches);
  const auto can_run = [&](const Action& action) {
    const auto sender = sender_of(action, stages);
    return !sender || done[*sender];
  };
  std::vector<size_t> reached(rows.size());
  std::vector<int> woken(rows.size());
  std::iota(woken.begin(), woken.end(), 0);
  while (!woken.empty()) {
    const int rank = woken.back();
    woken.pop_back();
    const auto& row = rows[rank];
    for (size_t& next = reached[rank]; next < row.size() && can_run(row[next]); ++next) {
      visit(rank, row[next]);
      done[row[next]] = true;
      if (const auto receiver = receiver_of(row[next], stages)) {
        woken.push_back(placement[receiver->stage]);
      }
    }
  }
  return reached;
}

}  // namespace headrace::schedule
