// When each action ends: the one model of time that the simulator and the search share.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/simulate.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

class Timer {
 public:
  /// Keeps a reference to `costs`.
  Timer(Placement placement, int microbatches, const Costs& costs);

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

  Placement placement_;
  int microbatches_;
  const Costs* costs_;
  std::vector<std::vector<Inlet>> inlets_;
  ActionTable<Interval> times_;
};

}  // namespace headrace::schedule
