#include "headrace/graph/timing.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <mutex>
#include <unordered_map>

#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/cost.h"
#include "headrace/graph/interpreter.h"
#include "headrace/graph/shapes.h"

namespace headrace::graph {
namespace {

constexpr double kShortestTimed = 30e-6;
constexpr double kSecondsPerOperator = 0.05;
constexpr int kTimedRuns = 8;
constexpr size_t kMostRememberedTimes = 65'536;

std::string key_for(const Node& node) {
  Stack arguments;
  for (const Argument& argument : node.arguments) {
    auto ref = argument.refs.begin();
    arguments.push_back(map_tensors(argument.constant, [&](const at::Tensor& tensor) {
      return tensor.is_same(placeholder()) ? dispatch::make_phantom((ref++)->type) : tensor;
    }));
  }
  return key_of(node.op, arguments);
}

// 0 if the operator fails.
double time_on_zeros(const Graph& graph, const Node& node) {
  const dispatch::Bypass bypass;
  const auto zeros = [&](ValueId value) { return dispatch::allocate(graph.type(value)).zero_(); };
  Evaluator values(graph, zeros, 0);
  const dispatch::GeneratorRewind rewind(dispatch::default_generator());
  const c10::Device place = graph.type(node.outputs()[0]).device;
  const c10::impl::VirtualGuardImpl device(place.type());
  const auto now = [&] {
    if (!place.is_cpu()) device.synchronizeStream(device.getStream(place));
    return std::chrono::steady_clock::now();
  };
  double best = std::numeric_limits<double>::infinity();
  try {
    for (const ValueId input : node.inputs()) values.get(input);
    for (int run = 0; run < kTimedRuns && best > kShortestTimed; ++run) {
      const auto start = now();
      run_node(graph, node, values, 0);
      best = std::min(best, std::chrono::duration<double>(now() - start).count());
      if (run * best > kSecondsPerOperator) break;  // never the first, which may set a library up
    }
  } catch (const std::exception&) {
    return 0;
  }
  return best;
}

}  // namespace

double measured_cost(const Graph& graph, const Node& node) {
  static std::mutex mutex;
  static std::unordered_map<std::string, double> remembered;
  if (node.has_effect || node.outputs().empty()) return cost_of(graph, node);
  const std::scoped_lock lock(mutex);  // two timings at once would slow each other
  if (remembered.size() >= kMostRememberedTimes) remembered.clear();
  const auto [entry, is_new] = remembered.try_emplace(key_for(node));
  if (is_new) entry->second = time_on_zeros(graph, node);
  if (entry->second > kShortestTimed) return entry->second;
  const double estimate = cost_of(graph, node);
  return entry->second == 0 ? estimate : std::min(estimate, kShortestTimed);
}

}  // namespace headrace::graph
