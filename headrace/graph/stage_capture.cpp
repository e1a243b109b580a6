// The whole forward pass is recorded, and then autograd runs between one stage's seams only.
#include "headrace/graph/stage_capture.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>

#include "headrace/base/text.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/tape.h"
#include "headrace/graph/isolation.h"
#include "headrace/graph/seams.h"

namespace headrace::graph {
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
