#include "headrace/compile/routine.h"

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/compile/kernel_step.h"

namespace headrace::compile {

Sections backward_sections(const graph::Capture& capture) {
  const graph::Graph& graph = capture.graph;
  Section section;
  for (const graph::Term& term : capture.gradients) section.results.push_back(term.ref.value);
  std::set<ValueId> needed(section.results.begin(), section.results.end());
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) {
    const graph::Node& node = graph.nodes[id];
    if (!node.backward) continue;
    bool is_needed = node.has_effect;
    for (const ValueId output : node.outputs()) is_needed |= needed.erase(output) > 0;
    if (!is_needed) continue;
    section.nodes.push_back(id);
    for (const ValueId input : node.inputs()) needed.insert(input);
  }
  std::ranges::reverse(section.nodes);
  section.receives.push_back({.values = {needed.begin(), needed.end()}});
  return {std::move(section)};
}

Sections forward_sections(const graph::Capture& capture, const std::vector<ValueId>& saved) {
  Section section = std::move(partition(capture, {})[0][kForward]);
  std::set<ValueId> results(section.results.begin(), section.results.end());
  for (const ValueId value : saved) {
    const NodeId producer = capture.graph.values[value].producer;
    if (std::ranges::binary_search(section.nodes, producer)) results.insert(value);
  }
  section.results.assign(results.begin(), results.end());
  return {std::move(section)};
}

graph::Tensors run_routine(const Program& program, graph::Tensors inputs, const Context& context) {
  const dispatch::Bypass bypass;
  Frame frame;
  return program.run(kForward, frame, std::move(inputs), context);
}

PassReport report_steps(const Program& program, const graph::Printer& print) {
  PassReport report;
  for (const auto& step : program.steps(kForward)) {
    report.steps.push_back(step->text(print));
    if (dynamic_cast<const KernelStep*>(step.get()) != nullptr) {
      report.kernels.push_back(report.steps.back());
    }
  }
  return report;
}

}  // namespace headrace::compile
