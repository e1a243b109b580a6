// The whole forward pass is recorded, and then autograd runs between one stage's seams only.
#include "headrace/graph/stage_capture.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "headrace/base/text.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/tape.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/seams.h"

namespace headrace::graph {
namespace {

// A buffer that the model replaces is copied after the forward pass.
bool stage_computes(const Graph& graph, const StageSpan& nodes, ValueId value) {
  const NodeId node = graph.values[value].producer;
  if (node == kNoNode) return nodes.begin == 0;
  if (std::cmp_less(node, nodes.backward)) return nodes.has(node);
  return stage_computes(graph, nodes, graph.nodes[node].inputs().back());
}

void drop_other_stages_effects(Capture& capture, const StageExtent& stage) {
  std::erase_if(capture.updates, [&](const Update& update) {
    return capture.sources[update.source].kind == Source::Kind::argument ||
           !stage_computes(capture.graph, stage.nodes, update.ref.value);
  });
  size_t index = 0;
  for (Guard& guard : std::exchange(capture.guards, {})) {
    if (stage.guards.has(index++)) capture.guards.push_back(std::move(guard));
  }
  capture.statistics.clear();
  capture.marks.clear();
  capture.kept.clear();
}

// Where an input lies in the buffer that the stage's nodes read.
struct InputPlace {
  TensorType view;
  ValueId argument = kBlank;
};

void add_write(Graph& graph, const char* name, Ref target, ValueId result,
               std::vector<Argument> others) {
  others.insert(others.begin(),
                {.constant = placeholder(), .refs = {std::move(target)}, .updates = {result}});
  graph.add_node({.op = find_operator(name), .arguments = std::move(others), .results = {kBlank}});
}

// Makes `buffer` from the inputs that are views of it, and says whether they fill it.
bool assemble_buffer(Graph& graph, ValueId buffer, const std::vector<InputPlace>& places) {
  const TensorType type = graph.type(buffer);
  const bool is_filled =
      std::ranges::any_of(places, [&](const InputPlace& each) { return each.view.covers(type); });
  ValueId contents = kBlank;
  if (!is_filled) {
    contents = graph.add_value(type);
    add_write(graph, "aten::zero_", {.type = type}, contents, {});
  }
  for (const InputPlace& place : places) {
    Ref target{.value = contents, .type = place.view};
    Ref source = graph.ref(place.argument);
    for (int64_t d = 0; d < target.type.dim(); ++d) {
      if (target.type.strides[d] != 0 || target.type.sizes[d] == 0) continue;
      target.type.sizes[d] = source.type.sizes[d] = 1;  // an expanded dimension
    }
    contents = &place == &places.back() ? buffer : graph.add_value(type);
    add_write(graph, "aten::copy_", std::move(target), contents,
              {Argument::of(std::move(source)), {.constant = false}});
  }
  return is_filled;
}

void check_writes(const Node& node, const std::set<ValueId>& partial) {
  for (const Argument& argument : node.arguments) {
    const auto is_partial = [&](const Ref& ref) { return partial.contains(ref.value); };
    if (argument.updates.empty() || std::ranges::none_of(argument.refs, is_partial)) continue;
    fail<CaptureError>(node.name(), " writes to an input that is part of a larger tensor. Call ",
                       "clone() on that part before the split.");
  }
}

void keep_stage_nodes(Capture& capture, const StageExtent& stage) {
  Graph& graph = capture.graph;
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (Value& value : graph.values) value.producer = kNoNode;
  std::map<ValueId, std::vector<InputPlace>> buffers;
  for (const Source& source : capture.sources) {
    if (source.kind != Source::Kind::argument || source.index < stage.model_arguments) continue;
    const Ref& input = stage.inputs[source.index - stage.model_arguments];
    buffers[input.value].push_back({.view = input.type, .argument = source.value});
  }
  std::set<ValueId> partial;
  for (const auto& [buffer, places] : buffers) {
    if (!assemble_buffer(graph, buffer, places)) partial.insert(buffer);
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!stage.nodes.has(i)) continue;
    check_writes(nodes[i], partial);
    graph.add_node(std::move(nodes[i]));
  }
}

// For each value, whether the stage reads, updates or differentiates it.
std::vector<bool> values_in_use(const Capture& capture) {
  const Graph& graph = capture.graph;
  std::vector<ValueId> roots;
  const std::vector<bool> live = live_nodes(capture);
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i]) std::ranges::copy(graph.nodes[i].inputs(), std::back_inserter(roots));
  }
  for (const Guard& guard : capture.guards) roots.push_back(guard.ref.value);
  for (const Output& output : capture.outputs) roots.push_back(output.ref.value);
  for (const Update& update : capture.updates)
    roots.push_back(capture.sources[update.source].value);
  for (const Term& term : capture.gradients) {
    roots.insert(roots.end(), {term.ref.value, capture.sources[term.source].value});
  }
  return graph.ancestors(roots);
}

