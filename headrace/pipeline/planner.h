// Chooses the schedule and the number of stages, for stages of either kind.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/pipeline/plan.h"
#include "headrace/pipeline/settings.h"
#include "headrace/schedule/costs.h"

namespace headrace::pipeline {

/// The stages of one cut. Their memory may be in any one unit.
struct Outline {
  schedule::Costs costs;
  std::vector<std::vector<std::string>> parameters;
};

/// How many stages a model can give, and the words for an error about that.
struct MostStages {
  int count = 0;
  std::string_view one_per;
  std::string_view to_get_more;
};

// Both throw `ArgumentError` if the model does not give the stages that the ranks need.

Plan plan_given_cut(Outline outline, const Settings& settings);

/// `cut` makes that many balanced stages.
Plan plan_best_cut(const std::function<Outline(int stages)>& cut, const MostStages& most,
                   const Settings& settings);

}  // namespace headrace::pipeline
