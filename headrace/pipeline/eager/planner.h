// Shares a model's layers out among eager stages.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "headrace/pipeline/chain.h"
#include "headrace/pipeline/settings.h"
#include "headrace/plan/plan.h"

namespace headrace::pipeline {

struct EagerLayout {
  std::vector<std::string> layers;
  std::vector<size_t> bounds;  // each stage's first layer, and then the number of layers
  Plan plan;

  [[nodiscard]] int stages() const { return static_cast<int>(bounds.size()) - 1; }
  [[nodiscard]] bool fits(const detail::Chain& chain) const;
  [[nodiscard]] std::span<const detail::Layer> layers_of(const detail::Chain& chain,
                                                         int stage) const;
};

std::vector<std::string> layer_names(const detail::Chain& chain);

/// It runs no layer, since any may have side effects, and takes a layer's parameters for its cost.
/// Throws `ArgumentError` if the model cannot give the stages that the ranks need.
EagerLayout make_layout(const detail::Chain& chain, const Settings& settings);

}  // namespace headrace::pipeline
