#include "headrace/pipeline/compiled/variant.h"

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/comm/streams.h"
#include "headrace/compile/decompose.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/passes.h"
#include "headrace/plan/operator_measurements.h"
#include "headrace/runtime/experts.h"

namespace headrace::pipeline {
namespace {

void retarget_type(graph::TensorType& type, c10::Device from, c10::Device to) {
  if (type.device == from) type.device = to;
}

void retarget_argument(graph::Argument& argument, c10::Device from, c10::Device to) {
  for (graph::Ref& ref : argument.refs) retarget_type(ref.type, from, to);
  if (!argument.constant.isDevice()) return;
  const c10::Device named = argument.constant.toDevice();
  if (named == from || named == c10::Device(from.type())) argument.constant = to;
}

std::map<const graph::Source*, int> first_stages(const graph::Capture& capture,
                                                 const graph::Cut& cut) {
  const graph::Graph& graph = capture.graph;
  const std::vector<int> stages = graph::assign_stages(capture, cut);
  std::map<const graph::Source*, int> first;
  const auto note = [&](const graph::Source& source, graph::NodeId node) {
    if (source.kind == graph::Source::Kind::state && node != graph::kNoNode) {
      first.try_emplace(&source, stages[node]);
    }
  };
  for (graph::NodeId node = 0; node < std::ssize(graph.nodes); ++node) {
    for (const graph::ValueId input : graph.nodes[node].inputs()) {
      if (graph.producer(input) == nullptr) note(capture.source_of(input), node);
    }
  }
  for (const graph::Update& update : capture.updates) {
    note(capture.sources[update.source], graph.values[update.ref.value].producer);
  }
  return first;
}

// With its final dot.
std::string owner_of(const graph::Source& source) {
  return source.name.substr(0, source.name.rfind('.') + 1);
}

}  // namespace

void check_on_one_device(const graph::Capture& capture, c10::Device device) {
  for (const graph::Value& value : capture.graph.values) {
    if (value.type.device == device || value.type.device.is_cpu()) continue;
    fail<CaptureError>("Headrace cannot capture this model: it names the device of a tensor, ",
                       value.type, ", or reads one there that is not its own. Take each device ",
                       "from an argument or a weight, and register such a tensor as a buffer.");
  }
}

void retarget(graph::Capture& capture, c10::Device from, c10::Device to) {
  for (graph::Value& value : capture.graph.values) retarget_type(value.type, from, to);
  for (graph::Node& node : capture.graph.nodes) {
    for (graph::Argument& argument : node.arguments) retarget_argument(argument, from, to);
  }
  for (graph::Term& term : capture.gradients) retarget_type(term.ref.type, from, to);
}

void retarget(compile::Sections& sections, c10::Device from, c10::Device to) {
  for (compile::Section& section : sections) {
    for (graph::Term& term : section.terms) retarget_type(term.ref.type, from, to);
  }
}

std::map<std::string, int> home_stages(const graph::Capture& capture, const graph::Cut& cut) {
  const std::map<const graph::Source*, int> first = first_stages(capture, cut);
  std::map<std::string, int> by_module;
  for (const auto& [source, stage] : first) {
    if (source->is_parameter) by_module.try_emplace(owner_of(*source), stage);
  }
  by_module.erase("");  // the model's own may be for any of its stages
  std::map<std::string, int> homes;
  for (const auto& [source, stage] : first) {
    const auto module = source->is_parameter ? by_module.end() : by_module.find(owner_of(*source));
    homes[source->name] = module != by_module.end() ? module->second : stage;
  }
  return homes;
}

namespace {

std::vector<int> stages_of(const std::vector<compile::Edge>& edges) {
  std::vector<int> stages;
  stages.reserve(edges.size());
  for (const compile::Edge& edge : edges) stages.push_back(edge.stage);
  return stages;
}

std::vector<Variant::Use> uses_in(const graph::Capture& capture, const std::vector<size_t>& experts,
                                  const std::vector<std::unique_ptr<compile::Step>>& steps) {
  std::vector<Variant::Use> uses;
  int collectives = 0;
  for (const auto& step : steps) {
    for (const compile::GatheredWeight& weight : step->gathered)
      uses.push_back({capture.sources[weight.source].index, weight.type.dtype, collectives});
    if (step->term && capture.sources[*step->term].kind == graph::Source::Kind::state &&
        std::ranges::count(experts, *step->term) == 0)
      uses.push_back(
          {.entry = capture.sources[*step->term].index, .collectives_before = collectives});
    const graph::Node* node =
        step->writes.empty() ? nullptr : capture.graph.producer(step->writes[0]);
    if (step->is_collective || (node != nullptr && runtime::exchanges_tokens(node->op)))
      ++collectives;
  }
  return uses;
}

const graph::TensorType& sent_type(const graph::Graph& graph, graph::ValueId value) {
  if (!runtime::stays_with_experts(graph, value)) return graph.type(value);
  fail<ArgumentError>("Pipeline: a stage begins within a layer's experts, which are sharded over ",
                      "the replicas. Pass split with the names of whole layers.");
}

uint64_t next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

Variant::Variant(graph::Capture capture, const graph::Cut& cut, Options options)
    : compile::Variant(std::move(capture)), options_(std::move(options)), serial_(next_serial()) {
  if (!options_.is_verbatim) compile::decompose(capture_.graph);
  std::vector<compile::Sections> stages =
      options_.is_verbatim ? compile::partition(capture_, cut)
                           : compile::partition_with_min_cut(capture_, cut, options_.budgets);
  for (compile::Program& program : compile_stages(std::move(stages))) {
    if (options_.can_run && dumping(Dump::graph)) {
      dump(concat("stage ", stages_.size()), program.text(graph::Printer(capture_)));
    }
    program.measure_workspaces(plan::measure_workspace);
    Stage& stage = stages_.emplace_back(Stage{.program = std::move(program)});
    for (size_t pass = 0; pass < stage.senders.size(); ++pass) {
      stage.senders[pass] = stages_of(stage.program.section(pass).receives);
      stage.receivers[pass] = stages_of(stage.program.section(pass).sends);
      for (const compile::Edge& edge : stage.program.section(pass).sends) {
        std::vector<graph::TensorType>& types = stage.sent_types[edge.stage];
        for (const graph::ValueId value : edge.values)
          types.push_back(sent_type(capture_.graph, value));
      }
      for (const graph::NodeId id : stage.program.section(pass).nodes) {
        const graph::Node& node = capture_.graph.nodes[id];
        if (dispatch::is_collective(node.op) || runtime::exchanges_tokens(node.op))
          stage.collectives[pass].push_back(&node);
      }
      stage.uses[pass] = uses_in(capture_, options_.experts, stage.program.steps(pass));
    }
  }
}

std::vector<compile::Program> Variant::compile_stages(std::vector<compile::Sections> stages) {
  // Of another process's stages it needs only the edges, the sources and the results.
  for (size_t stage = 0; stage < options_.devices.is_remote.size(); ++stage) {
    for (compile::Section& section : stages[stage]) {
      if (!options_.devices.is_remote[stage]) continue;
      section.nodes.clear();
      section.terms.clear();
    }
  }
  const c10::Device from = options_.devices.captured;
  if (std::ranges::all_of(options_.devices.by_stage,
                          [&](c10::Device each) { return each == from; })) {
    return compile::Program::compile(capture_, std::move(stages), options_.is_verbatim,
                                     options_.can_run);
  }
  std::unordered_map<c10::Device, const graph::Capture*> captures{{from, &capture_}};
  std::vector<compile::Program> programs;
  for (compile::Sections& sections : stages) {
    const c10::Device to = options_.devices.by_stage[programs.size()];
    if (!captures.contains(to)) {
      retarget(retargeted_.emplace_back(capture_), from, to);
      captures[to] = &retargeted_.back();
    }
    retarget(sections, from, to);
    programs.push_back(std::move(
        compile::Program::compile(*captures[to], {std::move(sections)}, options_.is_verbatim)[0]));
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
    variant = std::make_unique<const Variant>(std::move(capture), cut, options_);
  }
  return *variant;
}

}  // namespace headrace::pipeline
