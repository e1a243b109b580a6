// A cut of one weight's dimension spreads through the dimension rules, forwards and backwards,
// until matmuls sum over it. All that it reaches is a region: in a transformer, a layer's attention
// or its feed-forward block. Each region costs what must be communicated at its edges, and the
// weights go to the regions that cost least.
#include "headrace/shard/auto_sharding.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "headrace/graph/capture.h"
#include "headrace/graph/dry_run.h"
#include "headrace/shard/solver.h"

namespace headrace::shard {
namespace {

using LabelSplits = std::map<char, Split>;

// A region is left replicated if it is so many times smaller than the usual matrix, or costs so
// many times the usual for its size.
constexpr double kUnusual = 16;

struct Region {
  std::map<ValueId, Split> parameters;
  int matrices = 0;  // among them, with two dimensions or more
  double size = 0;   // these two in elements
  double cost = 0;

  [[nodiscard]] double cost_per_matrix() const { return cost / matrices; }
};

// A tensor of a node, with its dimensions' labels.
struct Labelled {
  graph::Ref ref;
  Labels labels;
  bool is_output = false;

  [[nodiscard]] char label_of(const SplitDim& dim) const {
    return dim && !dim.is_range && dim.dim < std::ssize(labels) ? labels[dim.dim] : kWhole;
  }
};

class RegionFinder {
 public:
  RegionFinder(const graph::Capture& capture, Solver& solver)
      : capture_(capture), graph_(capture.graph), solver_(solver), readers_(graph_.values.size()) {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (graph_.nodes[id].backward || graph_.nodes[id].outputs().empty()) continue;
      for (const ValueId input : graph_.nodes[id].inputs()) readers_[input].insert(id);
    }
  }

  /// With `is_lone`, the cut goes no further than the operators that apply the weight. It has no
  /// matrices if those cannot take it.
  Region grow(ValueId weight, Split split, bool is_lone) {
    is_lone_ = is_lone;
    splits_.clear();
    solved_.clear();
    gathered_.clear();
    summed_.clear();
    cut(weight, split);
    for (; !open_.empty(); open_.pop_front()) {
      const ValueId value = open_.front();
      if (const NodeId id = graph_.values[value].producer; id != graph::kNoNode) visit(id, value);
      for (const NodeId id : readers_[value]) visit(id, value);
    }
    Region region;
    for (const ValueId value : gathered_) {
      if (origin_of(value) == weight) return {};
      region.cost += elements(value);
    }
    for (const ValueId value : summed_) region.cost += 2 * elements(value);
    for (const auto& [value, own] : splits_) {
      if (graph_.producer(value) != nullptr) continue;
      region.parameters[value] = own;
      region.size += elements(value);
      region.matrices += graph_.type(value).dim() > 1 ? 1 : 0;
    }
    return readers_[weight].empty() ? Region() : region;
  }

 private:
  [[nodiscard]] double elements(ValueId value) const {
    return static_cast<double>(graph_.type(value).numel());
  }

  // Of which it is a cast, or else itself.
  [[nodiscard]] ValueId origin_of(ValueId value) const {
    const graph::Node* node = graph_.producer(value);
    return node != nullptr && node->name() == "aten::_to_copy" ? node->operand(0)->value : value;
  }

  std::vector<Labelled> tensors_of(NodeId id) {
    const Recipe* recipe = solver_.recipe_of(id);
    const graph::Node& node = graph_.nodes[id];
    const auto term = [&](std::vector<Labels> layout::Rule::* terms, size_t index) {
      return recipe != nullptr && index < (recipe->*terms).size() ? (recipe->*terms)[index] : "";
    };
    std::vector<Labelled> tensors;
    size_t operand = 0;
    for (const graph::Argument& argument : node.arguments) {
      for (size_t i = 0; i < argument.refs.size(); ++i) {
        const Labels labels = term(&Recipe::operands, operand++);
        tensors.push_back({argument.refs[i], labels});
        if (argument.updates.empty()) continue;
        tensors.push_back({{argument.updates[i], argument.refs[i].type}, labels, true});
      }
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      if (node.results[i] != graph::kBlank)
        tensors.push_back({graph_.ref(node.results[i]), term(&Recipe::results, i), true});
    }
    std::erase_if(tensors, [](const Labelled& each) { return each.ref.value == graph::kBlank; });
    return tensors;
  }

