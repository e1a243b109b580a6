#include "headrace/plan/graph_planner.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <mutex>
#include <numeric>
#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/compile/decompose.h"
#include "headrace/compile/fusion.h"
#include "headrace/compile/partition.h"
#include "headrace/compile/program.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/cost.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/signature.h"
#include "headrace/graph/traits.h"

namespace headrace::plan {
namespace {

using graph::Node;
using graph::NodeId;
using graph::ValueId;

constexpr double kShortestTimed = 30e-6;
constexpr double kSecondsPerOperator = 0.05;
constexpr int kTimedRuns = 8;
constexpr size_t kMostRememberedTimes = 65'536;

// Timing a kernel would take building it, and the cut decides which are built.
struct KernelRates {
  double call_seconds;
  double bytes;         // in a second
  double instructions;  // of one element each
};
constexpr KernelRates kCoreRates{.call_seconds = 1e-6, .bytes = 20e9, .instructions = 40e9};
constexpr KernelRates kGpuRates{.call_seconds = 4e-6, .bytes = 2e12, .instructions = 15e12};

double kernel_time(const graph::Graph& graph, const compile::KernelPlan& plan) {
  const KernelRates rates =
      graph.type(plan.stored[0].value).device.is_cpu() ? kCoreRates : kGpuRates;
  std::set<ValueId> moved;
  double instructions = 0;
  for (const compile::Launch& launch : plan.launches) {
    for (const compile::Walk& operand : launch.operands) moved.insert(operand.value);
    instructions +=
        static_cast<double>(launch.loop.body.size() * c10::multiply_integers(launch.sizes));
  }
  moved.erase(compile::kPositions);
  double bytes = 0;
  for (const ValueId value : moved)
    bytes += static_cast<double>(compile::bytes_held(graph.type(value)));
  return rates.call_seconds + std::max(bytes / rates.bytes, instructions / rates.instructions);
}

std::string timing_key(const graph::Graph& graph, const Node& node) {
  return concat(graph::key_of(node.op, graph::phantom_arguments(node)),
                graph.type(node.outputs()[0]));
}

// Of the step that will run the node. 0 if that fails.
double time_on_zeros(const graph::Graph& graph, const Node& node) {
  const dispatch::Bypass bypass;
  const auto turn = dispatch::lock_generator();  // another rank may still be tracing
  const dispatch::GeneratorRewind rewind(dispatch::default_generator());
  const std::unique_ptr<compile::Step> step =
      compile::make_step(graph, node, /*is_verbatim=*/false);
  std::vector<int> slots(graph.values.size());
  std::iota(slots.begin(), slots.end(), 0);
  compile::Frame frame(slots.size());
  compile::Arena arena;
  const compile::Context context{.arena = &arena};
  compile::Machine machine(slots, {}, frame, context);
  const c10::Device place = graph.type(node.outputs()[0]).device;
  const c10::impl::VirtualGuardImpl device(place.type());
  const auto now = [&] {
    if (!place.is_cpu()) device.synchronizeStream(device.getStream(place));
    return std::chrono::steady_clock::now();
  };
  double best = std::numeric_limits<double>::infinity();
  try {
    for (const ValueId input : step->reads)
      machine.set(input, dispatch::allocate(graph.type(input)).zero_());
    for (int run = 0; run < kTimedRuns && best > kShortestTimed; ++run) {
      for (const ValueId output : step->writes) machine.take(output);
      const auto start = now();
      machine.run(*step);
      best = std::min(best, std::chrono::duration<double>(now() - start).count());
      if (run * best > kSecondsPerOperator) break;  // never the first, which may set a library up
    }
  } catch (const std::exception&) {
    return 0;
  }
  return best;
}

// Remembered by the operator and its operands' types. A time too short to measure is estimated.
double call_time(const graph::Graph& graph, const Node& node) {
  static std::mutex mutex;
  static std::unordered_map<std::string, double> remembered;
  if (node.has_effect || node.outputs().empty()) return graph::cost_of(graph, node);
  if (graph.values[node.outputs()[0]].is_weight_cast) return 0;
  const std::scoped_lock lock(mutex);  // two timings at once would slow each other
  if (remembered.size() >= kMostRememberedTimes) remembered.clear();
  const auto [entry, is_new] = remembered.try_emplace(timing_key(graph, node));
  // An embedding's gradient is added to only some rows of its accumulator.
  if (is_new && !graph::rejects_zeros(node.op) && node.name() != "aten::embedding_dense_backward")
    entry->second = time_on_zeros(graph, node);
  if (entry->second > kShortestTimed) return entry->second;
  const double estimate = graph::cost_of(graph, node);
  return entry->second == 0 ? estimate : std::min(estimate, kShortestTimed);
}

}  // namespace

std::vector<double> node_times(const graph::Capture& capture) {
  const graph::Graph& graph = capture.graph;
  const std::vector<bool> live = graph::live_nodes(capture);
  std::vector<int> reads(graph.values.size());
  std::array<std::vector<NodeId>, 2> passes;
  for (NodeId id = 0; id < std::ssize(live); ++id) {
    if (!live[id]) continue;
    passes.at(graph.nodes[id].backward ? 1 : 0).push_back(id);
    for (const ValueId input : graph.nodes[id].inputs()) ++reads[input];
  }
  for (const graph::Term& term : capture.gradients) ++reads[term.ref.value];
  for (const graph::Output& output : capture.outputs) ++reads[output.ref.value];
  std::vector<double> times(live.size());
  for (const std::vector<NodeId>& nodes : passes) {
    for (const compile::Group& group :
         compile::fuse(graph, nodes, [&](ValueId value) { return reads[value]; })) {
      const double time = group.plan ? kernel_time(graph, *group.plan)
                                     : call_time(graph, graph.nodes[group.nodes[0]]);
      for (const NodeId id : group.nodes)
        times[id] = time / static_cast<double>(group.nodes.size());
    }
  }
  return times;
}

namespace {

using compile::Section;
using compile::Sections;

// The stages as `Variant` will compile them, for the bytes that they hold.
std::vector<Sections> as_compiled(graph::Capture capture, const graph::Cut& cut) {
  compile::decompose(capture.graph);
  return compile::partition_with_min_cut(capture, cut);
}

std::vector<std::string> parameters_of(const graph::Capture& capture, const Sections& sections) {
  std::vector<std::string> names;
  std::set<graph::ValueId> seen;
  for (const Section& section : sections) {
    for (const graph::NodeId id : section.nodes) {
      if (!capture.graph.nodes[id].is_forward()) continue;
      for (const graph::ValueId input : capture.graph.nodes[id].inputs()) {
        if (capture.graph.producer(input) != nullptr || !seen.insert(input).second) continue;
        const graph::Source& source = capture.source_of(input);
        if (source.is_parameter && source.kind == graph::Source::Kind::state)
          names.push_back(source.name);
      }
    }
  }
  return names;
}

class GraphCosts {
 public:
  explicit GraphCosts(const graph::Capture& capture)
      : capture_(capture), times_(node_times(capture)) {}

