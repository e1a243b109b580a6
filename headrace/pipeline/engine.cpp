#include "headrace/pipeline/engine.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/clipping.h"
#include "headrace/pipeline/compiled/stages.h"
#include "headrace/pipeline/distributed/gradient_sums.h"
#include "headrace/pipeline/distributed/records.h"
#include "headrace/pipeline/distributed/stand_in.h"
#include "headrace/pipeline/eager/stages.h"
#include "headrace/pipeline/placement.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/pipeline/step_trace.h"
#include "headrace/pipeline/verification.h"

namespace headrace::pipeline {

using graph::Goal;
using Scope = Crew::Scope;

namespace {

// Where ranks have devices, results come back to that of the batch.
at::Tensor handed_back(const at::Tensor& result, const Call& call, const Settings& settings) {
  if (settings.devices.empty()) return result;
  return dispatch::bring_to(result, first_split(call).tensor.device());
}

// Returns the seed of the pipeline's first rank, made different for each replica.
uint64_t agree_on(const Call& call, Facts more, Crew& crew) {
  Facts facts = facts_of(call);
  std::ranges::move(more, std::back_inserter(facts));
  const Crew::Heard heard = crew.meet({.topic = "starting",
                                       .facts = std::move(facts),
                                       .to_pipeline = {{.text = encode(dispatch::next_seed())}}});
  std::string first = heard.pipeline[0].text;
  if (crew.shards() > 1) {
    first = crew.meet({.topic = "sharing the seed", .to_shards = {.text = first}}).shards[0].text;
  }
  const auto seed = decode<uint64_t>(first);
  return crew.replica() == 0 ? seed : dispatch::mix_seed(~seed, crew.replica());
}

// A loss that added such an output to another term would otherwise lack gradients, silently.
void forbid_backward(const Call& call, const graph::Tensors& outputs) {
  graph::Tensors inputs = weights_of(call.subject);
  for (const Input& input : call.inputs) {
    if (input.tensor.requires_grad()) inputs.push_back(input.tensor);
  }
  graph::Tensors real = outputs;
  std::erase_if(real, [](const at::Tensor& each) { return !each.is_floating_point(); });
  if (!c10::GradMode::is_enabled() || inputs.empty() || real.empty()) return;
  dispatch::attach_backward("PipelineBackward", inputs, real, [](const auto&) -> graph::Tensors {
    fail(
        "Pipeline: across processes or with sharded parameters, its output has no backward pass. "
        "Give it a loss_fn, and ",
        "call step.");
  });
}

// `verify` measures what the loss's warning only suspects.
enum class Doubts : std::uint8_t { voiced, withheld };

Loss step_and_sum(const Call& call, Batch& batch, double loss_scale, Gradients& gradients,
                  Doubts doubts) {
  Site& site = batch.site();
  std::optional<GradientSums> sums;
  if (site.crew) {
    sums.emplace(*site.crew, site.residence.holdings(), batch.pieces ? *batch.pieces : call,
                 batch.chunks(), gradients);
  }
  Loss loss = batch.step(loss_scale, gradients, sums ? sums->buckets() : nullptr);
  // A warning may throw, and so comes before the meeting after which the ranks commit.
  if (doubts == Doubts::voiced) site.warn_once(loss.warning());
  if (!sums) return loss;
  site.warn_once(sums->warning());
  sums->complete();
  if (site.has_scaler) sums->spread_overflow();
  return loss;
}

void on_ranks(const Batch& batch, const comm::ThreadGroup::Job& job) {
  batch.site().crew&& batch.streams().empty() ? stand_in(job) : batch.on_ranks(job);
}

}  // namespace

class Engine::State {
 public:
  explicit State(Settings settings)
      : site(std::make_shared<Site>(std::move(settings))),
        compiled(site),
        eager_(site),
        stages_(site->settings.compile ? static_cast<Stages*>(&compiled) : &eager_) {
    if (site->settings.compile && site->settings.mixes_device_types()) {
      fail<ArgumentError>("Pipeline: compiled stages need devices of one type, but devices names ",
                          join(site->settings.devices), ". Pass compile=False.");
    }
  }

  // Runs one call.
  void together(const std::string& name, Scope scope, c10::function_ref<void()> work) const {
    const auto lock = site->lock();
    site->crew ? site->crew->call(name, scope, work) : work();
  }

