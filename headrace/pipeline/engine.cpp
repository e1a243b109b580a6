#include "headrace/pipeline/engine.h"

#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <iostream>
#include <set>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/compiled/stages.h"
#include "headrace/pipeline/eager/stages.h"
#include "headrace/pipeline/gradient_sums.h"
#include "headrace/pipeline/layout_choice.h"
#include "headrace/pipeline/placement.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/pipeline/start.h"
#include "headrace/pipeline/verification.h"
#include "headrace/runtime/loop.h"
#include "headrace/runtime/parameters.h"
#include "headrace/runtime/stale.h"
#include "headrace/schedule/trace.h"

namespace headrace::pipeline {

void StepTrace::write(const std::filesystem::path& path, const Plan& plan) const {
  std::vector<std::vector<Action>> rows = runtime::repeated(plan.schedule, microbatches).rows();
  const schedule::TraceOptions options{.unit = schedule::TimeUnit::seconds,
                                       .stage_labels = plan.labels_of_stages()};
  schedule::write_trace(path, Schedule(std::move(rows), plan.schedule.name()), timeline, options);
}

using graph::Goal;
using Scope = runtime::Coordinator::Scope;

namespace {

// Where ranks have devices, results come back to that of the batch.
at::Tensor handed_back(const at::Tensor& result, const Call& call, const Settings& settings) {
  if (settings.devices.empty()) return result;
  return dispatch::bring_to(result, call.batches.empty() || call.inputs.empty()
                                        ? first_split(call).tensor.device()
                                        : call.inputs[0].tensor.device());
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

// The model may write to its arguments.
Call with_copies(Call call) {
  for (Input& input : call.inputs) input.tensor = independent_copy(input.tensor);
  return call;
}

}  // namespace

class Engine::State {
 public:
  State(Settings given, checkpoint::Conversion conversion)
      : settings(std::make_shared<const Settings>(std::move(given))),
        executor(std::make_shared<runtime::Executor>(settings->executor_options())),
        coordinator(executor->coordinator()),
        parameters(settings->weights, std::move(conversion), coordinator,
                   settings->fully_shard ? settings->mesh : std::nullopt),
        compiled(executor, settings, parameters),
        eager_(executor, settings, parameters),
        stages_(settings->compile ? static_cast<Stages*>(&compiled) : &eager_) {
    if (settings->compile && settings->mixes_device_types()) {
      fail<ArgumentError>("Pipeline: compiled stages need devices of one type, but devices names ",
                          join(settings->devices), ". Pass compile=False.");
    }
  }

  // Runs one call.
  void together(const std::string& name, Scope scope, c10::function_ref<void()> work) const {
    const auto lock = executor->lock();
    if (!gathered.expired())
      fail(name, ": it cannot be called inside gathered(). Leave that first.");
    if (scope == Scope::pipeline && parameters.spans_replicas()) scope = Scope::weights;
    coordinator ? coordinator->call(name, scope, work) : work();
  }