  // How the node runs if that tensor's buffer is split so. Empty if it cannot.
  LabelSplits solve(NodeId id, const Labelled& tensor, Split split) {
    const SplitDim dim = split_dim(tensor.ref.type, split, solver_.axes);
    const char label = tensor.label_of(dim);
    if (label == kWhole) return {};
    Recipe recipe = *solver_.recipe_of(id);
    if (tensor.ref.type.sizes[dim.dim] == dim.split.period()) recipe.unbroken.clear();
    return splits_from(recipe, label, dim.split);
  }

  void cut(ValueId value, Split split) {
    if (splits_.emplace(value, split).second) open_.push_back(value);
  }

  void visit(NodeId id, ValueId value) {
    const std::vector<Labelled> tensors = tensors_of(id);
    for (const Labelled& tensor : tensors) {
      if (tensor.ref.value != value) continue;
      const LabelSplits splits = solve(id, tensor, splits_.at(value));
      const auto known = solved_.find(id);
      if (splits.empty() || (known != solved_.end() && known->second != splits)) {
        gathered_.insert(value);
      } else if (known == solved_.end()) {
        solved_[id] = splits;
        for (const Labelled& each : tensors) spread(each, splits);
      }
    }
  }

  // A result that lacks the cut label is a pending sum, and so is such an operand's gradient.
  void spread(const Labelled& tensor, const LabelSplits& splits) {
    const auto& [value, view] = tensor.ref;
    if (splits_.contains(value) || !graph_.values[value].depends_on_weights) return;
    const auto label =
        std::ranges::find_if(tensor.labels, [&](char each) { return splits.contains(each); });
    const int64_t dim = label - tensor.labels.begin();
    if (label == tensor.labels.end() || dim >= view.dim() || view.strides[dim] == 0) {
      if (c10::isFloatingType(view.dtype)) summed_.insert(origin_of(value));
      return;
    }
    const Split split =
        buffer_split(graph_.type(value), view, {dim, splits.at(*label)}, solver_.axes);
    const bool stops = is_lone_ && graph_.values[value].depends_on_batch;
    if (split && !stops && (tensor.is_output || can_be_made(value, split))) {
      cut(value, split);
    } else {
      gathered_.insert(value);
    }
  }

