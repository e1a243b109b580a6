#include "headrace/schedule/refine.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/balance.h"
#include "headrace/schedule/simulate.h"

namespace headrace::schedule {
namespace {

constexpr int64_t kMostSimulatedActions = 2'000'000;
constexpr double kWorthMoving = 0.995;
// In layers. One layer of a deep model is too little to be worth moving.
constexpr auto kCutMoves = std::to_array<int>({-1, 1, -3, 3, -8, 8});

bool is_better_cut(const Timeline& moved, const Timeline& before, double memory) {
  if (!within(before.peak_memory, memory)) return moved.peak_memory < before.peak_memory;
  return within(moved.peak_memory, memory) && moved.step < kWorthMoving * before.step;
}

// Whether each stage has a layer.
bool is_proper(const std::vector<size_t>& cuts, size_t moved, size_t layers) {
  return cuts[moved] > (moved == 0 ? 0 : cuts[moved - 1]) &&
         cuts[moved] < (moved + 1 == cuts.size() ? layers : cuts[moved + 1]);
}

}  // namespace

std::vector<size_t> Layers::balanced_cuts(int stages) const {
  std::vector<double> times;
  times.reserve(costs.stages.size());
  for (const StageCost& layer : costs.stages) times.push_back(layer.total_time());
  return balance(times, cut_costs, stages);
}

Costs Layers::cut_at(const std::vector<size_t>& cuts, int ranks) const {
  Costs merged{.stages = std::vector(cuts.size() + 1, StageCost{0, 0, 0, 0, 0}),
               .latency = costs.latency};
  double memory = 0;
  for (size_t i = 0, stage = 0; i < costs.stages.size(); ++i) {
    if (stage < cuts.size() && i == cuts[stage]) {
      const double crossing = cut_costs.empty() ? 0 : cut_costs[i];
      merged.stages[stage].input_gradient += crossing;
      merged.stages[++stage].forward += crossing;
    }
    const StageCost& layer = costs.stages[i];
    StageCost& sum = merged.stages[stage];
    sum.forward += layer.forward;
    sum.input_gradient += layer.input_gradient;
    sum.weight_gradient += layer.weight_gradient;
    sum.memory += layer.memory;
    sum.kept_for_w += layer.kept_for_w * layer.memory;
    memory += layer.memory;
  }
  for (StageCost& stage : merged.stages) {
    stage.kept_for_w = stage.memory > 0 ? std::min(1.0, stage.kept_for_w / stage.memory) : 0;
    stage.memory = ranks * (memory > 0 ? stage.memory / memory
                                       : 1.0 / static_cast<double>(merged.stages.size()));
  }
  return merged;
}

std::vector<size_t> refine_cuts(const Layers& layers, std::vector<size_t> cuts,
                                const Schedule& schedule, double memory) {
  const auto time = [&](const std::vector<size_t>& at) {
    return simulate(schedule, layers.cut_at(at, schedule.ranks()));
  };
  const int64_t effort =
      std::ssize(layers.costs.stages) + (int64_t{3} * schedule.stages() * schedule.microbatches());
  int64_t trials = kMostSimulatedActions / effort;
  Timeline best = time(cuts);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (size_t move = 0; move < kCutMoves.size() * cuts.size() && trials-- > 0; ++move) {
      std::vector<size_t> moved = cuts;
      moved[move % cuts.size()] += kCutMoves.at(move / cuts.size());
      if (!is_proper(moved, move % cuts.size(), layers.costs.stages.size())) continue;
      Timeline timeline = time(moved);
      if (!is_better_cut(timeline, best, memory)) continue;
      best = std::move(timeline);
      cuts = std::move(moved);
      has_moved = true;
    }
  }
  return cuts;
}

}  // namespace headrace::schedule
