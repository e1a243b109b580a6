#include "headrace/pipeline/compiled/variant.h"

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/comm/streams.h"
#include "headrace/compile/decompose.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/passes.h"

namespace headrace::pipeline {
namespace {

std::vector<int> stages_of(const std::vector<compile::Edge>& edges) {
  std::vector<int> stages;
  stages.reserve(edges.size());
  for (const compile::Edge& edge : edges) stages.push_back(edge.stage);
  return stages;
}

uint64_t next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

Variant::Variant(graph::Capture capture, const graph::Cut& cut, StageDevices devices,
                 bool is_verbatim)
    : compile::Variant(std::move(capture)),
      devices_(std::move(devices)),
      is_verbatim_(is_verbatim),
      serial_(next_serial()) {
  if (!is_verbatim) compile::decompose(capture_.graph);
  std::vector<compile::Sections> stages = is_verbatim
                                              ? compile::partition(capture_, cut)
                                              : compile::partition_with_min_cut(capture_, cut);
  for (compile::Program& program : compile_stages(std::move(stages))) {
    if (dumping(Dump::graph)) {
      dump(concat("stage ", stages_.size()), program.text(graph::Printer(capture_)));
    }
    Stage& stage = stages_.emplace_back(Stage{.program = std::move(program)});
    for (size_t pass = 0; pass < stage.senders.size(); ++pass) {
      stage.senders[pass] = stages_of(stage.program.section(pass).receives);
      stage.receivers[pass] = stages_of(stage.program.section(pass).sends);
      for (const compile::Edge& edge : stage.program.section(pass).sends) {
        std::vector<graph::TensorType>& types = stage.sent_types[edge.stage];
        for (const graph::ValueId value : edge.values) types.push_back(capture_.graph.type(value));
      }
      for (const graph::NodeId id : stage.program.section(pass).nodes) {
        const graph::Node& node = capture_.graph.nodes[id];
        if (dispatch::is_collective(node.op)) stage.collectives[pass].push_back(&node);
      }
    }
  }
}

std::vector<compile::Program> Variant::compile_stages(std::vector<compile::Sections> stages) {
  // Of another process's stages it needs only the edges, the sources and the results.
  for (size_t stage = 0; stage < devices_.is_remote.size(); ++stage) {
    for (compile::Section& section : stages[stage]) {
      if (!devices_.is_remote[stage]) continue;
      section.nodes.clear();
      section.terms.clear();
    }
  }
  const c10::Device from = devices_.captured;
  if (std::ranges::all_of(devices_.by_stage, [&](c10::Device each) { return each == from; })) {
    return compile::Program::compile(capture_, std::move(stages), is_verbatim_);
  }
  std::unordered_map<c10::Device, const graph::Capture*> captures{{from, &capture_}};
  std::vector<compile::Program> programs;
  for (compile::Sections& sections : stages) {
    const c10::Device to = devices_.by_stage[programs.size()];
    if (!captures.contains(to)) {
      retarget(retargeted_.emplace_back(capture_), from, to);
      captures[to] = &retargeted_.back();
    }
    retarget(sections, from, to);
    programs.push_back(std::move(
        compile::Program::compile(*captures[to], {std::move(sections)}, is_verbatim_)[0]));
  }
  return programs;
}

const std::string& Variant::checksum() const {
  if (checksum_.empty()) {
    graph::Capture anywhere = capture_;
    for (const c10::Device device : comm::accelerators()) retarget(anywhere, device, c10::kCPU);
    const graph::Printer print(anywhere);
    std::string text;
    for (const graph::Node& node : anywhere.graph.nodes) text += print.node(node);
    for (const graph::Term& term : anywhere.gradients) text += print.term(term);
    checksum_ = std::to_string(std::hash<std::string>()(text));
  }
  return checksum_;
}

const Variant& Variant::without(const std::vector<bool>& unused, const graph::Cut& cut) const {
  if (std::ranges::count(unused, true) == 0) return *this;
  std::unique_ptr<const Variant>& variant = narrowed_[unused];
  if (!variant) {
    graph::Capture capture = capture_;
    graph::drop_cotangents(capture, unused);
    variant = std::make_unique<const Variant>(std::move(capture), cut, devices_, is_verbatim_);
  }
  return *variant;
}

}  // namespace headrace::pipeline
