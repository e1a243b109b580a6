#include "headrace/pipeline/engine.h"

#include <c10/core/GradMode.h>

#include <atomic>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/compiled/stages.h"
#include "headrace/pipeline/eager/batch.h"
#include "headrace/pipeline/eager/probe.h"
#include "headrace/pipeline/placement.h"
#include "headrace/pipeline/step_trace.h"
#include "headrace/pipeline/verification.h"

namespace headrace::pipeline {

using graph::Goal;

namespace {

// Where ranks have devices, results come back to that of the batch.
at::Tensor handed_back(const at::Tensor& result, const Call& call, const Settings& settings) {
  if (settings.devices.empty()) return result;
  return dispatch::bring_to(result, first_split(call).tensor.device());
}

}  // namespace

class Engine::State {
 public:
  explicit State(const PipelineOptions& options)
      : site(std::make_shared<Site>(options)), compiled(site), is_eager_(!options.compile) {
    if (!is_eager_ && site->settings.mixes_device_types()) {
      fail<ArgumentError>("Pipeline: compiled stages need devices of one type, but devices names ",
                          join(site->settings.devices), ". Pass compile=False.");
    }
  }

  std::shared_ptr<Batch> bind(const Call& call, Goal goal) {
    if (goal == Goal::loss && !c10::GradMode::is_enabled()) {
      fail<ArgumentError>(call.name, ": grad mode is off, so there would be no gradients. To ",
                          "evaluate, call the pipeline itself.");
    }
    std::shared_ptr<Batch> batch = is_eager_ ? bind_eager(call) : bind_compiled(call, goal);
    batch->set_streams(comm::Streams(accelerators_of(call, site->settings)));
    return batch;
  }

  // Compiled stages bring their own. The last one serves again while the shapes stay the same.
  void add_probe(const Call& call, const Batch& batch, Gathered& gathered) {
    if (!is_eager_ || !needs_probe(gathered)) return;
    const Outputs& first = gathered.microbatches[0];
    std::string shapes = concat(first.rows, call.arguments, call.attributes);
    for (const Output& output : first.tensors) shapes += concat(output.tensor.sizes());
    if (shapes != probed_shapes_) {
      probe_ = dynamic_cast<const EagerBatch&>(batch).probe(call, 2 * first.rows);
      probed_shapes_ = std::move(shapes);
    }
    gathered.probe = probe_;
  }

  [[nodiscard]] const Plan* plan() const {
    if (!is_eager_) return compiled.plan();
    return eager_layout_ ? &eager_layout_->plan : nullptr;
  }

  const std::shared_ptr<Site> site;  // a pending backward pass shares it
  CompiledStages compiled;
  std::optional<StepTrace> last_step;  // under the present plan
  std::atomic<int64_t> steps = 0;

 private:
  std::shared_ptr<Batch> bind_compiled(const Call& call, Goal goal) {
    try {
      return compiled.bind(call, goal);
    } catch (const NeedsEagerStages& refusal) {
      return fall_back(call, refusal);
    }
  }

  std::shared_ptr<Batch> bind_eager(const Call& call) {
    if (!call.chain) {
      fail<ArgumentError>(call.name, ": eager stages run a model's layers in turn, but ",
                          call.unchained,
                          ". Pass its layers as a Sequential or a list, or use compile=True.");
    }
    std::vector<Chunk> chunks = split(call, site->settings.microbatches);
    detail::Chain chain = call.chain();
    if (!eager_layout_ || !eager_layout_->fits(chain)) {
      EagerLayout layout = make_layout(chain, site->settings);
      assign_devices(layout.plan, call, site->settings);
      if (dumping(Dump::plan)) dump("plan", concat(layout.plan));
      eager_layout_ = std::make_shared<const EagerLayout>(std::move(layout));
      last_step.reset();
    }
    if (!site->settings.devices.empty()) {
      place(call.subject.state, homes_of(call.subject, chain, *eager_layout_));
    }
    const auto batch = std::make_shared<EagerBatch>(site, eager_layout_, std::move(chain),
                                                    weights_of(call.subject), std::move(chunks));
    if (site->settings.spans_devices()) batch->replicate(call.subject);
    return batch;
  }