// The rest may then change between the stage's forward and backward pass.
void keep_stage_sources(Capture& capture, size_t model_arguments) {
  std::vector<bool> unmet = values_in_use(capture);
  std::map<size_t, size_t> moved;
  size_t next = 0;
  for (Source& source : std::exchange(capture.sources, {})) {
    const size_t index = next++;
    const bool is_argument = source.kind == Source::Kind::argument;
    if (!unmet[source.value] || (is_argument && source.index < model_arguments)) continue;
    if (is_argument) source.index -= model_arguments;
    unmet[source.value] = false;
    moved[index] = capture.sources.size();
    capture.sources.push_back(std::move(source));
  }
  for (const Node& node : capture.graph.nodes) {
    for (const ValueId output : node.outputs()) unmet[output] = false;
  }
  const auto is_lost = [&](const Term& term) { return !moved.contains(term.source); };
  if (std::ranges::count(unmet, true) > 0 || std::ranges::any_of(capture.gradients, is_lost)) {
    fail<CaptureError>("it needs more of an earlier stage than the tensors that its operators ",
                       "read, as when a custom autograd function or a checkpoint spans the split.");
  }
  for (Update& update : capture.updates) update.source = moved.at(update.source);
  for (Term& term : capture.gradients) term.source = moved.at(term.source);
}

}  // namespace

void isolate_stage(Capture& capture, const StageExtent& stage) {
  drop_other_stages_effects(capture, stage);
  keep_stage_nodes(capture, stage);
  keep_stage_sources(capture, stage.model_arguments);
}

namespace {

using Crossings = std::vector<Seams::Crossing>;

StageSignature signature_of(Seams::Stage stage) {
  StageSignature signature{.state = std::move(stage.state), .marks = std::move(stage.marks)};
  for (const Seams::Crossing& input : stage.inputs) {
    signature.inputs.push_back(
        {.stage = input.stage == Seams::kCaller ? std::nullopt : std::optional(input.stage),
         .index = input.index,
         .sizes = c10::IntArrayRef(input.ref.type.sizes).vec()});
  }
  return signature;
}

void check_stage_inputs(int stage, const Crossings& expected, const Tensors& given) {
  if (given.size() != expected.size()) {
    fail<ArgumentError>("Stage ", stage, " takes ", counted(expected.size(), "tensor"),
                        " but was given ", given.size(), ". Print the pipe to see which.");
  }
  for (size_t i = 0; i < given.size(); ++i) {
    const TensorType& type = expected[i].ref.type;
    if (given[i].sizes() == c10::IntArrayRef(type.sizes) && given[i].scalar_type() == type.dtype) {
      continue;
    }
    fail<ArgumentError>(
        "Stage ", stage, ": input ", i, " is ",
        TensorType::contiguous(given[i].sizes(), given[i].scalar_type(), type.device),
        " where the example gives ", TensorType::contiguous(type.sizes, type.dtype, type.device),
        ". Split the model with an example like it, or call the pipe itself.");
  }
}

StageExtent extent_of(const std::vector<Seams::Stage>& stages, size_t index,
                      const Capture& forward) {
  const Seams::Stage end{.first_node = static_cast<NodeId>(forward.graph.nodes.size()),
                         .first_guard = forward.guards.size()};
  const Seams::Stage& own = stages[index];
  const Seams::Stage& next = index + 1 < stages.size() ? stages[index + 1] : end;
  StageExtent extent{
      .nodes = {.begin = static_cast<size_t>(own.first_node),
                .end = static_cast<size_t>(next.first_node),
                .backward = forward.graph.nodes.size()},
      .guards = {.begin = own.first_guard, .end = next.first_guard, .backward = end.first_guard}};
  for (const Seams::Crossing& input : own.inputs) extent.inputs.push_back(input.ref);
  return extent;
}

void add_gradient(at::Tensor& sum, const at::Tensor& term) {
  sum = sum.defined() ? sum.add(term) : term;
}

// The tape's inputs are the stage's, and then their bases. Returns the gradients of the stage's
// inputs, and then those of the tape's weights.
Tensors run_stage_tape(dispatch::Tape& tape, const Crossings& inputs, const Tensors& cotangents) {
  const Tensors& weights = tape.weights();
  Tensors of_weights(weights.size());
  std::mutex mutex;  // autograd has a thread per device
  Tensors gradients =
      tape.backward(cotangents, [&](const at::Tensor& weight, const at::Tensor& term) {
        const std::scoped_lock lock(mutex);
        add_gradient(of_weights[&weight - weights.data()], term);
      });
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& of_base = gradients[inputs.size() + i];
    if (!of_base.defined()) continue;
    const TensorType& view = inputs[i].ref.type;
    add_gradient(gradients[i], of_base.contiguous().as_strided(view.sizes, view.strides));
  }
  gradients.resize(inputs.size());
  gradients.insert(gradients.end(), of_weights.begin(), of_weights.end());
  return gradients;
}

