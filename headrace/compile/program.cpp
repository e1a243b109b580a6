#include "headrace/compile/program.h"

#include <ATen/Parallel.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/compile/accumulation.h"
#include "headrace/compile/attention.h"
#include "headrace/compile/collectives.h"
#include "headrace/compile/kernel_step.h"
#include "headrace/compile/matmul.h"
#include "headrace/compile/operator_step.h"
#include "headrace/compile/replay.h"
#include "headrace/compile/resampling.h"
#include "headrace/compile/weight_casts.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::compile {
namespace {

using Steps = std::vector<std::unique_ptr<Step>>;
using ReadCounts = ska::flat_hash_map<ValueId, int>;

std::vector<ValueId> values_of(const std::vector<Edge>& edges) {
  std::vector<ValueId> values;
  for (const Edge& edge : edges)
    values.insert(values.end(), edge.values.begin(), edge.values.end());
  return values;
}

ReadCounts count_reads(const graph::Graph& graph, const Sections& sections) {
  ReadCounts counts;
  for (const Section& section : sections) {
    for (const NodeId id : section.nodes) {
      for (const ValueId input : graph.nodes[id].inputs()) ++counts[input];
    }
    for (const graph::Term& term : section.terms) ++counts[term.ref.value];
    for (const ValueId sent : values_of(section.sends)) ++counts[sent];
    for (const ValueId result : section.results) ++counts[result];
  }
  return counts;
}

// Turns one section into steps. Each term is accumulated as soon as its value exists.
class Lowering {
 public:
  /// Makes no kernels if `kernels` is null.
  Lowering(const graph::Capture& capture, const ReadCounts& reads,
           std::vector<KernelStep*>* kernels, bool is_verbatim)
      : capture_(capture),
        graph_(capture.graph),
        reads_(reads),
        kernels_(kernels),
        is_verbatim_(is_verbatim) {}

  Steps run(const Section& section, std::vector<Group> groups) && {
    for (const graph::Term& term : section.terms) terms_.emplace(term.ref.value, &term);
    if (kernels_ == nullptr) {
      for (const NodeId id : section.nodes) add_call(graph_.nodes[id]);
    } else {
      for (Group& group : groups) add_group(std::move(group));
    }
    for (const auto& [value, term] : terms_) steps_.push_back(make_accumulation(capture_, *term));
    return overlap_collectives(std::move(steps_));
  }

 private:
  void add(std::unique_ptr<Step> step) {
    const Step& added = *steps_.emplace_back(std::move(step));
    for (const ValueId value : added.writes) {
      while (const auto term = terms_.extract(value)) {
        steps_.push_back(make_accumulation(capture_, *term.mapped()));
      }
    }
  }

  void add_call(const graph::Node& node) {
    const auto term = node.results.size() == 1 ? terms_.find(node.results[0]) : terms_.end();
    if (!is_verbatim_ && term != terms_.end() && reads_.at(term->first) == 1) {
      if (std::unique_ptr<Step> step = make_direct_accumulation(capture_, *term->second)) {
        terms_.erase(term);
        add(std::move(step));
        return;
      }
    }
    std::unique_ptr<Step> collective = make_collective(graph_, node);
    std::unique_ptr<Step> step =
        collective ? std::move(collective) : make_step(graph_, node, is_verbatim_);
    step->is_collective = dispatch::is_collective(node.op);
    add(std::move(step));
  }

