#include "headrace/pipeline/eager/planner.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "headrace/base/dump.h"
#include "headrace/pipeline/planner.h"
#include "headrace/schedule/balance.h"

namespace headrace::pipeline {
namespace {

// Of calling a layer or sending a message, in parameters.
constexpr double kOverhead = 1e4;

std::vector<double> layer_costs(const detail::Chain& chain) {
  std::vector<double> costs;
  for (const detail::Layer& layer : chain.layers) {
    double& cost = costs.emplace_back(layer.parameters.empty() ? kOverhead / 10 : kOverhead);
    for (const auto& [name, tensor] : layer.parameters) cost += static_cast<double>(tensor.numel());
  }
  return costs;
}

std::vector<size_t> with_ends(std::vector<size_t> cuts, size_t layers) {
  cuts.insert(cuts.begin(), 0);
  cuts.push_back(layers);
  return cuts;
}

std::vector<size_t> cuts_at(const std::vector<std::string>& names,
                            const std::vector<std::string>& layers) {
  std::vector<size_t> cuts;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(layers, name);
    if (found == layers.end()) {
      fail<ArgumentError>("Pipeline: split names \"", name, "\", but an eager stage begins at one ",
                          "of the model's layers: ", join(layers), '.');
    }
    if (found != layers.begin()) cuts.push_back(found - layers.begin());
  }
  std::ranges::sort(cuts);
  cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
  return cuts;
}

Outline outline_for(const detail::Chain& chain, const std::vector<double>& costs,
                    const std::vector<size_t>& bounds) {
  Outline outline{.costs = {.latency = kOverhead}};
  for (size_t stage = 0; stage + 1 < bounds.size(); ++stage) {
    double cost = 0;
    std::vector<std::string>& names = outline.parameters.emplace_back();
    std::unordered_set<std::string> seen;
    for (size_t i = bounds[stage]; i < bounds[stage + 1]; ++i) {
      cost += costs[i];
      for (const auto& [name, tensor] : chain.layers[i].parameters) {
        if (seen.insert(name).second) names.push_back(name);
      }
    }
    outline.costs.stages.push_back(
        {.forward = cost, .input_gradient = cost, .weight_gradient = cost});
  }
  return outline;
}

}  // namespace

bool EagerLayout::fits(const detail::Chain& chain) const {
  return std::ranges::equal(layers, chain.layers, {}, {}, &detail::Layer::name);
}

std::span<const detail::Layer> EagerLayout::layers_of(const detail::Chain& chain, int stage) const {
  return std::span(chain.layers).subspan(bounds[stage], bounds[stage + 1] - bounds[stage]);
}

EagerLayout make_layout(const detail::Chain& chain, const Settings& settings) {
  std::vector<std::string> layers;
  layers.reserve(chain.layers.size());
  for (const detail::Layer& layer : chain.layers) layers.push_back(layer.name);
  const std::vector<double> costs = layer_costs(chain);
  const auto bounds_for = [&](size_t stages) {
    return with_ends(settings.split.empty() ? schedule::balance(costs, {}, static_cast<int>(stages))
                                            : cuts_at(settings.split, layers),
                     layers.size());
  };
  const auto outline = [&](int stages) { return outline_for(chain, costs, bounds_for(stages)); };
  const MostStages most{.count = static_cast<int>(layers.size()),
                        .one_per = "layer",
                        .to_get_more = "more and smaller layers"};
  Plan plan = settings.split.empty() ? plan_best_cut(outline, most, settings)
                                     : plan_given_cut(outline(0), settings);
  if (dumping(Dump::plan)) dump("plan", concat(plan));
  std::vector<size_t> bounds = bounds_for(plan.stages.size());
  return {.layers = std::move(layers), .bounds = std::move(bounds), .plan = std::move(plan)};
}

}  // namespace headrace::pipeline
