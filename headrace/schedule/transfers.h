// An order for a step's messages that cannot deadlock even where, as in NCCL, tags are ignored and
// a send blocks until it is received.
#pragma once

#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// From an F to a later stage's, or from an I or B to an earlier stage's.
struct Route {
  int from = 0;  // stages
  int to = 0;
  int microbatch = 0;

  bool operator==(const Route&) const = default;
};

/// For each rank, the routes that leave or reach it, but for those within it, in the order in which
/// it must post them. There may be routes for only some micro-batches, or for one direction.
std::vector<std::vector<Route>> order_transfers(const Schedule& schedule,
                                                const std::vector<Route>& routes);

/// Proves that the step ends if each rank carries out its transfers one at a time, beside its
/// actions. Throws `ArgumentError` naming the pair that does not match or the cycle.
void verify_transfers(const Schedule& schedule, const std::vector<std::vector<Route>>& order);

}  // namespace headrace::schedule
