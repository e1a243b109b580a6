#include "headrace/shard/partition.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "headrace/compile/binding.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/passes.h"
#include "headrace/shard/local_graph.h"

namespace headrace::shard {
namespace {

using Dims = std::vector<std::optional<int64_t>>;

// Of the work with the weights, what may go unsplit before one micro-batch does better.
constexpr double kMostUnsplitShare = 0.35;

// A batch dimension for each argument, and what comes of it.
struct Attempt {
  Dims dims;
  size_t primary = 0;  // the argument whose size gives the micro-batches theirs
  bool joins_sums = false;
  Propagated propagated;
  Rounds rounds;

  [[nodiscard]] bool is_perfect() const {
    return rounds.is_possible && rounds.count == 1 && rounds.unsplit_weight_work == 0 &&
           rounds.first_join == graph::kNoNode;
  }
  [[nodiscard]] double cost() const {
    return rounds.is_possible ? rounds.extra_work : std::numeric_limits<double>::infinity();
  }
};

class Search {
 public:
  Search(const graph::Capture& capture, const Partitioning& request, Solver& solver)
      : capture_(capture), request_(request), solver_(solver), live_(graph::live_nodes(capture)) {
    for (const graph::Source& source : capture.sources) {
      if (source.kind == graph::Source::Kind::argument)
        types_.push_back(&capture.graph.type(source.value));
    }
  }

  /// Nothing if there is nothing to split.
  std::optional<Attempt> run() {
    const auto first = std::ranges::find_if(request_.dims, &std::optional<int64_t>::has_value);
    if (first == request_.dims.end()) return std::nullopt;
    const auto primary = static_cast<size_t>(first - request_.dims.begin());
    if (parts_for(size_of(primary, **first)) < std::max<size_t>(2, request_.replicas))
      return std::nullopt;
    if (consider(request_.dims, primary)) return std::move(best_);
    if (!request_.rows.empty()) {
      if (request_.replicas == 1) consider(request_.dims, primary, /*joins_sums=*/true);
      return std::move(best_);
    }
    if (try_batch_sizes() || try_each_argument()) return std::move(best_);
    consider(Dims(best_->dims), best_->primary, /*joins_sums=*/true);
    return std::move(best_);
  }

  /// The first node that mixes the rows under the dimensions that were tried first.
  [[nodiscard]] NodeId first_obstacle() const { return first_obstacle_; }
  [[nodiscard]] bool has_searched() const { return tried_.size() > 1; }
  [[nodiscard]] Attempt unsplit() const { return attempt({}, {.dims = request_.dims}); }

 private:
  [[nodiscard]] int64_t size_of(size_t argument, int64_t dim) const {
    return types_[argument]->sizes[dim];
  }
  [[nodiscard]] size_t parts_for(int64_t size) const {
    if (!request_.rows.empty()) return request_.rows.size();
    return std::min(request_.microbatches * request_.replicas, static_cast<size_t>(size));
  }

  [[nodiscard]] Attempt attempt(const Seeds& seeds, Attempt made) const {
    made.propagated = propagate_rows(capture_, live_, seeds, solver_);
    made.rounds = order_rounds(capture_, live_, made.propagated);
    return made;
  }

  // Returns whether no other need be tried.
  bool consider(Dims dims, size_t primary, bool joins_sums = false) {
    const int64_t size = size_of(primary, dims[primary].value());
    if (parts_for(size) < std::max<size_t>(2, request_.replicas)) return false;
    Seeds seeds{.rows = request_.rows.empty() ? solver_.axes.even(size, parts_for(size))
                                              : solver_.axes.of_counts(request_.rows),
                .is_late = request_.is_late,
                .joins_sums = joins_sums};
    seeds.is_late.resize(dims.size());
    const Axis* axis = seeds.rows.axis;
    for (size_t i = 0; i < dims.size(); ++i) {
      Split& split = seeds.arguments.emplace_back();
      if (dims[i] && size_of(i, *dims[i]) % axis->total() == 0) {
        SplitDim dim{.dim = *dims[i], .split = {axis, size_of(i, *dims[i]) / axis->total()}};
        if (i < request_.inners.size() && request_.inners[i] > 0)
          dim.split.inner = request_.inners[i];
        split = buffer_split(*types_[i], *types_[i], dim, solver_.axes);
      }
      if (!split) dims[i].reset();
    }
    if (!tried_.emplace(dims, axis, joins_sums).second) return false;
    Attempt made =
        attempt(seeds, {.dims = std::move(dims), .primary = primary, .joins_sums = joins_sums});
    if (!best_) first_obstacle_ = made.rounds.first_obstacle();
    if (!best_ || made.is_perfect() || made.cost() < best_->cost()) best_ = std::move(made);
    return best_->is_perfect();
  }