  // Messages from other processes arrive on the current device.
  void together(const Call& call, Scope scope, c10::function_ref<void()> work) const {
    together(call.name, scope, [&] {
      c10::OptionalDeviceGuard current;
      if (site->crew) {
        const std::vector<c10::Device> devices = accelerators_of(call, site->settings);
        if (!devices.empty()) current.reset_device(devices[0]);
      }
      work();
    });
  }

  std::shared_ptr<Batch> bind(const Call& call, Goal goal, Facts facts = {}) {
    if (goal == Goal::loss && !c10::GradMode::is_enabled()) {
      fail<ArgumentError>(call.name, ": grad mode is off, so there would be no gradients. To ",
                          "evaluate, call the pipeline itself.");
    }
    check_sharding(call, site->crew.get());
    const uint64_t seed =
        site->crew ? agree_on(call, std::move(facts), *site->crew) : dispatch::next_seed();
    const std::vector<Chunk> chunks = split(call, site->settings.microbatches, seed);
    site->residence.take_in_buffers(call);
    const auto drop_outdated_trace = c10::make_scope_exit([this, before = plan()] {
      if (plan() != before) last_step.reset();
    });
    std::shared_ptr<Batch> batch;
    try {
      batch = stages_->bind(call, goal, chunks);
    } catch (const NeedsEagerStages& refusal) {
      batch = fall_back(call, goal, chunks, refusal);
    }
    batch->set_streams(comm::Streams(accelerators_of(call, site->settings)));
    return batch;
  }

  void commit(const Call& call, Batch& batch) const {
    batch.consume_seed();
    std::vector<graph::NamedTensor> written = batch.commit();
    if (site->crew) {
      share_buffers(*site->crew, std::move(written), stages_ == &compiled,
                    (batch.pieces ? *batch.pieces : call).subject.state);
    }
  }

  Forwarded forward(const Call& call) {
    const std::shared_ptr<Batch> batch = bind(call, Goal::outputs);
    Gathered gathered = batch->forward();
    stages_->add_probe(call, gathered);
    for (Outputs& outputs : gathered.microbatches) {
      for (Output& output : outputs.tensors)
        output.tensor = handed_back(output.tensor, call, site->settings);
    }
    const Joining joining(call, gathered, site->settings.reduction);
    site->warn_once(joining.warning());
    commit(call, *batch);
    make_differentiable(batch, gathered);
    return {.outputs = joining.join(gathered), .structure = gathered.microbatches[0].structure};
  }

  [[nodiscard]] const Plan* plan() const { return stages_->plan(); }

  void check_settled(std::string_view caller) const {
    if (!site->crew || site->residence.is_settled()) return;
    fail(caller, ": which parameters a process holds is not known before there is a plan. Call ",
         "prepare first, with a batch.");
  }

  const std::shared_ptr<Site> site;  // a pending backward pass shares it
  CompiledStages compiled;
  std::optional<StepTrace> last_step;  // under the present plan
  std::atomic<int64_t> steps = 0;

 private:
  std::shared_ptr<Batch> fall_back(const Call& call, Goal goal, const std::vector<Chunk>& chunks,
                                   const CaptureError& refusal) {
    if (!call.chain) {
      fail<CaptureError>(refusal.what(), "\nOr write the model as a Sequential, whose layers run ",
                         "as they are with compile=False.");
    }
    if (site->crew && site->residence.is_settled()) {
      fail<CaptureError>(refusal.what(), "\nOr pass compile=False. The processes hold their ",
                         "parameters already, so they cannot turn to eager stages now.");
    }
    std::shared_ptr<Batch> batch;
    try {
      batch = eager_.bind(call, goal, chunks);
    } catch (const ArgumentError& error) {
      fail<CaptureError>(refusal.what(), "\nNor can it run eagerly. ", error.what());
    }
    stages_ = &eager_;
    compiled.forget_captures();
    site->warn_once(concat("Pipeline: the model's layers will run eagerly, once per micro-batch. ",
                           "Pass compile=False to say so.\n", refusal.what()));
    return batch;
  }

