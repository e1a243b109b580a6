#include "headrace/pipeline/eager/planner.h"

#include <algorithm>
#include <unordered_set>

#include "headrace/plan/planner.h"

namespace headrace::pipeline {
namespace {

// Of calling a layer or sending a message, in parameters.
constexpr double kOverhead = 1e4;

schedule::Layers layer_costs(const detail::Chain& chain) {
  schedule::Layers layers{.costs = {.latency = kOverhead}};
  for (const detail::Layer& layer : chain.layers) {
    double cost = layer.parameters.empty() ? kOverhead / 10 : kOverhead;
    for (const auto& [name, tensor] : layer.parameters) cost += static_cast<double>(tensor.numel());
    layers.costs.stages.push_back(
        {.forward = cost, .input_gradient = cost, .weight_gradient = cost});
  }
  return layers;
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

plan::Outline outline_for(const detail::Chain& chain, const schedule::Layers& costs,
                          const std::vector<size_t>& cuts) {
  plan::Outline outline{.costs = costs.cut_at(cuts, 1)};
  const std::vector<size_t> bounds = with_ends(cuts, chain.layers.size());
  for (size_t stage = 0; stage + 1 < bounds.size(); ++stage) {
    std::vector<std::string>& names = outline.stages.emplace_back().parameters;
    std::unordered_set<std::string> seen;
    for (size_t i = bounds[stage]; i < bounds[stage + 1]; ++i) {
      for (const auto& [name, tensor] : chain.layers[i].parameters) {
        if (seen.insert(name).second) names.push_back(name);
      }
    }
  }
  return outline;
}

plan::ChosenCut cut_layers(const detail::Chain& chain, const std::vector<std::string>& names,
                           const Settings& settings) {
  const schedule::Layers costs = layer_costs(chain);
  const auto outline = [&](const std::vector<size_t>& cuts) {
    return outline_for(chain, costs, cuts);
  };
  if (settings.split.empty()) {
    return plan::choose_cut(costs, outline,
                            {.layer = "layer", .to_get_more = "more and smaller layers"},
                            settings.constraints());
  }
  const std::vector<size_t> cuts = cuts_at(settings.split, names);
  return {.cuts = cuts, .plan = plan::plan_given_cut(outline(cuts), settings.constraints())};
}

}  // namespace

bool EagerLayout::fits(const detail::Chain& chain) const {
  return std::ranges::equal(layers, chain.layers, {}, {}, &detail::Layer::name);
}

std::span<const detail::Layer> EagerLayout::layers_of(const detail::Chain& chain, int stage) const {
  return std::span(chain.layers).subspan(bounds[stage], bounds[stage + 1] - bounds[stage]);
}

std::vector<std::string> layer_names(const detail::Chain& chain) {
  std::vector<std::string> names;
  names.reserve(chain.layers.size());
  for (const detail::Layer& layer : chain.layers) names.push_back(layer.name);
  return names;
}

EagerLayout make_layout(const detail::Chain& chain, const Settings& settings) {
  std::vector<std::string> layers = layer_names(chain);
  plan::ChosenCut chosen = cut_layers(chain, layers, settings);
  return {.layers = std::move(layers),
          .bounds = with_ends(std::move(chosen.cuts), chain.layers.size()),
          .plan = std::move(chosen.plan)};
}

}  // namespace headrace::pipeline
