#include "headrace/compile/node_times.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <mutex>
#include <numeric>
#include <set>
#include <unordered_map>

#include "headrace/compile/fusion.h"
#include "headrace/compile/program.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/cost.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/signature.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

using graph::Node;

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

double kernel_time(const graph::Graph& graph, const KernelPlan& plan) {
  const KernelRates rates =
      graph.type(plan.stored[0].value).device.is_cpu() ? kCoreRates : kGpuRates;
  std::set<ValueId> moved;
  double instructions = 0;
  for (const Launch& launch : plan.launches) {
    for (const Walk& operand : launch.operands) moved.insert(operand.value);
    instructions +=
        static_cast<double>(launch.loop.body.size() * c10::multiply_integers(launch.sizes));
  }
  moved.erase(kPositions);
  double bytes = 0;
  for (const ValueId value : moved) bytes += static_cast<double>(bytes_held(graph.type(value)));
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
  const std::unique_ptr<Step> step = make_step(graph, node, /*is_verbatim=*/false);
  std::vector<int> slots(graph.values.size());
  std::iota(slots.begin(), slots.end(), 0);
  Frame frame(slots.size());
  Arena arena;
  const Context context{.arena = &arena};
  Machine machine(slots, {}, frame, context);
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
    for (const Group& group : fuse(graph, nodes, [&](ValueId value) { return reads[value]; })) {
      const double time = group.plan ? kernel_time(graph, *group.plan)
                                     : call_time(graph, graph.nodes[group.nodes[0]]);
      for (const NodeId id : group.nodes)
        times[id] = time / static_cast<double>(group.nodes.size());
    }
  }
  return times;
}

}  // namespace headrace::compile
