#include "headrace/pipeline/engine.h"

#include <ATen/ops/stack.h>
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
#include "headrace/pipeline/distributed/custody.h"
#include "headrace/pipeline/distributed/gradient_sums.h"
#include "headrace/pipeline/distributed/replica_rows.h"
#include "headrace/pipeline/distributed/stand_in.h"
#include "headrace/pipeline/eager/stages.h"
#include "headrace/pipeline/placement.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/pipeline/step_trace.h"
#include "headrace/pipeline/verification.h"

namespace headrace::pipeline {

using graph::Goal;
using Scope = Coordinator::Scope;

namespace {

// Where ranks have devices, results come back to that of the batch.
at::Tensor handed_back(const at::Tensor& result, const Call& call, const Settings& settings) {
  if (settings.devices.empty()) return result;
  return dispatch::bring_to(result, call.batches.empty() || call.inputs.empty()
                                        ? first_split(call).tensor.device()
                                        : call.inputs[0].tensor.device());
}

// Returns the seed of the first rank. Replicas whose rows are not one batch each get another.
uint64_t agree_on(const Call& call, Facts more, Site& site) {
  Coordinator& coordinator = *site.coordinator;
  Coordinator::SyncPoint point{
      .topic = "starting", .facts = facts_of(call), .seed = dispatch::next_seed()};
  std::ranges::move(more, std::back_inserter(point.facts));
  const bool joins_rows = call.joins_replicas && coordinator.replicas() > 1;
  if (joins_rows) offer_rows(call, point);
  Coordinator::Received gathered = coordinator.sync(std::move(point));
  site.replicas_inputs = std::move(gathered.replicas);
  if (joins_rows) return gathered.first_seed;
  return coordinator.replica() == 0 ? gathered.own_seed
                                    : dispatch::mix_seed(~gathered.own_seed, coordinator.replica());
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

Loss step_and_sum(const Call& call, Batch& batch, double loss_scale, Gradients& gradients) {
  Site& site = batch.site();
  std::optional<GradientSums> sums;
  if (site.coordinator)
    sums.emplace(*site.coordinator, site.residence.holdings(),
                 batch.local_shards ? *batch.local_shards : call, batch, gradients);
  Loss loss = batch.step(loss_scale, gradients, sums ? sums->buckets() : nullptr);
  if (sums) sums->complete();
  batch.add_own_terms(gradients);
  if (sums && site.has_scaler) sums->spread_overflow();
  return loss;
}

// The model may write to its arguments.
Call with_copies(Call call) {
  for (Input& input : call.inputs) input.tensor = independent_copy(input.tensor);
  return call;
}

void on_ranks(const Batch& batch, const comm::ThreadGroup::Job& job) {
  batch.site().coordinator&& batch.streams().empty() ? stand_in(job) : batch.on_ranks(job);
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
    if (!gathered.expired())
      fail(name, ": it cannot be called inside gathered(). Leave that first.");
    site->coordinator ? site->coordinator->call(name, scope, work) : work();
  }

  // Messages from other processes arrive on the current device.
  void attempt(const Call& call, Scope scope, c10::function_ref<void()> work) {
    together(call.name, scope, [&] {
      const StaleAccess access(call.subject.state);
      c10::OptionalDeviceGuard current;
      if (site->coordinator) {
        const std::vector<c10::Device> devices = accelerators_of(call, site->settings);
        if (!devices.empty()) current.reset_device(devices[0]);
      }
      auto after_failure = c10::make_scope_exit([this] { compiled.forget_varying_numbers(); });
      work();
      after_failure.release();
    });
  }

  // Eager stages find that the rows are mixed only as they run. All ranks then hear of it, and
  // nothing has changed that cannot be taken back, unless a layer has written to an argument.
  void together(const Call& call, Scope scope, c10::function_ref<void()> work) {
    const auto lock = site->lock();
    std::vector<int64_t> versions;
    const auto versions_now = [&] {
      std::vector<int64_t> now;
      now.reserve(call.inputs.size());
      for (const Input& input : call.inputs) now.push_back(dispatch::version_of(input.tensor));
      return now;
    };
    versions = versions_now();
    try {
      attempt(call, scope, work);
      return;
    } catch (const Error& error) {
      const std::optional<std::string> cause = mixing_in(error);
      if (!cause || site->replicas() > 1 || versions != versions_now()) throw;
      eager_.keep_whole(call, *cause);
    }
    call.subject.rewind();
    // If the whole batch fails too, the fault was not in its split.
    auto after_failure = c10::make_scope_exit([&] { eager_.split_again(call); });
    attempt(call, scope, work);
    after_failure.release();
  }

  std::shared_ptr<Batch> bind(const Call& call, Goal goal, Facts facts = {}) {
    if (goal == Goal::loss && !c10::GradMode::is_enabled()) {
      fail<ArgumentError>(call.name, ": grad mode is off, so there would be no gradients. To ",
                          "evaluate, call the pipeline itself.");
    }
    check_sharding(call, site->coordinator.get());
    seed = site->coordinator ? agree_on(call, std::move(facts), *site) : dispatch::next_seed();
    const auto drop_inputs = c10::make_scope_exit([this] { site->replicas_inputs.clear(); });
    site->residence.take_in_buffers(call);
    const auto drop_outdated_trace =
        c10::make_scope_exit([this, before = plan() != nullptr ? plan()->stages.data() : nullptr] {
          if (plan() != nullptr && plan()->stages.data() != before) last_step.reset();
        });
    std::shared_ptr<Batch> batch;
    try {
      batch = bind_to(*stages_, call, goal);
    } catch (const NeedsEagerStages& refusal) {
      batch = fall_back(call, goal, refusal);
    }
    batch->set_streams(comm::Streams(accelerators_of(call, site->settings)));
    return batch;
  }

  void commit(const Call& call, Batch& batch) const {
    batch.consume_seed();
    std::vector<graph::NamedTensor> written = batch.commit();
    if (site->coordinator) {
      share_buffers(*site->coordinator, std::move(written), stages_ == &compiled,
                    (batch.local_shards ? *batch.local_shards : call).subject.state);
    }
  }

  Loss step(const Call& call, double loss_scale) {
    Loss loss;
    together(call, Scope::replicas, [&] {
      const std::shared_ptr<Batch> batch =
          bind(call, Goal::loss, {{.subject = "loss_scale", .value = std::to_string(loss_scale)}});
      site->residence.check_aliases(call.name, /*will_load=*/false);
      site->has_scaler |= loss_scale != 1;
      Gradients gradients(site->gradient_buffers);
      loss = step_and_sum(call, *batch, loss_scale, gradients);
      gradients.commit([&](const comm::ThreadGroup::Job& job) { on_ranks(*batch, job); },
                       loss.correction);
      if (batch->local_shards) assemble_gradients(call, *batch->local_shards);
      commit(call, *batch);
      last_step = {.timeline = batch->timeline(),
                   .microbatches = static_cast<int>(batch->microbatches())};
      compiled.note_peaks(batch->peak_bytes());
      site->residence.take_custody(/*were_loaded=*/false);
      ++steps;
    });
    return loss;
  }

  // The call, with the rows of all replicas as one batch unless each micro-batch is one.
  [[nodiscard]] Call over_replicas(Call call) const {
    call.joins_replicas = !site->settings.per_microbatch;
    return call;
  }

  Forwarded forward(const Call& call) {
    const std::shared_ptr<Batch> batch = bind(call, Goal::outputs);
    Gathered gathered = batch->forward();
    add_probe(call, gathered);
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
    if (!site->coordinator || site->residence.is_settled()) return;
    fail(caller, ": which parameters a process holds is not known before there is a plan. Call ",
         "prepare first, with a batch.");
  }

  const std::shared_ptr<Site> site;  // a pending backward pass shares it
  CompiledStages compiled;
  std::optional<StepTrace> last_step;  // under the present plan
  std::atomic<int64_t> steps = 0;
  uint64_t seed = 0;  // of the running call
  std::weak_ptr<void> gathered;

 private:
  std::shared_ptr<Batch> bind_to(Stages& stages, const Call& call, Goal goal) const {
    if (!call.batches.empty())
      return stages.bind_separate(call, goal, chunks_of_batches(call, seed));
    if (!site->settings.per_microbatch) return stages.bind_whole(call, goal, seed);
    return stages.bind_separate(call, goal, split(call, site->settings.microbatches, seed));
  }

  void add_probe(const Call& call, Gathered& gathered) {
    if (!needs_probe(gathered)) return;
    const Outputs& first = gathered.microbatches[0];
    // Processes describe the same call in other words, and must all decide alike.
    std::string shapes = concat(first.rows, call.outline());
    for (const Output& output : first.tensors) shapes += concat(output.tensor.sizes());
    if (shapes != probed_shapes_) probe_ = stages_->probe(call, 2 * first.rows);
    probed_shapes_ = std::move(shapes);
    gathered.probe = probe_;
  }

  std::shared_ptr<Batch> fall_back(const Call& call, Goal goal, const CaptureError& refusal) {
    if (!call.chain) {
      fail<CaptureError>(refusal.what(), "\nOr write the model as a Sequential, whose layers run ",
                         "as they are with compile=False.");
    }
    if (site->coordinator && site->residence.is_settled()) {
      fail<CaptureError>(refusal.what(), "\nOr pass compile=False. The processes hold their ",
                         "parameters already, so they cannot turn to eager stages now.");
    }
    std::shared_ptr<Batch> batch;
    try {
      call.subject.rewind();
      batch = bind_to(eager_, call, goal);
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
  std::string probed_shapes_;
  OutputShapes probe_;
};

Engine::Engine(const PipelineOptions& options, const std::optional<Group>& launched)
    : state_(std::make_unique<State>(Settings(options, launched))) {}

Engine::~Engine() = default;

void Engine::prepare(const Call& given) {
  const Call call = state_->over_replicas(given);
  state_->together(call, Scope::replicas, [&] {
    const Call own = with_copies(call);
    const std::shared_ptr<Batch> batch = state_->bind(own, Goal::loss);
    if (batch->keeps_tensors()) {
      Gradients unused(state_->site->gradient_buffers);
      step_and_sum(own, *batch, 1, unused);
    }
    if (state_->site->coordinator) batch->sync({.topic = "finishing"});
    state_->compiled.note_peaks(batch->peak_bytes());
  });
}

at::Tensor Engine::step(const Call& call, double loss_scale) {
  return handed_back(state_->step(state_->over_replicas(call), loss_scale).value, call,
                     state_->site->settings);
}

at::Tensor Engine::accumulate(const std::vector<Call>& batches, double loss_scale) {
  Call call = batches.at(0);
  for (const Call& batch : batches) call.batches.push_back(&batch);
  graph::Tensors losses = state_->step(call, loss_scale).each;
  for (at::Tensor& loss : losses)
    loss = handed_back(loss, call, state_->site->settings).reshape({});
  return at::stack(losses);
}

void Engine::verify(const Call& call, std::optional<double> tolerance) {
  Site& site = *state_->site;
  state_->together(call, Scope::pipeline, [&] {
    std::optional<dispatch::GeneratorRewind> rewind(dispatch::default_generator());
    const auto rewind_in_turn = c10::make_scope_exit([&] {
      const auto turn = dispatch::lock_generator();
      rewind.reset();
    });
    if (tolerance && !(*tolerance >= 0))
      fail<ArgumentError>(call.name, ": tolerance is ", *tolerance,
                          ". Pass a relative error of 0 or more.");
    const Call own = with_copies(call);
    const std::shared_ptr<Batch> batch = state_->bind(own, Goal::loss);
    Gradients gradients(site.gradient_buffers);
    const Loss loss = step_and_sum(own, *batch, 1, gradients);
    compare_with_unsplit(call, *batch, state_->seed, loss, gradients, tolerance);
  });
}

Forwarded Engine::forward(const Call& call) {
  const bool is_local = state_->site->coordinator == nullptr && first_sharded(call) == nullptr;
  Forwarded result;
  state_->together(call, Scope::pipeline, [&] {
    const c10::AutoGradMode mode(is_local && c10::GradMode::is_enabled());
    result = state_->forward(call);
  });
  if (!is_local) forbid_backward(call, result.outputs);
  return result;
}

void Engine::withdraw(const std::string& caller, const std::string& reason, bool is_apart) {
  if (!state_->site->coordinator) return;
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

std::shared_ptr<void> Engine::gather(const Call& call) {
  struct Whole {
    std::optional<StaleAccess> access;
    std::optional<FetchedWeights> fetched_weights;
  };
  Site& site = *state_->site;
  auto whole = std::make_shared<Whole>();
  if (!site.coordinator || !site.residence.is_settled()) return whole;
  state_->together(call.name, Scope::pipeline, [&] {
    const graph::Subject& subject = call.subject;
    whole->access.emplace(subject.state);
    catch_up(call.name, site.coordinator.get(), site.residence.holdings(), subject.state);
    whole->fetched_weights.emplace(
        *site.coordinator, site.residence.holdings(), subject.state,
        everything_everywhere(subject.parameters, site.coordinator->ranks()));
    note_borrowed(subject.state);
    site.coordinator->sync({.topic = "finishing"});
  });
  state_->gathered = whole;
  return whole;
}

// By the mesh, since between calls the coordinator counts only the replicas that shared the last
// one.
bool Engine::joins_replicas() const {
  const Settings& settings = state_->site->settings;
  const std::optional<int> axis = settings.mesh ? settings.mesh->axis("dp") : std::nullopt;
  return axis && settings.mesh->shape()[*axis] > 1 && !settings.per_microbatch;
}

std::vector<std::string> Engine::tell_replicas(const std::string& caller,
                                               const std::string& bytes) {
  std::vector<std::string> all;
  state_->together(caller, Scope::replicas, [&] {
    Coordinator::SyncPoint point{.topic = "joining the replicas' lists",
                                 .to_replicas = {.text = bytes}};
    for (comm::Message& each : state_->site->coordinator->sync(std::move(point)).replicas)
      all.push_back(std::move(each.text));
  });
  return all;
}

bool Engine::spans_processes() const {
  return state_->site->coordinator && state_->site->coordinator->ranks() > 1;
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

int64_t Engine::load(std::string_view caller, c10::function_ref<int64_t()> read) {
  const Residence& residence = state_->site->residence;
  residence.check_aliases(caller, /*will_load=*/true);
  const int64_t steps = state_->steps = read();
  const StaleAccess access(residence.holdings().parameters());
  residence.take_custody(/*were_loaded=*/true);
  return steps;
}

void Engine::with_team(const std::string& caller, std::vector<checkpoint::Entry>& entries,
                       const std::function<void(const checkpoint::Team&)>& work) {
  Site& site = *state_->site;
  state_->check_settled(caller);
  state_->together(caller, Scope::replicas, [&] {
    const StaleAccess access(site.residence.holdings().parameters());
    site.residence.share_out(caller, entries);
    if (!site.coordinator) {
      work({});
      return;
    }
    Coordinator& coordinator = *site.coordinator;
    const auto busy = site.keep_busy();
    work({.rank = (((coordinator.replica() * coordinator.shards()) + coordinator.shard()) *
                   coordinator.ranks()) +
                  coordinator.rank(),
          .size = coordinator.replicas() * coordinator.shards() * coordinator.ranks(),
          .sync = [&](const std::string& said) {
            return coordinator.tell_all("the checkpoint", said);
          }});
  });
}

}  // namespace headrace::pipeline
