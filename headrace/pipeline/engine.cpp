#include "headrace/pipeline/engine.h"

#include <c10/core/GradMode.h>

#include <mutex>
#include <utility>

#include "headrace/dispatch/random.h"
#include "headrace/pipeline/compiled/stages.h"
#include "headrace/pipeline/eager/batch.h"
#include "headrace/pipeline/step_trace.h"
#include "headrace/pipeline/verification.h"

namespace headrace::pipeline {

using graph::Goal;

class Engine::State {
 public:
  explicit State(const PipelineOptions& options)
      : site(std::make_shared<Site>(options)), compiled(site), is_eager_(!options.compile) {}

  std::shared_ptr<Batch> bind(const Call& call, Goal goal) {
    if (goal == Goal::loss && !c10::GradMode::is_enabled()) {
      fail<ArgumentError>(call.name, ": grad mode is off, so there would be no gradients. To ",
                          "evaluate, call the pipeline itself.");
    }
    if (is_eager_) return bind_eager(call);
    try {
      return compiled.bind(call, goal);
    } catch (const NeedsEagerStages& refusal) {
      return fall_back(call, refusal);
    }
  }

  [[nodiscard]] const Plan* plan() const {
    if (!is_eager_) return compiled.plan();
    return eager_layout_ ? &eager_layout_->plan : nullptr;
  }

  const std::shared_ptr<Site> site;  // a pending backward pass shares it
  CompiledStages compiled;
  std::optional<StepTrace> last_step;  // under the present plan

 private:
  std::shared_ptr<Batch> bind_eager(const Call& call) {
    if (!call.chain) {
      fail<ArgumentError>(call.name, ": eager stages run a model's layers in turn, but ",
                          call.unchained, ". Pass a Sequential, or use compile=True.");
    }
    std::vector<Chunk> chunks = split(call, site->settings.microbatches);
    detail::Chain chain = call.chain();
    if (!eager_layout_ || !eager_layout_->fits(chain)) {
      eager_layout_ = std::make_shared<const EagerLayout>(make_layout(chain, site->settings));
      last_step.reset();
    }
    return std::make_shared<EagerBatch>(site, eager_layout_, std::move(chain),
                                        weights_of(call.subject), std::move(chunks));
  }

  std::shared_ptr<Batch> fall_back(const Call& call, const CaptureError& refusal) {
    if (!call.chain) {
      fail<CaptureError>(refusal.what(), "\nOr write the model as a Sequential, whose layers run ",
                         "as they are with compile=False.");
    }
    std::shared_ptr<Batch> batch = bind_eager(call);
    site->warn_once(concat("Pipeline: the model's layers will run eagerly, once per micro-batch. ",
                           "Pass compile=False to say so.\n", refusal.what()));
    is_eager_ = true;
    compiled.forget_captures();
    return batch;
  }

  bool is_eager_;
  std::shared_ptr<const EagerLayout> eager_layout_;
};

Engine::Engine(const PipelineOptions& options) : state_(std::make_unique<State>(options)) {}

Engine::~Engine() = default;

void Engine::prepare(const Call& call) {
  const std::scoped_lock lock(state_->site->mutex);
  state_->bind(call, Goal::loss);
}

at::Tensor Engine::step(const Call& call, double loss_scale) {
  Site& site = *state_->site;
  const std::scoped_lock lock(site.mutex);
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::loss);
  Gradients gradients(site.gradient_buffers);
  const Loss loss = batch->step(loss_scale, gradients);
  batch->consume_seed();
  site.warn_once(loss.warning());
  at::Tensor value = loss.value();
  gradients.commit(site.threads, loss.correction());
  batch->commit();
  state_->last_step = {.timeline = batch->timeline(),
                       .microbatches = static_cast<int>(batch->chunks().size())};
  return value;
}

void Engine::verify(const Call& call) {
  const std::scoped_lock lock(state_->site->mutex);
  const dispatch::GeneratorRewind rewind(dispatch::default_generator());
  Call own = call;  // the model may write to its arguments
  for (Input& input : own.inputs) input.tensor = input.tensor.detach().clone();
  const std::shared_ptr<Batch> batch = state_->bind(own, Goal::loss);
  Gradients gradients(state_->site->gradient_buffers);
  const Loss loss = batch->step(1, gradients);
  compare_with_unsplit(call, *batch, loss, gradients);
}

Forwarded Engine::forward(const Call& call) {
  Site& site = *state_->site;
  const std::scoped_lock lock(site.mutex);
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::outputs);
  const Gathered gathered = batch->forward();
  const Joining joining(call, gathered, site.settings.reduction);
  site.warn_once(joining.warning());
  finish_forward(batch, gathered);
  return {.outputs = joining.join(gathered), .structure = gathered.microbatches[0].structure};
}

const Plan& Engine::plan() const {
  const std::scoped_lock lock(state_->site->mutex);
  if (state_->plan() == nullptr) {
    fail("Pipeline.plan: there is no plan before the first batch. Call prepare or step first.");
  }
  return *state_->plan();
}

void Engine::trace(const std::filesystem::path& path) const {
  const std::scoped_lock lock(state_->site->mutex);
  if (!state_->last_step) fail("Pipeline.trace: there is no step to show yet. Call step first.");
  state_->last_step->write(path, plan());
}

void Engine::recapture() {
  const std::scoped_lock lock(state_->site->mutex);
  state_->compiled.forget_captures();
}

}  // namespace headrace::pipeline
