// Unrolls a pattern over the micro-batches.
#include "headrace/schedule/pattern.h"

#include <algorithm>
#include <array>
#include <utility>

namespace headrace::schedule {

Rows repeat(const Pattern& pattern, const Placement& placement, int microbatches) {
  Rows rows(std::ranges::max(placement) + 1);
  std::array<Sweep, 4> sweep_of;
  for (const Sweep& sweep : pattern.sweeps) {
    sweep_of.at(static_cast<size_t>(sweep.pass)) = sweep;
    for (int stage = 0; std::cmp_less(stage, placement.size()); ++stage) {
      for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
        rows[placement[stage]].push_back(
            {.stage = stage, .pass = sweep.pass, .microbatch = microbatch});
      }
    }
  }
  const auto tick = [&](const Action& action) {
    const Sweep& sweep = sweep_of.at(static_cast<size_t>(action.pass));
    return sweep.start + (action.stage * sweep.stride) + (action.microbatch * pattern.period);
  };
  for (auto& row : rows) {
    std::ranges::stable_sort(row, {}, tick);
  }
  return rows;
}

}  // namespace headrace::schedule