  [[nodiscard]] std::optional<int64_t> dim_of_size(size_t argument, int64_t size,
                                                   int64_t preferred) const {
    const c10::DimVector& sizes = types_[argument]->sizes;
    if (preferred < std::ssize(sizes) && sizes[preferred] == size) return preferred;
    const auto* found = std::ranges::find(sizes, size);
    return found != sizes.end() ? std::optional(found - sizes.begin()) : std::nullopt;
  }

  // Each dimension of each argument, along with those of that size in the others.
  bool try_batch_sizes() {
    for (size_t primary = 0; primary < types_.size(); ++primary) {
      for (int64_t dim = 0; dim < types_[primary]->dim(); ++dim) {
        if (request_.is_fixed[primary] && request_.dims[primary] != dim) continue;
        Dims dims = request_.dims;
        for (size_t i = 0; i < dims.size(); ++i) {
          if (!request_.is_fixed[i]) dims[i] = dim_of_size(i, size_of(primary, dim), dim);
        }
        if (consider(std::move(dims), primary)) return true;
      }
    }
    return false;
  }

  bool try_each_argument() {
    for (size_t i = 0; i < types_.size(); ++i) {
      for (int64_t dim = -1; dim < types_[i]->dim() && !request_.is_fixed[i]; ++dim) {
        Dims dims = best_->dims;
        dims[i] = dim < 0 ? std::nullopt : std::optional(dim);
        const auto first = std::ranges::find_if(dims, &std::optional<int64_t>::has_value);
        if (first == dims.end()) continue;
        const size_t primary = dims[best_->primary] ? best_->primary : first - dims.begin();
        if (consider(std::move(dims), primary)) return true;
      }
    }
    return false;
  }