  EagerStages eager_;
  Stages* stages_;
};

Engine::Engine(const PipelineOptions& options, const std::optional<Group>& launched)
    : state_(std::make_unique<State>(Settings(options, launched))) {}

Engine::~Engine() = default;

void Engine::prepare(const Call& call) {
  state_->together(call, Scope::replicas, [&] {
    state_->bind(call, Goal::loss);
    if (state_->site->crew) state_->site->crew->meet({.topic = "finishing"});
  });
}

at::Tensor Engine::step(const Call& call, double loss_scale) {
  Site& site = *state_->site;
  at::Tensor value;
  state_->together(call, Scope::replicas, [&] {
    const std::shared_ptr<Batch> batch = state_->bind(
        call, Goal::loss, {{.subject = "loss_scale", .value = std::to_string(loss_scale)}});
    site.has_scaler |= loss_scale != 1;
    Gradients gradients(site.gradient_buffers);
    const Loss loss = step_and_sum(call, *batch, loss_scale, gradients, Doubts::voiced);
    value = handed_back(loss.value(), call, site.settings);
    gradients.commit([&](const comm::ThreadGroup::Job& job) { on_ranks(*batch, job); },
                     loss.correction());
    if (batch->pieces) assemble_gradients(call, *batch->pieces);
    state_->commit(call, *batch);
    state_->last_step = {.timeline = batch->timeline(),
                         .microbatches = static_cast<int>(batch->chunks().size())};
    site.residence.take_custody();
    ++state_->steps;
  });
  return value;
}

void Engine::verify(const Call& call) {
  Site& site = *state_->site;
  state_->together(call, Scope::pipeline, [&] {
    std::optional<dispatch::GeneratorRewind> rewind(dispatch::default_generator());
    const auto rewind_in_turn = c10::make_scope_exit([&] {
      const auto turn = dispatch::lock_generator();
      rewind.reset();
    });
    Call own = call;  // the model may write to its arguments
    for (Input& input : own.inputs) input.tensor = independent_copy(input.tensor);
    const std::shared_ptr<Batch> batch = state_->bind(own, Goal::loss);
    Gradients gradients(site.gradient_buffers);
    const Loss loss = step_and_sum(own, *batch, 1, gradients, Doubts::withheld);
    compare_with_unsplit(call, *batch, loss, gradients);
  });
}

Forwarded Engine::forward(const Call& call) {
  const bool is_local = state_->site->crew == nullptr && first_sharded(call) == nullptr;
  Forwarded result;
  state_->together(call, Scope::pipeline, [&] {
    const c10::AutoGradMode mode(is_local && c10::GradMode::is_enabled());
    result = state_->forward(call);
  });
  if (!is_local) forbid_backward(call, result.outputs);
  return result;
}

void Engine::withdraw(const std::string& caller, const std::string& reason, bool is_apart) {
  if (!state_->site->crew) return;
  try {
    state_->together(caller, is_apart ? Scope::pipeline : Scope::replicas, [&] { fail(reason); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller has its own to throw
  }
}

std::vector<graph::NamedTensor> Engine::held(std::string_view caller,
                                             std::vector<graph::NamedTensor> parameters) const {
  state_->check_settled(caller);
  return state_->site->residence.held(caller, std::move(parameters));
}

at::Tensor Engine::clip_grad_norm(std::vector<graph::NamedTensor> parameters,
                                  double max_norm) const {
  const std::string caller = "Pipeline.clip_grad_norm";
  parameters = held(caller, std::move(parameters));
  at::Tensor norm;
  state_->together(caller, Scope::pipeline,
                   [&] { norm = pipeline::clip_grad_norm(parameters, max_norm, *state_->site); });
  return norm;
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

void Engine::note_loaded(int64_t steps) {
  state_->steps = steps;
  state_->site->residence.take_custody();
}

void Engine::with_team(const std::string& caller, std::vector<checkpoint::Entry>& entries,
                       const std::function<void(const checkpoint::Team&)>& work) {
  Site& site = *state_->site;
  state_->check_settled(caller);
  state_->together(caller, Scope::replicas, [&] {
    site.residence.share_out(caller, entries);
    if (!site.crew) {
      work({});
      return;
    }
    Crew& crew = *site.crew;
    const auto busy = site.keep_busy();
    work({.rank = (((crew.replica() * crew.shards()) + crew.shard()) * crew.ranks()) + crew.rank(),
          .size = crew.replicas() * crew.shards() * crew.ranks(),
          .meet = [&](const std::string& said) { return crew.tell_all("the checkpoint", said); }});
  });
}

}  // namespace headrace::pipeline
