#include "headrace/pipeline/engine.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <unordered_set>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/passes.h"
#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/loss.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/pipeline/planner.h"
#include "headrace/pipeline/updates.h"
#include "headrace/pipeline/variant_cache.h"
#include "headrace/pipeline/verification.h"

namespace headrace::pipeline {
namespace {

using graph::Goal;
using graph::Tensors;

// What a later backward pass gives gradients to, and all else that must not change before it.
Tensors differentiable_inputs(MicroBatch& microbatch) {
  Tensors inputs;
  for (size_t i = 0; i < microbatch.origins().size(); ++i) {
    const at::Tensor& origin = microbatch.origins()[i];
    if (!origin.defined() || origin.is_inference()) continue;
    const bool is_copied = !origin.is_same(microbatch.sources()[i]);
    if (origin.requires_grad() || !is_copied) inputs.push_back(origin);
  }
  return inputs;
}

Tensors differentiable_inputs(Batch& batch) {
  Tensors inputs;
  std::unordered_set<const void*> seen;
  for (MicroBatch& microbatch : batch.microbatches) {
    for (const at::Tensor& input : differentiable_inputs(microbatch)) {
      if (seen.insert(input.unsafeGetTensorImpl()).second) inputs.push_back(input);
    }
  }
  return inputs;
}

// Calls `visit` for each output that requires grad, with its place among the gathered ones.
void for_each_differentiable(Batch& batch,
                             c10::function_ref<void(MicroBatch&, size_t, size_t)> visit) {
  size_t place = 0;
  for (MicroBatch& microbatch : batch.microbatches) {
    const graph::Capture& capture = microbatch.capture();
    for (size_t output = 0; output < capture.outputs.size(); ++output, ++place) {
      if (capture.outputs[output].requires_grad) visit(microbatch, output, place);
    }
  }
}

}  // namespace

class Engine::State {
 public:
  explicit State(const PipelineOptions& options) : settings(options), ranks(settings.ranks) {}

  std::shared_ptr<Batch> bind(const Call& call, Goal goal) {
    if (goal == Goal::loss && !c10::GradMode::is_enabled()) {
      fail<ArgumentError>(call.name, ": grad mode is off, so there would be no gradients. To ",
                          "evaluate, call the pipeline itself.");
    }
    std::vector<Chunk> chunks = split(call, settings.microbatches);
    const CallKey key(call, goal);
    const uint64_t seed = dispatch::draw(dispatch::copy_of(dispatch::default_generator()));
    variants.begin_call();
    auto batch = std::make_shared<Batch>();
    for (Chunk& chunk : chunks) {
      const uint64_t own_seed = dispatch::mix_seed(seed, batch->microbatches.size());
      auto variant = variant_for(key, call, goal, chunk.arguments, own_seed);
      batch->microbatches.emplace_back(std::move(chunk), variant, call.subject.state, own_seed);
    }
    prepare_updates(call, *batch);
    return batch;
  }

  // One size of micro-batch does not show which dimensions follow the rows, so this captures
  // another.
  std::vector<OutputShapes> output_shapes(const Call& call, const Batch& batch) {
    std::vector<OutputShapes> shapes;
    shapes.reserve(batch.microbatches.size() + 1);
    for (const MicroBatch& each : batch.microbatches)
      shapes.emplace_back(each.chunk().rows, each.capture());
    if (shapes.size() > 1 && shapes.front().rows == shapes.back().rows) {
      const int64_t rows = 2 * shapes.front().rows;
      const auto larger = variant_for(CallKey(call, Goal::outputs), call, Goal::outputs,
                                      first_rows(call, rows), batch.microbatches[0].seed());
      shapes.emplace_back(rows, larger->capture());
    }
    return shapes;
  }

  // `bind` only peeked at the seed, so that a model with no random operator consumes none.
  static void consume_seed(const Batch& batch) {
    if (batch.is_random()) dispatch::draw(dispatch::default_generator());
  }

  void run(Batch& batch, Passes passes, Gradients* gradients) {
    batch.run(passes, layout->plan.schedule, settings.checkpoint, ranks, gradients);
  }

  // It runs the forward pass again if an output is unused, or after retain_graph=True.
  Tensors backward(Batch& batch, const Tensors& inputs, const Tensors& cotangents) {
    const std::scoped_lock lock(mutex);
    size_t next = 0;
    for_each_differentiable(batch, [&](MicroBatch& microbatch, size_t output, size_t /*place*/) {
      microbatch.set_cotangent(output, cotangents[next++]);
    });
    bool can_resume = batch.awaits_backward();
    for (MicroBatch& microbatch : batch.microbatches) {
      microbatch.check_sources();
      if (microbatch.drop_unused_outputs(layout->cut)) can_resume = false;
    }
    Gradients gradients(ranks.gradient_buffers);
    run(batch, can_resume ? Passes::backward : Passes::both, &gradients);
    Tensors results;
    for (const at::Tensor& input : inputs) results.push_back(gradients.take(input));
    return results;
  }