  Outline outline(const graph::Cut& cut, bool with_messages = true) {
    Outline outline{.costs = {.latency = graph::kMessageLatency}};
    const std::vector<Sections> compiled = as_compiled(capture_, cut);
    // The times leave out what is computed again, since that stays inside kernels.
    for (const Sections& sections : compile::partition(capture_, cut)) {
      // A capture for evaluation has no backward pass, but the plan must suit training too.
      const auto time = [&](size_t pass) {
        return time_of(sections[capture_.gradients.empty() ? 0 : pass], with_messages);
      };
      const Sections& held = compiled[outline.stages.size()];
      const int64_t saved = held[compile::kForward].held_bytes;
      const auto kept = static_cast<double>(held[compile::kInputGradient].held_bytes);
      const double memory = std::max(static_cast<double>(saved), kept);
      outline.costs.stages.push_back({.forward = time(compile::kForward),
                                      .input_gradient = time(compile::kInputGradient),
                                      .weight_gradient = time(compile::kWeightGradient),
                                      .memory = memory,
                                      .kept_for_w = kept < memory ? kept / memory : 1});
      outline.stages.push_back(
          {.parameters = parameters_of(capture_, sections), .saved_bytes = saved});
    }
    return outline;
  }

  schedule::Layers layers() {
    std::vector<size_t> everywhere(graph::count_layers(capture_) - 1);
    std::iota(everywhere.begin(), everywhere.end(), 1);
    return {
        .costs = outline(graph::cut_at_layers(capture_, everywhere), /*with_messages=*/false).costs,
        .cut_costs = graph::crossing_costs(capture_)};
  }

 private:
  double time_of(const Section& section, bool with_messages) {
    const graph::Graph& graph = capture_.graph;
    double time = 0;
    for (const graph::NodeId id : section.nodes) time += times_[id];
    for (const compile::Edge& edge : section.receives) {
      for (const graph::ValueId value : edge.values)
        time += with_messages ? graph::transfer_cost(graph.type(value)) : 0;
    }
    return time;
  }

  const graph::Capture& capture_;
  std::vector<double> times_;  // by node
};

}  // namespace

GraphPlan plan_graph(const graph::Capture& capture, const Constraints& constraints) {
  GraphCosts costs(capture);
  graph::Cut given = constraints.split.empty()
                         ? graph::cut_at_markers(capture)
                         : graph::cut_at_submodules(capture, constraints.split);
  if (given.stages > 1 || !constraints.split.empty()) {
    Plan plan = plan_given_cut(costs.outline(given), constraints);
    return {.cut = std::move(given), .plan = std::move(plan)};
  }
  ChosenCut chosen = choose_cut(
      costs.layers(),
      [&](const std::vector<size_t>& cuts) {
        return costs.outline(graph::cut_at_layers(capture, cuts));
      },
      {.layer = "layer with parameters", .to_get_more = "mark the cuts with pipe_split()"},
      constraints);
  return {.cut = graph::cut_at_layers(capture, chosen.cuts), .plan = std::move(chosen.plan)};
}

}  // namespace headrace::plan
