// Closes the gaps that a repeating pattern leaves in its warm-up and its cool-down.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

/// Which of a rank's W's wait until its I's are placed.
enum class CoolDown : std::uint8_t {
  /// All that no F needs for room: the shortest with equal costs.
  early,
  /// Those after the first W that follows its last F, which leaves slack for messages.
  late,
};

/// Takes the actions tick by tick and moves each to the earliest gap on its rank where it can run,
/// with F, I and W one tick long and B two.
///
/// In `ticks`, each action comes after those it needs, micro-batches are in order, and no rank
/// holds more than `capacity` activations, each from its F to its W. The same is true of the rows.
Rows pack(const std::vector<std::vector<Action>>& ticks, const Placement& placement,
          int microbatches, int capacity, CoolDown cool_down);

}  // namespace headrace::schedule