  void warn_once(std::string_view message) {
    if (!message.empty() && warnings_.emplace(message).second) warn(std::string(message));
  }

  std::recursive_mutex mutex;  // a step's backward pass may lead into an earlier call's
  const Settings settings;
  Ranks ranks;
  std::optional<Layout> layout;
  VariantCache variants;

 private:
  std::shared_ptr<const Variant> variant_for(const CallKey& key, const Call& call, Goal goal,
                                             const Tensors& arguments, uint64_t seed) {
    auto variant = variants.find(key, call, arguments, seed);
    if (!variant) {
      variant = make_variant(call, goal, arguments, seed);
      variants.add(key, arguments, variant);
    }
    return variant;
  }

  std::shared_ptr<const Variant> make_variant(const Call& call, Goal goal, const Tensors& tensors,
                                              uint64_t seed) {
    std::vector<graph::NamedTensor> arguments;
    for (const at::Tensor& tensor : tensors) {
      arguments.push_back({.name = call.inputs[arguments.size()].name, .tensor = tensor});
    }
    graph::Capture capture = graph::capture(call.subject, arguments, goal, seed);
    for (const std::string& warning : capture.warnings) warn_once(warning);
    graph::clean_up(capture);
    if (dumping(Dump::graph)) dump("graph", concat(capture));
    if (!layout) {
      layout = make_layout(capture, settings);
      if (dumping(Dump::plan)) dump("plan", concat(layout->plan));
    }
    return std::make_shared<const Variant>(std::move(capture), layout->cut);
  }

  std::set<std::string> warnings_;
};

Engine::Engine(const PipelineOptions& options) : state_(std::make_shared<State>(options)) {}

void Engine::prepare(const Call& call) {
  const std::scoped_lock lock(state_->mutex);
  state_->bind(call, Goal::loss);
}

at::Tensor Engine::step(const Call& call, double loss_scale) {
  const std::scoped_lock lock(state_->mutex);
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::loss);
  const Loss loss(*batch, state_->settings.reduction, loss_scale);
  State::consume_seed(*batch);
  Gradients gradients(state_->ranks.gradient_buffers);
  state_->run(*batch, Passes::both, &gradients);
  state_->warn_once(loss.warning());
  at::Tensor value = loss.value();
  const std::vector<Write> writes = collect_updates(*batch, state_->settings.deferred_batch_norm);
  gradients.commit(state_->ranks.threads, loss.correction());
  apply_updates(writes);
  return value;
}

void Engine::verify(const Call& call) {
  const std::scoped_lock lock(state_->mutex);
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::loss);
  const Loss loss(*batch, state_->settings.reduction, 1);
  Gradients gradients(state_->ranks.gradient_buffers);
  state_->run(*batch, Passes::both, &gradients);
  compare_with_unsplit(call, *batch, loss, gradients);
}

Forwarded Engine::forward(const Call& call) {
  const std::scoped_lock lock(state_->mutex);
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::outputs);
  const Joining joining(call, *batch, state_->output_shapes(call, *batch),
                        state_->settings.reduction);
  state_->warn_once(joining.warning());
  State::consume_seed(*batch);
  state_->run(*batch, Passes::forward, nullptr);
  const Tensors gathered = gather_outputs(*batch);
  apply_updates(collect_updates(*batch, state_->settings.deferred_batch_norm));
  Tensors differentiable;
  for_each_differentiable(*batch, [&](MicroBatch& /*microbatch*/, size_t /*output*/, size_t place) {
    differentiable.push_back(gathered[place]);
  });
  if (!differentiable.empty()) {
    const Tensors inputs = differentiable_inputs(*batch);
    dispatch::attach_backward("PipelineBackward", inputs, differentiable,
                              [state = state_, batch, inputs](const Tensors& cotangents) {
                                return state->backward(*batch, inputs, cotangents);
                              });
  }
  const dispatch::NoAutocast no_autocast;
  return {.outputs = joining.join(gathered),
          .structure = batch->microbatches[0].capture().structure};
}

const Plan& Engine::plan() const {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->layout) {
    fail("Pipeline.plan: there is no plan before the first batch. Call prepare or step first.");
  }
  return state_->layout->plan;
}

void Engine::recapture() {
  const std::scoped_lock lock(state_->mutex);
  state_->variants.clear();
}

}  // namespace headrace::pipeline
