// Chooses the cut and the schedule together, for stages of either kind.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/plan/plan.h"
#include "headrace/schedule/refine.h"

namespace headrace::plan {

/// What a plan must keep to.
struct Constraints {
  int ranks = 0;
  int microbatches = 0;
  std::vector<std::string> split;
  std::optional<Schedule> schedule;  // nothing for "auto"
  std::optional<double> memory;
  bool recomputes = false;      // the forward pass, before the backward pass
  std::string origin_of_ranks;  // for an error, if the user has not named their number
};

/// The stages of one cut.
struct Outline {
  schedule::Costs costs;          // with memory in any one unit
  std::vector<StagePlan> stages;  // with their parameters and saved bytes
};

/// For an error about a model with too few layers.
struct LayerWords {
  std::string_view layer;
  std::string_view to_get_more;
};

struct ChosenCut {
  std::vector<size_t> cuts;
  Plan plan;
};

// Both throw `ArgumentError` if the model does not give the stages that the ranks need.

Plan plan_given_cut(Outline outline, const Constraints& constraints);

ChosenCut choose_cut(const schedule::Layers& layers,
                     const std::function<Outline(const std::vector<size_t>& cuts)>& outline,
                     const LayerWords& words, const Constraints& constraints);

}  // namespace headrace::plan
