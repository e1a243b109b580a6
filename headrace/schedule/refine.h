// Moves a model's cuts to where a schedule runs fastest, which is not always where they balance.
#pragma once

#include <cstddef>
#include <vector>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// The smallest parts into which a model can be cut, in order. A cut is the index of the layer that
/// begins a stage.
struct Layers {
  /// One per layer. Their memory may be in any one unit.
  Costs costs;
  /// For each layer, the time that a cut before it adds to each side. Empty if cuts are free.
  std::vector<double> cut_costs;

  [[nodiscard]] std::vector<size_t> balanced_cuts(int stages) const;
  /// Of the stages, with their memory in the unit of that many ranks.
  [[nodiscard]] Costs cut_at(const std::vector<size_t>& cuts, int ranks) const;
};

/// Moves one cut by one layer at a time, while that shortens the simulated step by a hundredth
/// and keeps the peak within `memory`, or lowers a peak that is above it. Its effort is bounded.
std::vector<size_t> refine_cuts(const Layers& layers, std::vector<size_t> cuts,
                                const Schedule& schedule, double memory);

}  // namespace headrace::schedule