  const graph::Capture& capture_;
  const Partitioning& request_;
  Solver& solver_;
  std::vector<bool> live_;
  std::vector<const TensorType*> types_;  // by argument
  std::set<std::tuple<Dims, const Axis*, bool>> tried_;
  std::optional<Attempt> best_;
  NodeId first_obstacle_ = graph::kNoNode;
};

// One micro-batch gives up the overlap of all ranks.
bool beats_one_microbatch(const Rounds& rounds, const Partitioning& request) {
  const auto ranks = static_cast<double>(std::max<size_t>(request.ranks * request.replicas, 2));
  return rounds.is_possible &&
         rounds.unsplit_weight_work <= kMostUnsplitShare * rounds.weight_work &&
         (rounds.count <= 2 || rounds.extra_work < (ranks - 1) * rounds.work);
}

// "aten::mm at model.py:12 mixes the rows of the batch".
std::string describe_barrier(const graph::Capture& capture, NodeId id, Solver& solver) {
  const std::vector<graph::Node>& nodes = capture.graph.nodes;
  const bool has_rule = solver.recipe_of(id) != nullptr ||
                        nodes[id].name().find("batch_norm") != std::string_view::npos;
  const bool is_gradient = nodes[id].backward;
  if (is_gradient) {
    const auto forward = std::ranges::find_if(nodes, [&](const graph::Node& node) {
      return !node.backward && node.position == nodes[id].position;
    });
    if (forward != nodes.end()) id = static_cast<NodeId>(forward - nodes.begin());
  }
  return concat(is_gradient ? "the gradient of " : "", nodes[id].name(),
                nodes[id].line != nullptr ? " at " + *nodes[id].line : "",
                has_rule ? " mixes the rows of the batch"
                         : " has no dimension rule, and so may mix the rows of the batch");
}

std::vector<std::string> describe_barriers(const graph::Capture& capture, const Rounds& rounds,
                                           bool is_split, NodeId obstacle, Solver& solver) {
  std::vector<std::string> barriers;
  if (!is_split) {
    const NodeId first = obstacle != graph::kNoNode ? obstacle : rounds.first_obstacle();
    return {concat(first != graph::kNoNode ? describe_barrier(capture, first, solver)
                                           : "no dimension of the arguments keeps its rows apart",
                   ". Cost: the batch runs as one micro-batch, with no overlap.")};
  }
  if (obstacle != graph::kNoNode && rounds.in_caller[obstacle] && rounds.unsplit_weight_work > 0 &&
      obstacle != rounds.first_obstacle()) {
    barriers.push_back(describe_barrier(capture, obstacle, solver) +
                       ". Cost: the layers up to there run on the whole batch, with no overlap.");
  }
  for (const NodeId id : rounds.barriers) {
    barriers.push_back(concat(
        describe_barrier(capture, id, solver), ". Cost: one more ",
        capture.graph.nodes[id].backward && !barriers.empty() ? "forward and backward" : "forward",
        " pass up to there."));
  }
  return barriers;
}

std::set<const Axis*> axes_in(const LocalGraphs& graphs) {
  std::set<const Axis*> axes{graphs.propagated.rows.axis};
  for (const RowLayout& layout : graphs.propagated.layouts) axes.insert(layout.split.axis);
  for (const std::optional<Solution>& solution : graphs.propagated.solutions) {
    for (size_t i = 0; solution && i < solution->uses.size(); ++i)
      axes.insert(solution->uses[i].dim.split.axis);
  }
  axes.erase(nullptr);
  return axes;
}

void add_rounds(Partition& partition, const LocalGraphs& graphs, const Partitioning& request) {
  bool has_ranges = false;
  for (const std::optional<Solution>& solution : graphs.propagated.solutions) {
    has_ranges |= solution && (solution->owner || solution->localize);
    for (size_t i = 0; solution && i < solution->uses.size(); ++i)
      has_ranges |= solution->uses[i].dim.is_range;
  }
  const std::set<const Axis*> axes = axes_in(graphs);
  for (int index = 0; index < graphs.rounds.count; ++index) {
    Round& round = partition.rounds.emplace_back(graphs.begin(index));
    std::map<Sizes, size_t> by_sizes;
    for (size_t part = 0; part < partition.owners.size(); ++part) {
      if (partition.owners[part] != request.replica) continue;
      Sizes sizes{has_ranges ? static_cast<int64_t>(part) : 0};
      for (const Axis* axis : axes) sizes.push_back(axis->count(part));
      if (request.is_for_planning) sizes.clear();
      const auto [entry, is_new] = by_sizes.try_emplace(std::move(sizes), round.graphs.size());
      if (is_new) round.graphs.push_back(graphs.write(index, part, round));
      round.graph_of[part] = entry->second;
    }
  }
}

std::string describe_collectives(const LocalGraphs& graphs) {
  std::string text;
  for (const graph::Node& node : graphs.capture.graph.nodes) {
    if (!dispatch::is_collective(node.op)) continue;
    const RowLayout& layout = graphs.propagated.layouts[node.results[0]];
    text +=
        concat(static_cast<int>(layout.kind), layout.owner ? concat('@', *layout.owner) : "", ' ');
  }
  return text;
}

void add_callers_work(Partition& partition, const LocalGraphs& graphs) {
  const graph::Capture& capture = graphs.capture;
  std::vector<ValueId> read = capture.kept;
  for (const graph::Output& output : capture.outputs) read.push_back(output.ref.value);
  for (const graph::Update& update : capture.updates) read.push_back(update.ref.value);
  for (size_t i = 0; i < capture.gradients.size(); ++i) {
    if (graphs.rounds.is_microbatch_term[i]) continue;
    read.push_back(partition.terms.emplace_back(capture.gradients[i]).ref.value);
  }
  for (NodeId id = 0; id < std::ssize(capture.graph.nodes); ++id) {
    const graph::Node& node = capture.graph.nodes[id];
    if (node.random && graphs.propagated.solutions[id])
      partition.draws.try_emplace(*node.random, graphs.draw_of(id));
    if (!graphs.rounds.in_caller[id]) continue;
    if (node.has_effect) partition.effects.push_back(id);
    for (const ValueId input : node.inputs()) {
      read.push_back(input);
      partition.joins_rows |= graphs.propagated.is_late[input] &&
                              graphs.propagated.layouts[input].kind == RowLayout::Kind::split;
    }
  }
  for (const Round& round : partition.rounds) {
    for (const PartInput& input : round.inputs) {
      read.push_back(input.value);
      const RowLayout& layout = graphs.propagated.layouts[input.value];
      partition.joins_rows |= graphs.propagated.is_late[input.value] &&
                              layout.kind == RowLayout::Kind::split && layout.split != input.buffer;
    }
  }
  for (const ValueId value : std::set(read.begin(), read.end())) {
    if (capture.graph.producer(value) != nullptr) continue;
    const graph::Source& source = capture.source_of(value);
    if (source.kind == graph::Source::Kind::state) partition.state.push_back(source.index);
  }
}

// No split can be read off an empty view, such as the part of a head that is not rotated.
void blank_empty_slices(graph::Graph& graph) {
  for (graph::Node& node : graph.nodes) {
    if (node.name() != "aten::cat" && node.name() != "aten::slice_backward") continue;
    for (graph::Ref& ref : node.arguments[0].refs) {
      if (ref.type.numel() == 0) ref = {.type = ref.type.at_offset(0)};
    }
  }
}

at::Tensor reduced(const at::Tensor& terms, layout::Reduction reduction) {
  if (reduction == layout::Reduction::minimum) return terms.amin(0);
  if (reduction == layout::Reduction::maximum) return terms.amax(0);
  return reduction == layout::Reduction::product ? terms.prod(0) : terms.sum(0);
}

}  // namespace

at::Tensor PartInput::take(const at::Tensor& whole, const TensorType& type, size_t part) const {
  if (!buffer) return whole;
  const TensorType local = local_type(type, buffer, dim, part);
  if (!rebased && type.sizes[dim.dim] == dim.split.period() && local.strides == type.strides)
    return dispatch::view_of(whole, local.at_offset(dim.split.start(part) * type.strides[dim.dim]));
  const at::Tensor own = part_of(graph::read_as(whole, type), dim, part);
  return compile::laid_out_as(rebased ? own.sub(rebased.start(part)) : own, local);
}

at::Tensor PartResult::join(const graph::Tensors& parts, const TensorType& type) const {
  graph::Tensors given;
  for (const at::Tensor& part : parts) {
    if (part.defined()) given.push_back(dispatch::bring_to(part, type.device));
  }
  if (layout.kind == RowLayout::Kind::whole) return given.at(0);
  if (layout.kind == RowLayout::Kind::pending)
    return compile::laid_out_as(reduced(at::stack(given), layout.reduction).to(type.dtype), type);
  at::Tensor whole = dispatch::allocate(type);
  if (given.size() < parts.size()) whole.zero_();
  auto next = given.begin();
  for (size_t part = 0; part < parts.size(); ++part) {
    if (parts[part].defined()) set_part(whole, dim, part, *next++);
  }
  return whole;
}

bool Partition::holds(graph::Evaluator& known) const {
  const dispatch::Bypass bypass;
  return std::ranges::all_of(conditions, [&](const Condition& each) { return each(known); });
}

Partition partition(graph::Capture capture, const Partitioning& partitioning,
                    const std::function<at::Tensor(const graph::Source&)>& input, uint64_t seed) {
  graph::clean_up(capture);
  graph::merge_slices(capture.graph);
  blank_empty_slices(capture.graph);
  Partition result{.axes = std::make_unique<Axes>()};
  compile::GatheringEvaluator known(
      capture.graph, [&](ValueId value) { return input(capture.source_of(value)); }, seed);
  Solver solver(capture.graph, *result.axes, known);
  Search search(capture, partitioning, solver);
  std::optional<Attempt> attempt = search.run();
  result.is_split = attempt && (partitioning.rows.empty()
                                    ? attempt->rounds.weight_work > 0 &&
                                          beats_one_microbatch(attempt->rounds, partitioning)
                                    : attempt->rounds.is_possible);
  if (attempt && (attempt->rounds.weight_work > 0 || !attempt->is_perfect()))
    result.barriers = describe_barriers(capture, attempt->rounds, result.is_split,
                                        search.first_obstacle(), solver);
  if (search.first_obstacle() != graph::kNoNode)
    result.obstacle = describe_barrier(capture, search.first_obstacle(), solver);
  if (!result.is_split) attempt = search.unsplit();
  const size_t parts =
      result.is_split ? attempt->propagated.rows.axis->parts() : partitioning.replicas;
  result.owners = partitioning.owners;
  if (!result.is_split || result.owners.empty()) {
    result.owners.clear();
    for (size_t part = 0; part < parts; ++part)
      result.owners.push_back(part * partitioning.replicas / parts);
  }
  result.is_gradient = attempt->propagated.is_gradient;
  const LocalGraphs graphs{.capture = capture,
                           .propagated = attempt->propagated,
                           .rounds = attempt->rounds,
                           .axes = *result.axes,
                           .parts = parts};
  add_rounds(result, graphs, partitioning);
  add_callers_work(result, graphs);
  result.collectives = describe_collectives(graphs);
  result.dims = attempt->dims;
  result.has_searched = search.has_searched();
  result.is_random = capture.is_random();
  result.conditions = std::move(attempt->propagated.conditions);
  result.capture = std::move(capture);
  return result;
}

}  // namespace headrace::shard