  void add_group(Group group) {
    if (!group.plan) {
      add_call(graph_.nodes[group.nodes[0]]);
      return;
    }
    auto kernel =
        std::make_unique<KernelStep>(graph_, std::move(group.nodes), std::move(*group.plan));
    kernels_->push_back(kernel.get());
    add(std::move(kernel));
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  const ReadCounts& reads_;
  std::vector<KernelStep*>* kernels_;
  bool is_verbatim_;
  std::multimap<ValueId, const graph::Term*> terms_;
  Steps steps_;
};

}  // namespace

std::unique_ptr<Step> make_step(const graph::Graph& graph, const graph::Node& node,
                                bool is_verbatim) {
  if (std::unique_ptr<Step> matmul = make_matmul(graph, node, is_verbatim)) return matmul;
  if (node.name() == "aten::_to_copy" && graph.values[node.results[0]].is_weight_cast)
    return make_weight_cast(graph, node);
  for (const auto make : {make_attention, make_resampling}) {
    if (std::unique_ptr<Step> step = is_verbatim ? nullptr : make(graph, node)) return step;
  }
  return std::make_unique<OperatorStep>(graph, node);
}

struct Program::Fused {
  ReadCounts reads;
  std::array<std::vector<Group>, 3> groups;  // by pass
};

Program::Program(const graph::Capture& capture, Sections sections, Fused fused,
                 std::vector<KernelStep*>* kernels, bool is_verbatim)
    : graph_(&capture.graph), sections_(std::move(sections)) {
  for (size_t i = 0; i < passes_.size(); ++i) {
    const Section& section = sections_[i];
    Pass& pass = passes_[i];
    for (const size_t source : section.sources)
      pass.inputs.push_back(capture.sources[source].value);
    std::ranges::copy(values_of(section.receives), std::back_inserter(pass.inputs));
    pass.steps = Lowering(capture, fused.reads, kernels, is_verbatim)
                     .run(section, std::move(fused.groups[i]));
    pass.outputs = values_of(section.sends);
    std::ranges::copy(section.results, std::back_inserter(pass.outputs));
  }
  gather_for_each_step(capture);
  assign_slots(capture.graph.values.size());
  record_lifetimes();
}

// A cast of such a weight is gathered in its own precision, unless it leaves the stage.
void Program::gather_for_each_step(const graph::Capture& capture) {
  std::unordered_map<ValueId, GatheredWeight> weights;
  for (size_t i = 0; i < capture.sources.size(); ++i) {
    const ValueId value = capture.sources[i].value;
    if (capture.sources[i].is_gathered) weights[value] = {value, i, graph_->type(value)};
  }
  if (weights.empty()) return;
  const auto is_folded = [&](const Pass& pass, const Step& step) {
    const ValueId cast = step.writes.size() == 1 ? step.writes[0] : graph::kBlank;
    if (cast == graph::kBlank || !graph_->values[cast].is_weight_cast ||
        std::ranges::count(pass.outputs, cast) > 0)
      return false;
    const graph::Ref& from = *graph_->producer(cast)->operand(0);
    if (!weights.contains(from.value)) return false;
    const size_t source = weights.at(from.value).source;
    weights[cast] = {cast, source, graph_->type(cast), from.type};
    return true;
  };
  for (Pass& pass : passes_) {
    for (std::unique_ptr<Step>& step : std::exchange(pass.steps, {})) {
      if (is_folded(pass, *step)) continue;
      for (const ValueId value : std::set(step->reads.begin(), step->reads.end())) {
        if (weights.contains(value)) step->gathered.push_back(weights.at(value));
      }
      pass.steps.push_back(std::move(step));
    }
  }
}

void Program::record_lifetimes() {
  LifetimeRecorder recorder(*graph_);
  for (size_t i = 0; i < passes_.size(); ++i) {
    recorder.begin_pass(values_of(sections_[i].receives));
    for (const auto& step : passes_[i].steps) recorder.run(*step);
    recorder.end_pass(values_of(sections_[i].sends), sections_[i].results, passes_[i].frees);
  }
  lifetimes_ = std::move(recorder).finish();
}

void Program::measure_workspaces(
    c10::function_ref<int64_t(const graph::Graph&, const graph::Node&, int64_t)> measure) {
  for (const Pass& pass : passes_) {
    for (const std::unique_ptr<Step>& step : pass.steps) {
      if (step->workspace_of == nullptr) continue;
      step->workspace_bytes = measure(*graph_, *step->workspace_of, step->workspace_bytes);
      lifetimes_.buffers[step->workspace_buffer].bytes = step->workspace_bytes;
    }
  }
}

// Going backwards, the first mention of a value is its last use.
void Program::assign_slots(size_t values) {
  slots_.assign(values, -1);
  const auto mention = [&](std::span<const ValueId> mentioned, graph::ValueIds& frees) {
    for (const ValueId value : mentioned) {
      if (slots_[value] >= 0) continue;
      slots_[value] = static_cast<int>(frame_size_++);
      frees.push_back(value);
    }
  };
  for (Pass& pass : std::views::reverse(passes_)) {
    mention(pass.outputs, pass.frees);
    for (const auto& step : std::views::reverse(pass.steps)) {
      mention(step->writes, step->frees);
      mention(step->reads, step->frees);
    }
    mention(pass.inputs, pass.frees);
  }
}

std::vector<Program> Program::compile(const graph::Capture& capture, std::vector<Sections> stages,
                                      bool is_verbatim, bool can_run) {
  std::vector<KernelStep*> kernels;
  std::vector<KernelStep*>* const wanted = is_verbatim ? nullptr : &kernels;
  std::vector<Program> programs;
  programs.reserve(stages.size());
  std::vector<Fused> fused(stages.size());
  at::parallel_for(0, std::ssize(stages), 1, [&](int64_t begin, int64_t end) {
    for (int64_t stage = begin; stage < end; ++stage) {
      const ReadCounts& reads = fused[stage].reads = count_reads(capture.graph, stages[stage]);
      const auto count = [&](ValueId value) {
        return reads.count(value) > 0 ? reads.at(value) : 0;
      };
      for (size_t pass = 0; pass < stages[stage].size() && !is_verbatim; ++pass)
        fused[stage].groups.at(pass) = fuse(capture.graph, stages[stage][pass].nodes, count);
    }
  });
  for (size_t stage = 0; stage < stages.size(); ++stage)
    programs.push_back(
        {capture, std::move(stages[stage]), std::move(fused[stage]), wanted, is_verbatim});
  if (can_run) KernelStep::link(kernels);
  return programs;
}

graph::Tensors Program::run(size_t pass, Frame& frame, graph::Tensors inputs,
                            const Context& context) const {
  const Pass& code = passes_[pass];
  frame.resize(frame_size_);
  Machine machine(slots_, lifetimes_.buffer_of, frame, context);
  for (size_t i = 0; i < inputs.size(); ++i) machine.set(code.inputs[i], std::move(inputs[i]));
  try {
    if (context.replay != nullptr) {
      context.replay->run(*graph_, code.steps, machine);
    } else {
      for (const auto& step : code.steps) machine.run(*step);
    }
  } catch (...) {
    machine.await();  // since the other ranks do
    throw;
  }
  graph::Tensors outputs;
  outputs.reserve(code.outputs.size());
  for (const ValueId value : code.outputs)
    outputs.push_back(context.replay != nullptr ? dispatch::snapshot(machine.get(value))
                                                : machine.get(value));
  for (const ValueId value : code.frees) machine.take(value);
  return outputs;
}

std::string Program::text(const graph::Printer& print) const {
  constexpr std::array kTitles{"F:\n", "I:\n", "W:\n"};
  std::string text;
  for (size_t i = 0; i < passes_.size(); ++i) {
    text += kTitles.at(i);
    for (const Edge& edge : sections_[i].receives) {
      text += concat("  ", print.values(edge.values), " = receive from ", edge.stage, '\n');
    }
    for (const auto& step : passes_[i].steps) text += concat("  ", step->text(print), '\n');
    for (const Edge& edge : sections_[i].sends) {
      text += concat("  send ", print.values(edge.values), " to ", edge.stage, '\n');
    }
  }
  return text;
}

}  // namespace headrace::compile
