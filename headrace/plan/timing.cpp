#include "headrace/plan/timing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "headrace/compile/fusion.h"
#include "headrace/compile/matmul.h"
#include "headrace/compile/min_cut.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/traits.h"
#include "headrace/plan/operator_measurements.h"

namespace headrace::plan {
namespace {

using graph::Node;
using graph::NodeId;
using graph::ValueId;
using CollectiveKind = schedule::Collective::Kind;

constexpr double kShortestTimed = 30e-6;
// An operator's time is its best, alone on the machine. In a step it shares a CPU's cache and
// memory with the other ranks.
constexpr double kCpuSlowdown = 1.15;

// The shares of a data sheet's rates that good kernels and NCCL reach.
constexpr double kMatmulShare = 0.7;
constexpr double kMemoryShare = 0.8;
constexpr double kLinkShare = 0.75;
constexpr double kAttentionShare = 0.5;  // of a matmul's

// Timing a kernel would take building it, and the cut decides which are built.
struct KernelRates {
  double call_seconds;
  double bytes;         // in a second
  double instructions;  // of one element each
};

KernelRates kernel_rates(c10::Device device, const Rates& rates) {
  if (rates.gpu) return {4e-6, rates.gpu->bytes, rates.gpu->float_flops / 2};
  return device.is_cpu() ? KernelRates{1e-6, 20e9, 40e9} : KernelRates{4e-6, 2e12, 15e12};
}

double kernel_time(const graph::Graph& graph, const compile::KernelPlan& plan, const Rates& all) {
  const KernelRates rates = kernel_rates(graph.type(plan.stored[0].value).device, all);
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

double time_from_rates(const graph::Graph& graph, const Node& node, const Rates& rates) {
  const c10::Device device = graph.type(node.output()).device;
  const Throughput own = rates.gpu ? *rates.gpu : measure_throughput(device);
  double flops = 2 * graph::multiply_adds(graph, node);
  if (node.name().starts_with("aten::_scaled_dot_product"))
    flops /= kAttentionShare * (node.argument("is_causal")->constant.toBool() ? 2 : 1);
  const bool is_half =
      flops > 0 && c10::isReducedFloatingType(node.arguments[0].refs[0].type.dtype);
  return kernel_rates(device, rates).call_seconds +
         std::max(flops / (is_half ? own.half_flops : own.float_flops),
                  graph::bytes_moved(graph, node) / own.bytes);
}

double collective_time(const graph::Graph& graph, const Node& node, const Rates& rates) {
  const auto bytes = static_cast<double>(
      std::max(node.operand(0)->type.extent_bytes(), graph.type(node.results[0]).extent_bytes()));
  if (!dispatch::is_collective(node.op))
    return rates.experts.seconds(CollectiveKind::all_to_all, bytes);
  if (node.name().ends_with("all_reduce"))
    return rates.shards.seconds(CollectiveKind::all_reduce, bytes);
  // The others copy their blocks out of the operand and into the result.
  return rates.shards.seconds(CollectiveKind::all_gather, bytes) +
         memory_time(2 * graph::bytes_moved(graph, node), node.operand(0)->type.device, rates);
}

// A time too short to measure is estimated.
double call_time(const graph::Graph& graph, const Node& node, const Rates& rates) {
  const bool is_for_experts = node.name().starts_with("headrace_experts::");
  if (dispatch::is_collective(node.op) || (is_for_experts && node.has_effect))
    return collective_time(graph, node, rates);
  if (node.outputs().empty()) return kernel_rates(c10::kCPU, rates).call_seconds;
  if (graph.values[node.output()].is_weight_cast) return 0;
  // A GPU's kernel has rules for the sizes of groups, and enforces them fatally.
  const bool needs_groups = node.name() == "aten::_grouped_mm" && !compile::GroupedMatmul::is(node);
  if (rates.gpu || is_for_experts || needs_groups ||
      graph::bytes_moved(graph, node) > static_cast<double>(rates.most_timed_bytes))
    return time_from_rates(graph, node, rates);
  const double estimate = graph::cost_of(graph, node);
  // An embedding's gradient is added to only some rows of its accumulator.
  if (node.has_effect || graph::rejects_zeros(node.op) ||
      node.name() == "aten::embedding_dense_backward")
    return estimate;
  const double time = measure_time(graph, node);
  if (time > kShortestTimed) return time;
  return time == 0 ? estimate : std::min(estimate, kShortestTimed);
}

// A product is timed with its operands in the cache. In a step its weight has left a CPU's cache,
// and so has the float32 sum that a weight's gradient is added to.
double cache_miss_time(const graph::Graph& graph, const Node& node, const std::set<ValueId>& terms,
                       const Rates& rates) {
  if (rates.gpu || graph::multiply_adds(graph, node) == 0) return 0;
  int64_t bytes = 0;
  for (const ValueId input : node.inputs())
    bytes += graph.values[input].depends_on_batch ? 0 : graph.type(input).extent_bytes();
  for (const ValueId output : node.outputs())
    bytes += terms.contains(output)
                 ? 2 * compile::accumulator_type(graph.type(output)).extent_bytes()
                 : 0;
  if (bytes == 0) return 0;
  const c10::Device device = graph.type(node.inputs()[0]).device;
  return device.is_cpu() ? memory_time(static_cast<double>(bytes), device, rates) : 0;
}

}  // namespace

double Peers::seconds(CollectiveKind kind, double bytes) const {
  const double count = ranks;
  return (kind == CollectiveKind::all_reduce ? 2 : 1) *
         ((link.latency * std::ceil(std::log2(count))) +
          (bytes * (count - 1) / count / link.bandwidth));
}

Rates rates_on(const Cluster& cluster, const MeshSizes& mesh) {
  const bool is_timed = cluster.flops == 0;
  // Between ranks that are `stride` apart. A ring leaves a machine by all of its members' links.
  const auto link_of = [&](int stride, int ranks, bool is_ring) {
    Link link = cluster.link;
    if (cluster.machines > 1 && cluster.gpus % (stride * ranks) != 0) {
      const int members = is_ring ? std::max(cluster.gpus / stride, 1) : 1;
      link = {std::min(link.bandwidth, members * cluster.network.bandwidth),
              cluster.network.latency};
    }
    return Link{link.bandwidth * (is_timed ? 1 : kLinkShare), link.latency};
  };
  Rates rates{.overlaps = cluster.kind != "cpu",
              .replicas = {mesh.dp, link_of(mesh.tp, mesh.dp, true)},
              .experts = {mesh.dp, link_of(mesh.tp, mesh.dp, false)},
              .shards = {mesh.tp, link_of(1, mesh.tp, true)}};
  if (rates.overlaps || cluster.machines > 1)
    rates.stages = link_of(mesh.dp * mesh.tp, mesh.pp, false);
  if (!is_timed) {
    rates.gpu = {.half_flops = kMatmulShare * cluster.flops,
                 .float_flops = kMatmulShare * cluster.float32_flops,
                 .bytes = kMemoryShare * cluster.bandwidth};
  }
  return rates;
}

std::vector<double> node_times(const graph::Capture& capture, const Rates& rates) {
  const graph::Graph& graph = capture.graph;
  const std::vector<bool> live = graph::live_nodes(capture);
  std::vector<int> reads(graph.values.size());
  std::array<std::vector<NodeId>, 2> passes;
  for (NodeId id = 0; id < std::ssize(live); ++id) {
    if (!live[id]) continue;
    passes.at(graph.nodes[id].backward ? 1 : 0).push_back(id);
    for (const ValueId input : graph.nodes[id].inputs()) ++reads[input];
  }
  std::set<ValueId> terms;
  for (const graph::Term& term : capture.gradients) {
    ++reads[term.ref.value];
    terms.insert(term.ref.value);
  }
  for (const graph::Output& output : capture.outputs) ++reads[output.ref.value];
  std::vector<double> times(live.size());
  for (const std::vector<NodeId>& nodes : passes) {
    for (const compile::Group& group :
         compile::fuse(graph, nodes, [&](ValueId value) { return reads[value]; })) {
      const Node& first = graph.nodes[group.nodes[0]];
      const double time =
          group.plan ? kernel_time(graph, *group.plan, rates)
                     : call_time(graph, first, rates) + cache_miss_time(graph, first, terms, rates);
      const graph::ValueIds outputs = first.outputs();
      const bool is_on_cpu =
          !rates.gpu && !outputs.empty() && graph.type(outputs[0]).device.is_cpu();
      for (const NodeId id : group.nodes)
        times[id] = (is_on_cpu ? kCpuSlowdown : 1) * time / static_cast<double>(group.nodes.size());
    }
  }
  return times;
}

double memory_time(double bytes, c10::Device device, const Rates& rates) {
  return bytes / kernel_rates(device, rates).bytes;
}

}  // namespace headrace::plan
