// What a search is asked for, and how its drafts are compared.
#pragma once

#include <limits>
#include <span>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/costs.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/simulate.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

struct Problem {
  int ranks = 1;
  int microbatches = 1;
  Costs costs;
  double memory = 0;
  Objective objective = Objective::step;
};

struct Score {
  /// The step or the span.
  double length = std::numeric_limits<double>::infinity();
  /// The length plus a little of every rank's own, so that a search sees progress on one rank
  /// while another still sets the length.
  double guide = std::numeric_limits<double>::infinity();
  int slowest_rank = 0;

  /// Rounding decides nothing.
  [[nodiscard]] bool beats(const Score& other) const { return !within(other.length, length); }
};

/// Rows that can run, within the memory limit, with each lane's micro-batches in order.
struct Draft {
  StageRanks placement;
  Rows rows;
  Score score;
};

/// Turns each B into I and W. That is never slower, since the gradient leaves earlier, and needs no
/// more memory.
void split_backwards(std::vector<Action>& row);

/// `timer` has timed `rows`.
Score score_of(const Rows& rows, const Timer& timer, Objective objective);

/// For each rank, the time that it spends on one micro-batch.
std::vector<double> rank_loads(const StageRanks& placement, const Costs& costs);

/// For a micro-batch that never waits: the time from the start of a stage's F to the turn at the
/// last stage, and from there to the end of its I.
struct Trip {
  double out = 0;
  double back = 0;
};

/// One per stage.
std::vector<Trip> round_trips(const StageRanks& placement, const Costs& costs);

// What no order on a placement can beat. It tells a search where not to look, and when to stop.

/// The largest memory that a rank needs to hold one micro-batch in each of its stages.
double least_memory(const StageRanks& placement, const Costs& costs);

/// No order on this placement is shorter. Infinite if none fits the memory.
double least_length(const Problem& problem, const StageRanks& placement);

/// The least over `placements`.
double least_length(const Problem& problem, std::span<const StageRanks> placements);

}  // namespace headrace::schedule
