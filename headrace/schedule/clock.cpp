// Lists the diagonals of the grid of micro-batches and stages.
#include "headrace/schedule/clock.h"

#include <algorithm>

#include "headrace/base/error.h"
#include "headrace/schedule/sizes.h"

namespace headrace::schedule {

std::vector<Tick> clock_cycles(int microbatches, int stages) {
  if (stages < 1) {
    fail<ArgumentError>("clock_cycles: stages is ", stages, " but must be at least 1.");
  }
  check_sizes("clock_cycles", 1, stages, microbatches);
  std::vector<Tick> ticks(microbatches + stages - 1);
  for (int tick = 0; std::cmp_less(tick, ticks.size()); ++tick) {
    const int last = std::min(tick, stages - 1);
    for (int stage = std::max(0, tick - microbatches + 1); stage <= last; ++stage) {
      ticks[tick].emplace_back(tick - stage, stage);
    }
  }
  return ticks;
}

}  // namespace headrace::schedule