  // Messages from other processes arrive on the current device.
  void attempt(const Call& call, Scope scope, c10::function_ref<void()> work) {
    together(call.name, scope, [&] {
      const auto during = parameters.begin_call(call.name, call.subject.state);
      c10::OptionalDeviceGuard current;
      if (coordinator) {
        const std::vector<c10::Device> devices = accelerators_of(call, *settings);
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
    const auto lock = executor->lock();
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
      if (!cause || executor->replicas() > 1 || versions != versions_now()) throw;
      eager_.keep_whole(call, *cause);
    }
    call.subject.rewind();
    // If the whole batch fails too, the fault was not in its split.
    auto after_failure = c10::make_scope_exit([&] { eager_.split_again(call); });
    attempt(call, scope, work);
    after_failure.release();
  }

  std::shared_ptr<Batch> bind(const Call& call, Goal goal, runtime::Facts facts = {}) {
    if (goal == Goal::loss && !c10::GradMode::is_enabled()) {
      fail<ArgumentError>(call.name, ": grad mode is off, so there would be no gradients. To ",
                          "evaluate, call the pipeline itself.");
    }
    check_sharding(call, coordinator);
    const Start start = coordinator != nullptr ? agree_on(call, std::move(facts), *coordinator)
                                               : Start{.seed = dispatch::next_seed()};
    seed = start.seed;
    parameters.take_in_buffers(call.name, call.subject,
                               [&] { return checkpoint::entries_of(call.stored()); });
    const auto drop_outdated_trace =
        c10::make_scope_exit([this, before = plan() != nullptr ? plan()->stages.data() : nullptr] {
          if (plan() != nullptr && plan()->stages.data() != before) last_step.reset();
        });
    std::shared_ptr<Batch> batch;
    try {
      batch = bind_to(*stages_, call, goal, start);
    } catch (const NeedsEagerStages& refusal) {
      batch = fall_back(call, goal, start, refusal);
    }
    batch->set_streams(comm::Streams(accelerators_of(call, *settings)));
    return batch;
  }

  void commit(const Call& call, Batch& batch) const {
    batch.consume_seed();
    std::vector<graph::NamedTensor> written = batch.commit();
    if (coordinator) {
      runtime::share_buffers(*coordinator, std::move(written), stages_ == &compiled,
                             (batch.local_shards ? *batch.local_shards : call).subject.state);
    }
  }

  Loss step_and_sum(const Call& call, Batch& batch, double loss_scale,
                    runtime::Gradients& gradients) const {
    std::optional<GradientSums> sums;
    if (coordinator != nullptr)
      sums.emplace(*coordinator, parameters.holdings(),
                   batch.local_shards ? *batch.local_shards : call, batch, gradients);
    Loss loss = batch.step(loss_scale, gradients);
    if (sums) sums->complete();
    batch.add_own_terms(gradients, &parameters);
    if (sums) sums->keep_shards();
    if (sums && has_scaler_) sums->spread_overflow();
    return loss;
  }

  Loss step(const Call& call, double loss_scale, runtime::Facts facts = {}) {
    Loss loss;
    facts.push_back({.subject = "loss_scale", .value = std::to_string(loss_scale)});
    together(call, Scope::replicas, [&] {
      std::shared_ptr<Batch> batch = bind(call, Goal::loss, facts);
      has_scaler_ |= loss_scale != 1;
      runtime::Gradients gradients(executor->gradient_buffers());
      loss = step_and_sum(call, *batch, loss_scale, gradients);
      executor->commit(gradients, loss.correction, batch->streams());
      if (batch->local_shards) assemble_gradients(call, *batch->local_shards);
      commit(call, *batch);
      last_step = {.timeline = batch->timeline(),
                   .microbatches = static_cast<int>(batch->microbatches())};
      compiled.note_peaks(batch->peak_bytes());
      batch.reset();
      if (parameters.spans_replicas()) {
        parameters.commit_gradients();
        coordinator->sync({.topic = "finishing"});
      }
      parameters.mark_stale(/*were_loaded=*/false);
      ++steps;
    });
    return loss;
  }

  // For batches that all replicas were given. Each runs its share, or with too few all of them.
  graph::Tensors step_with_share(const Call& call, double loss_scale) {
    const auto replicas = static_cast<size_t>(coordinator->replica_peers().ranks());
    const size_t stride = call.batches.size() < replicas ? 1 : replicas;
    const size_t first = coordinator->replica() % stride;
    Call own = *call.batches[first];
    own.is_on_all_replicas = true;
    own.has_even_shares = call.batches.size() % stride == 0;
    std::string checksums;
    for (size_t i = 0; i < call.batches.size(); ++i) {
      if (i % stride == first) own.batches.push_back(call.batches[i]);
      for (const Input& input : call.batches[i]->inputs)
        checksums += runtime::checksum_of(input.tensor);
    }
    graph::Tensors each =
        step(own, loss_scale * static_cast<double>(stride) / static_cast<double>(replicas),
             {{.subject = "the checksum of the batches", .value = runtime::checksum(checksums)}})
            .each;
    if (stride == 1) return each;
    graph::Tensors all(call.batches.size());
    together(call.name, Scope::replicas, [&] {
      const runtime::Messages heard =
          coordinator->sync({.topic = "sharing losses", .to_replicas = {.tensors = each}}).replicas;
      for (size_t i = 0; i < all.size(); ++i)
        all[i] = heard[i % stride].tensors.at(i / stride).to(each[0].device());
    });
    return all;
  }

  // The call, with the rows of all replicas as one batch unless each micro-batch is one.
  [[nodiscard]] Call over_replicas(Call call) const {
    call.joins_replicas = !settings->per_microbatch;
    call.is_on_all_replicas = settings->choice.has_value();
    return call;
  }

  Forwarded forward(const Call& call) {
    const std::shared_ptr<Batch> batch = bind(call, Goal::outputs);
    Gathered gathered = batch->forward();
    add_probe(call, gathered);
    for (Outputs& outputs : gathered.microbatches) {
      for (Output& output : outputs.tensors)
        output.tensor = handed_back(output.tensor, call, *settings);
    }
    const Joining joining(call, gathered, settings->reduction);
    warn_once(joining.warning());
    commit(call, *batch);
    make_differentiable(batch, gathered);
    return {.outputs = joining.join(gathered), .structure = gathered.microbatches[0].structure};
  }

  [[nodiscard]] const Plan* plan() const { return stages_->plan(); }

  void check_settled(std::string_view caller) const {
    if (!coordinator || parameters.is_settled()) return;
    fail(caller, ": which parameters a process holds is not known before there is a plan. Call ",
         "prepare first, with a batch.");
  }

  const std::shared_ptr<const Settings> settings;
  const std::shared_ptr<runtime::Executor> executor;
  runtime::Coordinator* const coordinator;  // null if this process runs all ranks
  runtime::Parameters parameters;
  CompiledStages compiled;
  std::optional<StepTrace> last_step;  // under the present plan
  std::atomic<int64_t> steps = 0;
  uint64_t seed = 0;  // of the running call
  std::weak_ptr<void> gathered;

 private:
  std::shared_ptr<Batch> bind_to(Stages& stages, const Call& call, Goal goal,
                                 const Start& start) const {
    if (!call.batches.empty())
      return stages.bind_separate(call, goal, chunks_of_batches(call, seed));
    if (!settings->per_microbatch)
      return stages.bind_whole(call, goal, seed, start.replicas_inputs);
    return stages.bind_separate(call, goal, split(call, settings->microbatches, seed));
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

  std::shared_ptr<Batch> fall_back(const Call& call, Goal goal, const Start& start,
                                   const CaptureError& refusal) {
    if (!call.chain) {
      fail<CaptureError>(refusal.what(), "\nOr write the model as a Sequential, whose layers run ",
                         "as they are with compile=False.");
    }
    if (settings->choice) throw refusal;
    if (coordinator && parameters.is_settled()) {
      fail<CaptureError>(refusal.what(), "\nOr pass compile=False. The processes hold their ",
                         "parameters already, so they cannot turn to eager stages now.");
    }
    std::shared_ptr<Batch> batch;
    try {
      call.subject.rewind();
      batch = bind_to(eager_, call, goal, start);
    } catch (const ArgumentError& error) {
      fail<CaptureError>(refusal.what(), "\nNor can it run eagerly. ", error.what());
    }
    stages_ = &eager_;
    compiled.forget_captures();
    warn_once(concat("Pipeline: the model's layers will run eagerly, once per micro-batch. ",
                     "Pass compile=False to say so.\n", refusal.what()));
    return batch;
  }

  // Does nothing for an empty message.
  void warn_once(std::string_view message) {
    if (!message.empty() && warnings_.emplace(message).second) warn(std::string(message));
  }

  EagerStages eager_;
  Stages* stages_;
  std::string probed_shapes_;
  OutputShapes probe_;
  bool has_scaler_ = false;  // some step has had a `loss_scale`
  std::set<std::string> warnings_;
};

Engine::Engine(const PipelineOptions& options, const std::optional<Group>& launched,
               checkpoint::Conversion conversion)
    : open_options_(options.mesh.planned ? std::optional(options) : std::nullopt),
      picks_mesh_(options.mesh.planned.has_value()),
      conversion_(std::move(conversion)),
      state_(std::make_shared<State>(
          picks_mesh_ ? provisional_settings(options, launched) : Settings(options, launched),
          conversion_)) {}

Engine::~Engine() { leave_save(std::uncaught_exceptions() > 0); }

void Engine::choose_layout(const Call& call, Goal goal) {
  if (!picks_mesh_) return;
  const std::shared_ptr<State> provisional = state_;
  const auto lock = provisional->executor->lock();
  if (!open_options_) return;
  std::optional<Decision> decision;
  provisional->together(call.name, Scope::replicas, [&] {
    runtime::Coordinator* coordinator = provisional->coordinator;
    if (coordinator != nullptr) agree_on(call, {}, *coordinator);
    decision =
        pipeline::choose_layout(call, goal, *open_options_, *provisional->settings, coordinator);
    if (coordinator != nullptr) coordinator->sync({.topic = "finishing"});
  });
  decision->shard();
  state_ = std::make_shared<State>(std::move(decision->settings), conversion_);
  state_->steps = provisional->steps.load();
  open_options_.reset();
}

void Engine::prepare(const Call& given) {
  choose_layout(given, Goal::loss);
  const Call call = state_->over_replicas(given);
  state_->together(call, Scope::replicas, [&] {
    const Call own = with_copies(call);
    const std::shared_ptr<Batch> batch = state_->bind(own, Goal::loss);
    if (batch->keeps_tensors()) {
      runtime::Gradients unused(state_->executor->gradient_buffers());
      state_->step_and_sum(own, *batch, 1, unused);
    }
    std::vector<int64_t>& peaks = batch->peak_bytes();
    if (runtime::Coordinator* coordinator = state_->coordinator) {
      const std::string own = peaks.empty() ? "" : std::to_string(peaks[coordinator->rank()]);
      runtime::take_numbers(
          coordinator->sync({.topic = "finishing", .to_pipeline = {{.text = own}}}).pipeline,
          peaks);
    }
    state_->compiled.note_peaks(batch->peak_bytes());
  });
}

at::Tensor Engine::step(const Call& call, double loss_scale) {
  choose_layout(call, Goal::loss);
  return handed_back(state_->step(state_->over_replicas(call), loss_scale).value, call,
                     *state_->settings);
}

at::Tensor Engine::accumulate(const std::vector<Call>& batches, double loss_scale) {
  Call call = batches.at(0);
  for (const Call& batch : batches) call.batches.push_back(&batch);
  choose_layout(call, Goal::loss);
  const bool deals = state_->settings->choice && state_->settings->has_replicas();
  graph::Tensors losses =
      deals ? state_->step_with_share(call, loss_scale) : state_->step(call, loss_scale).each;
  for (at::Tensor& loss : losses) loss = handed_back(loss, call, *state_->settings).reshape({});
  return at::stack(losses);
}

void Engine::verify(const Call& call, std::optional<double> tolerance) {
  choose_layout(call, Goal::loss);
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
    runtime::Gradients gradients(state_->executor->gradient_buffers());
    const Loss loss = state_->step_and_sum(own, *batch, 1, gradients);
    compare_with_unsplit(call, *batch, state_->parameters, state_->seed, loss, gradients,
                         tolerance);
    if (state_->coordinator != nullptr) state_->coordinator->sync({.topic = "finishing"});
  });
}

Forwarded Engine::forward(const Call& call) {
  choose_layout(call, Goal::outputs);
  const bool is_local = state_->coordinator == nullptr && first_sharded(call) == nullptr;
  Forwarded result;
  state_->together(call, Scope::pipeline, [&] {
    const c10::AutoGradMode mode(is_local && c10::GradMode::is_enabled());
    result = state_->forward(call);
  });
  if (!is_local) forbid_backward(call, result.outputs);
  return result;
}

void Engine::withdraw(const std::string& caller, const std::string& reason, bool is_apart) {
  if (!state_->coordinator) return;
  try {
    state_->together(caller, is_apart ? Scope::pipeline : Scope::replicas, [&] { fail(reason); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller has its own to throw
  }
}

std::vector<graph::NamedTensor> Engine::held(std::string_view caller,
                                             std::vector<graph::NamedTensor> parameters) const {
  state_->check_settled(caller);
  return state_->parameters.held(caller, std::move(parameters));
}

at::Tensor Engine::clip_grad_norm(std::vector<graph::NamedTensor> parameters,
                                  double max_norm) const {
  const std::string caller = "Pipeline.clip_grad_norm";
  parameters = held(caller, std::move(parameters));
  at::Tensor norm;
  state_->together(caller, Scope::pipeline,
                   [&] { norm = state_->parameters.clip_grad_norm(parameters, max_norm); });
  return norm;
}

std::shared_ptr<void> Engine::gather(const Call& call) {
  std::shared_ptr<void> whole;
  state_->parameters.check_read(call.name);
  if (state_->coordinator == nullptr || !state_->parameters.is_settled())
    return std::make_shared<char>();
  state_->together(call.name, Scope::pipeline, [&] {
    whole = state_->parameters.gather(call.name, call.subject);
    state_->coordinator->sync({.topic = "finishing"});
  });
  state_->gathered = whole;
  return whole;
}

// By the mesh, since between calls the coordinator counts only the replicas that shared the last
// one.
bool Engine::joins_replicas() const {
  return !picks_mesh_ && state_->settings->has_replicas() && !state_->settings->per_microbatch;
}

std::vector<std::string> Engine::tell_replicas(const std::string& caller,
                                               const std::string& bytes) {
  std::vector<std::string> all;
  state_->together(caller, Scope::replicas, [&] {
    runtime::Coordinator::SyncPoint point{.topic = "joining the replicas' lists",
                                          .to_replicas = {.text = bytes}};
    for (comm::Message& each : state_->coordinator->sync(std::move(point)).replicas)
      all.push_back(std::move(each.text));
  });
  return all;
}

bool Engine::spans_processes() const {
  return state_->coordinator != nullptr && state_->coordinator->ranks() > 1;
}

const Plan& Engine::plan() const {
  // A layer may ask, while its call holds the lock.
  const auto lock =
      state_->executor->is_rank_thread() ? runtime::Executor::Lock() : state_->executor->lock();
  if (state_->plan() == nullptr) {
    fail("Pipeline.plan: there is no plan before the first batch. Call prepare or step first.");
  }
  return *state_->plan();
}

void Engine::trace(const std::filesystem::path& path) const {
  const auto lock = state_->executor->lock();
  if (!state_->last_step) fail("Pipeline.trace: there is no step to show yet. Call step first.");
  state_->last_step->write(path, plan());
}

void Engine::recapture() {
  const auto lock = state_->executor->lock();
  state_->compiled.forget_captures();
}

int64_t Engine::steps() const { return state_->steps; }

void Engine::with_team(const std::string& caller, std::vector<checkpoint::Entry>& entries,
                       const std::function<void(const checkpoint::Team&)>& work) {
  state_->check_settled(caller);
  state_->together(caller, Scope::replicas, [&] {
    const runtime::StaleAccess access(state_->parameters.holdings().parameters());
    state_->parameters.share_out(caller, entries);
    if (!state_->coordinator) {
      if (open_options_) open_options_->weights.reset();  // which have all been read
      work({});
      return;
    }
    runtime::Coordinator& coordinator = *state_->coordinator;
    const auto busy = state_->executor->keep_busy();
    work({.rank = (((coordinator.replica() * coordinator.shards()) + coordinator.shard()) *
                   coordinator.ranks()) +
                  coordinator.rank(),
          .size = coordinator.replicas() * coordinator.shards() * coordinator.ranks(),
          .sync = [&](const std::string& said) {
            return coordinator.tell_all("the checkpoint", said);
          }});
  });
}

void Engine::save(checkpoint::Request request, bool in_background) {
  finish_save(request.caller);
  with_team(request.caller, request.entries, [&](const checkpoint::Team& team) {
    if (in_background) {
      saving_.emplace(request, steps(), team, state_->settings->timeout);
    } else {
      checkpoint::save(request, steps(), team);
    }
  });
}

int64_t Engine::load(checkpoint::Request request) {
  finish_save(request.caller);
  with_team(request.caller, request.entries, [&](const checkpoint::Team& team) {
    state_->steps = checkpoint::load(request, team);
    state_->parameters.mark_stale(/*were_loaded=*/true);
  });
  return steps();
}

void Engine::finish_save(const std::string& caller) {
  const auto lock = state_->executor->lock();
  if (!saving_) return;
  state_->together(caller, Scope::replicas, [&] {
    const auto busy = state_->executor->keep_busy();
    std::exchange(saving_, std::nullopt)->wait();
    if (state_->coordinator != nullptr) state_->coordinator->tell_all("the last save", "");
  });
}

void Engine::leave_save(bool has_lost_rank) noexcept {
  if (!saving_) return;
  if (has_lost_rank) saving_->abandon();
  try {
    std::exchange(saving_, std::nullopt)->wait();
  } catch (const std::exception& error) {
    std::cerr << "Headrace: a save in the background has failed. " << error.what() << '\n';
  }
}

void Engine::show(const Call& call, const std::vector<NamedTensors>& groups,
                  const std::function<void(size_t, const NamedTensors&)>& visit) {
  state_->together(call.name, Scope::replicas, [&] {
    const auto busy = state_->executor->keep_busy();
    state_->parameters.show(call.name, call.subject.state, groups, visit);
  });
}

}  // namespace headrace::pipeline