  std::shared_ptr<Batch> fall_back(const Call& call, const CaptureError& refusal) {
    if (!call.chain) {
      fail<CaptureError>(refusal.what(), "\nOr write the model as a Sequential, whose layers run ",
                         "as they are with compile=False.");
    }
    std::shared_ptr<Batch> batch;
    try {
      batch = bind_eager(call);
    } catch (const ArgumentError& error) {
      fail<CaptureError>(refusal.what(), "\nNor can it run eagerly. ", error.what());
    }
    site->warn_once(concat("Pipeline: the model's layers will run eagerly, once per micro-batch. ",
                           "Pass compile=False to say so.\n", refusal.what()));
    is_eager_ = true;
    compiled.forget_captures();
    return batch;
  }

  bool is_eager_;
  std::string probed_shapes_;
  OutputShapes probe_;
  std::shared_ptr<const EagerLayout> eager_layout_;
};

Engine::Engine(const PipelineOptions& options) : state_(std::make_unique<State>(options)) {}

Engine::~Engine() = default;

void Engine::prepare(const Call& call) {
  const auto lock = state_->site->lock();
  state_->bind(call, Goal::loss);
}

at::Tensor Engine::step(const Call& call, double loss_scale) {
  Site& site = *state_->site;
  const auto lock = site.lock();
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::loss);
  Gradients gradients(site.gradient_buffers);
  const Loss loss = batch->step(loss_scale, gradients);
  batch->consume_seed();
  site.warn_once(loss.warning());
  at::Tensor value = handed_back(loss.value(), call, site.settings);
  gradients.commit([&](const comm::ThreadGroup::Job& job) { batch->on_ranks(job); },
                   loss.correction());
  batch->commit();
  state_->last_step = {.timeline = batch->timeline(),
                       .microbatches = static_cast<int>(batch->chunks().size())};
  ++state_->steps;
  return value;
}

void Engine::verify(const Call& call) {
  const auto lock = state_->site->lock();
  const dispatch::GeneratorRewind rewind(dispatch::default_generator());
  Call own = call;  // the model may write to its arguments
  for (Input& input : own.inputs) input.tensor = independent_copy(input.tensor);
  const std::shared_ptr<Batch> batch = state_->bind(own, Goal::loss);
  Gradients gradients(state_->site->gradient_buffers);
  const Loss loss = batch->step(1, gradients);
  compare_with_unsplit(call, *batch, loss, gradients);
}

Forwarded Engine::forward(const Call& call) {
  Site& site = *state_->site;
  const auto lock = site.lock();
  const std::shared_ptr<Batch> batch = state_->bind(call, Goal::outputs);
  Gathered gathered = batch->forward();
  state_->add_probe(call, *batch, gathered);
  for (Outputs& outputs : gathered.microbatches) {
    for (Output& output : outputs.tensors)
      output.tensor = handed_back(output.tensor, call, site.settings);
  }
  const Joining joining(call, gathered, site.settings.reduction);
  site.warn_once(joining.warning());
  finish_forward(batch, gathered);
  return {.outputs = joining.join(gathered), .structure = gathered.microbatches[0].structure};
}

const Plan& Engine::plan() const {
  // A layer may ask, while its call holds the lock.
  const auto lock = state_->site->is_rank_thread() ? Site::Lock() : state_->site->lock();
  if (state_->plan() == nullptr) {
    fail("Pipeline.plan: there is no plan before the first batch. Call prepare or step first.");
  }
  return *state_->plan();
}

void Engine::trace(const std::filesystem::path& path) const {
  const auto lock = state_->site->lock();
  if (!state_->last_step) fail("Pipeline.trace: there is no step to show yet. Call step first.");
  state_->last_step->write(path, plan());
}

void Engine::recapture() {
  const auto lock = state_->site->lock();
  state_->compiled.forget_captures();
}

int64_t Engine::steps() const { return state_->steps; }

void Engine::set_steps(int64_t steps) { state_->steps = steps; }

void Engine::with_team(const std::string& /*caller*/, std::vector<checkpoint::Entry>& /*entries*/,
                       const std::function<void(const checkpoint::Team&)>& work) {
  const auto lock = state_->site->lock();
  work({});
}

}  // namespace headrace::pipeline