  bool can_be_made(ValueId value, Split split) {
    const NodeId id = graph_.values[value].producer;
    if (id == graph::kNoNode) return capture_.source_of(value).kind == graph::Source::Kind::state;
    return !solved_.contains(id) && std::ranges::any_of(tensors_of(id), [&](const Labelled& each) {
      return each.ref.value == value && !solve(id, each, split).empty();
    });
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  Solver& solver_;
  std::vector<std::set<NodeId>> readers_;
  // Of the region that is growing:
  bool is_lone_ = false;
  std::map<ValueId, Split> splits_;
  std::deque<ValueId> open_;
  std::map<NodeId, LabelSplits> solved_;
  std::set<ValueId> gathered_;
  std::set<ValueId> summed_;
};

// Along each dimension of which every rank gets a part.
std::vector<Split> cuts_of(const TensorType& weight, int ranks, Axes& axes) {
  std::vector<Split> splits;
  for (int64_t dim = 0; dim < weight.dim(); ++dim) {
    const int64_t size = weight.sizes[dim];
    if (((size + ranks - 1) / ranks) * (ranks - 1) >= size) continue;
    if (const Split split = buffer_split(weight, weight, {dim, axes.even(size, ranks)}, axes))
      splits.push_back(split);
  }
  return splits;
}

// Those that spread come first, and in each group the cheapest.
std::vector<Region> find_regions(const graph::Capture& capture, int ranks, Solver& solver) {
  RegionFinder finder(capture, solver);
  std::vector<Region> spreading;
  std::vector<Region> lone;
  std::set<std::pair<ValueId, Split>> seen;
  for (const graph::Source& source : capture.sources) {
    const TensorType& type = capture.graph.type(source.value);
    if (source.kind != graph::Source::Kind::state || !source.is_parameter || type.dim() < 2)
      continue;
    for (const Split split : cuts_of(type, ranks, solver.axes)) {
      lone.push_back(finder.grow(source.value, split, /*is_lone=*/true));
      if (seen.contains({source.value, split})) continue;
      const Region& region = spreading.emplace_back(finder.grow(source.value, split, false));
      seen.insert(region.parameters.begin(), region.parameters.end());
    }
  }
  for (std::vector<Region>* regions : {&spreading, &lone}) {
    std::erase_if(*regions, [](const Region& region) { return region.matrices == 0; });
    std::ranges::stable_sort(*regions, {}, &Region::cost_per_matrix);
  }
  std::ranges::move(lone, std::back_inserter(spreading));
  return spreading;
}

// Over the regions' matrices.
double median_of(const std::vector<Region>& regions, double (*measure)(const Region&)) {
  std::vector<double> values;
  for (const Region& region : regions)
    values.insert(values.end(), region.matrices, measure(region));
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

Placement placement_for(const TensorType& type, Split split, Axes& axes) {
  const SplitDim dim = split_dim(type, split, axes);
  const int64_t period = dim.split.period();
  if (type.sizes[dim.dim] == period) return Shard{dim.dim};
  return FactorShard{{{dim.dim, {type.sizes[dim.dim] / period, period}, 1}}};
}

}  // namespace

std::map<std::string, Placement> choose_placements(const graph::Capture& capture, int ranks) {
  if (ranks == 1) return {};
  Axes axes;
  graph::Evaluator unused(capture.graph, {}, 0);
  Solver solver(capture.graph, axes, unused);
  std::vector<Region> chosen;
  std::set<ValueId> taken;
  std::vector<Region> regions = find_regions(capture, ranks, solver);
  const double size = median_of(regions, [](const Region& r) { return r.size / r.matrices; });
  for (Region& region : regions) {
    if (kUnusual * region.size < size ||
        std::ranges::any_of(
            region.parameters, [&](const auto& entry) { return taken.contains(entry.first); }))
      continue;
    for (const auto& [value, split] : region.parameters) taken.insert(value);
    chosen.push_back(std::move(region));
  }
  const double price = median_of(chosen, [](const Region& r) { return r.cost / r.size; });
  std::map<std::string, Placement> placements;
  for (const Region& region : chosen) {
    if (region.cost > kUnusual * price * region.size) continue;
    for (const auto& [value, split] : region.parameters) {
      placements[capture.source_of(value).name] =
          placement_for(capture.graph.type(value), split, axes);
    }
  }
  return placements;
}

ShardingPlan as_sharding_plan(const std::map<std::string, Placement>& placements) {
  ShardingPlan plan;
  for (const auto& [name, placement] : placements) {
    std::string pattern;
    for (const char each : name) {
      if (std::string_view("*?[\\").find(each) != std::string_view::npos) pattern += '\\';
      pattern += each;
    }
    plan.emplace_back(std::move(pattern), Placements{placement});
  }
  return plan;
}

ShardingPlan find_sharding(const graph::Subject& subject, std::vector<graph::NamedTensor> arguments,
                           const Mesh& mesh, std::string_view plan) {
  if (plan != "auto") {
    fail<ArgumentError>("shard_module: plan is \"", plan, R"(". Pass "auto", or patterns of )",
                        "names with their placements.");
  }
  if (mesh.shape().size() != 1) {
    fail<ArgumentError>(R"(shard_module: "auto" shards along one axis, but the mesh has )",
                        mesh.shape().size(), R"(. Pass one of them, as in mesh["tp"].)");
  }
  for (const auto& [name, tensor] : subject.state) {
    if (!is_sharded(tensor)) continue;
    fail<ArgumentError>("shard_module: \"", name, R"(" is sharded already. Pass "auto" a plain )",
                        "model, or name the placements of the rest.");
  }
  for (graph::NamedTensor& each : arguments) each.tensor = graph::with_values(each.tensor);
  const graph::DryRun dry_run;
  const auto buffers = graph::give_buffers_values(subject);
  const c10::AutoGradMode as_in_training(true);
  const graph::Trace trace =
      graph::trace(subject, arguments,
                   {.device = graph::device_of_weights(subject),
                    .has_weights = graph::has_weights(subject),
                    .knows_backward = [](const graph::Capture&) { return true; }});
  return as_sharding_plan(choose_placements(trace.capture, mesh.shape()[0]));
}

ShardingPlan find_sharding(const detail::Callable& model, const std::vector<at::Tensor>& arguments,
                           const Mesh& mesh, std::string_view plan) {
  graph::Subject subject = detail::subject_of(model);
  subject.run = [&](const graph::Tensors& inputs) {
    return graph::Result{.outputs = model.forward(inputs)};
  };
  std::vector<graph::NamedTensor> named;
  named.reserve(arguments.size());
  for (const at::Tensor& each : arguments)
    named.push_back({concat(named.size()), each.contiguous()});
  return find_sharding(subject, std::move(named), mesh, plan);
}

}  // namespace headrace::shard
