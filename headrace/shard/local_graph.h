// Writes out one micro-batch's graph for one round.
#pragma once

#include "headrace/shard/partition.h"
#include "headrace/shard/rounds.h"

namespace headrace::shard {

struct LocalGraphs {
  const graph::Capture& capture;
  const Propagated& propagated;
  const Rounds& rounds;
  Axes& axes;
  size_t parts = 1;

  /// Of a round: its results. Its inputs are added as the graphs are written.
  [[nodiscard]] Round begin(int round) const;
  [[nodiscard]] graph::Capture write(int round, size_t part, Round& ends) const;
  /// For a random node that has a solution.
  [[nodiscard]] Draw draw_of(NodeId id) const;
};

}  // namespace headrace::shard
