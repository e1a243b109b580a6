// Weaves each rank's forwards, backwards and weight gradients into one row.
#include "headrace/schedule/looped.h"

#include <algorithm>
#include <vector>

#include "headrace/schedule/clock.h"

namespace headrace::schedule {
namespace {

/// The longest come first.
std::vector<int> round_sizes(Rounds rounds, int ranks, int stages_per_rank, int microbatches) {
  const bool single = rounds == Rounds::single || stages_per_rank == 1;
  const int count = single ? 1 : std::max(1, microbatches / ranks);
  std::vector sizes(count, microbatches / count);
  std::fill_n(sizes.begin(), microbatches % count, sizes.front() + 1);
  return sizes;
}

/// Each round crosses the ranks in clock ticks, once for each of a rank's stages.
Rows forward_streams(const std::vector<int>& sizes, int ranks, int stages_per_rank) {
  Rows streams(ranks);
  int first = 0;
  for (const int size : sizes) {
    const std::vector<Tick> ticks = clock_cycles(size, ranks);
    for (int lap = 0; lap < stages_per_rank; ++lap) {
      for (const Tick& tick : ticks) {
        for (const auto& [microbatch, rank] : tick) {
          streams[rank].push_back({.stage = lap * ranks + rank, .microbatch = first + microbatch});
        }
      }
    }
    first += size;
  }
  return streams;
}

/// The backwards follow the order of the forwards, with the rank's stages reversed.
std::vector<Action> weave(const std::vector<Action>& forwards, int warm_up,
                          std::optional<int> lag) {
  const int count = static_cast<int>(forwards.size());
  const int mirror = forwards.front().stage + forwards.back().stage;
  std::vector<Action> row;
  row.reserve(forwards.size() * (lag ? 3 : 2));
  const auto add = [&](Pass pass, int index) {
    if (index >= 0 && index < count) {
      const auto [stage, _, microbatch] = forwards[index];
      row.push_back({pass == Pass::forward ? stage : mirror - stage, pass, microbatch});
    }
  };
  const int delay = std::min(lag.value_or(0), count);
  for (int turn = -std::min(warm_up, count); turn < count + delay; ++turn) {
    add(Pass::forward, turn + std::min(warm_up, count));
    add(lag ? Pass::input_gradient : Pass::backward, turn);
    if (lag) {
      add(Pass::weight_gradient, turn - delay);
    }
  }
  return row;
}

}  // namespace

Rows looped_rows(const Loop& loop, int ranks, int stages_per_rank, int microbatches) {
  const std::vector<int> sizes = round_sizes(loop.rounds, ranks, stages_per_rank, microbatches);
  const int laps_ahead = loop.rounds == Rounds::single ? stages_per_rank : stages_per_rank - 1;
  Rows rows = forward_streams(sizes, ranks, stages_per_rank);
  for (int rank = 0; rank < ranks; ++rank) {
    const int warm_up = laps_ahead * sizes.front() + loop.lead * (ranks - 1 - rank);
    rows[rank] = weave(rows[rank], warm_up, loop.lag ? std::optional(*loop.lag * rank) : loop.lag);
  }
  return rows;
}

}  // namespace headrace::schedule