// The stage's outputs, with a history that leads to `given` and not into earlier stages.
Tensors reroot_outputs(const Seams::Stage& stage, Tensors given, Memory& memory) {
  Tensors outputs;
  Tensors differentiable;
  Tensors roots;
  for (const Seams::Crossing& output : stage.outputs) {
    outputs.push_back(memory.make(output.ref));
    if (!output.history.defined()) continue;
    differentiable.push_back(outputs.back());
    roots.push_back(output.history);
  }
  Tensors ends;
  for (const Seams::Crossing& input : stage.inputs) ends.push_back(input.history);
  for (const Seams::Crossing& input : stage.inputs) ends.push_back(input.base_history);
  const auto tape = std::make_shared<dispatch::Tape>(roots, ends);
  given.insert(given.end(), tape->weights().begin(), tape->weights().end());
  if (c10::GradMode::is_enabled() && std::ranges::any_of(given, &at::Tensor::requires_grad)) {
    dispatch::attach_backward("StageBackward", given, differentiable,
                              [tape, inputs = stage.inputs](const Tensors& cotangents) {
                                return run_stage_tape(*tape, inputs, cotangents);
                              });
  }
  return outputs;
}

}  // namespace

std::vector<StageSignature> find_stages(const Subject& subject,
                                        const std::vector<NamedTensor>& examples) {
  std::vector<StageSignature> signatures;
  Subject watched = subject;
  watched.run = [&](const Tensors& arguments) {
    Seams seams(*Recorder::current(), subject, Seams::kCaller, {});
    Result result = subject.run(arguments);
    signatures.clear();
    for (Seams::Stage& stage : seams.finish(result.outputs)) {
      signatures.push_back(signature_of(std::move(stage)));
    }
    return result;
  };
  const c10::NoGradGuard no_grad;
  trace(watched, examples, {.has_weights = false});
  return signatures;
}

Trace trace_stage(const Subject& subject, const std::vector<NamedTensor>& examples, int stage,
                  const std::vector<NamedTensor>& inputs, uint64_t seed) {
  StageExtent extent;
  Subject part = subject;
  part.run = [&](const Tensors& arguments) {
    Recorder& recorder = *Recorder::current();
    const auto first_given = arguments.begin() + std::ssize(examples);
    const Tensors given(first_given, arguments.end());
    Seams seams(recorder, subject, stage, given);
    Result result = subject.run({arguments.begin(), first_given});
    const std::vector<Seams::Stage> stages = seams.finish(result.outputs);
    if (stage < 0 || stage >= std::ssize(stages)) {
      fail<ArgumentError>("Stage ", stage, ": the model now has ", counted(stages.size(), "stage"),
                          ". Split it again.");
    }
    check_stage_inputs(stage, stages[stage].inputs, given);
    extent = extent_of(stages, stage, recorder.capture());
    result.outputs = reroot_outputs(stages[stage], given, recorder.memory());
    return result;
  };
  std::vector<NamedTensor> arguments = examples;
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());
  Trace traced = trace(part, arguments, {.seed = seed, .has_weights = false});
  traced.survivors.clear();
  extent.model_arguments = examples.size();
  try {
    isolate_stage(traced.capture, extent);
  } catch (const CaptureError& error) {
    fail<ArgumentError>("Stage ", stage, " cannot run on its own: ", error.what(),
                        " The pipe itself can be called.");
  }
  return traced;
}

}  // namespace headrace::graph
