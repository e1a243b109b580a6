// In a call the ranks declare their stages, run their programs and complete the gradients. Replicas
// sync between those, when each pipeline has either finished or failed as a whole.
#include "headrace/pipeline/local/runner.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <unordered_map>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/modes.h"
#include "headrace/pipeline/local/task.h"
#include "headrace/pipeline/settings.h"
#include "headrace/runtime/buckets.h"
#include "headrace/runtime/executor.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/records.h"

namespace headrace::pipeline {
namespace {

using NamedByRank = std::vector<std::vector<graph::NamedTensor>>;

runtime::Messages swap_named(runtime::Coordinator& coordinator, std::string_view topic,
                             const NamedByRank& by_rank,
                             const std::exception_ptr& error = nullptr) {
  runtime::Coordinator::SyncPoint point{.topic = topic};
  for (const auto& tensors : by_rank) {
    point.to_pipeline.push_back(error ? comm::Message{.error = error}
                                      : runtime::pack_named(tensors));
  }
  runtime::Messages gathered = coordinator.sync_pipeline(std::move(point));
  if (error) std::rethrow_exception(error);  // a rank that is alone hears nothing
  return gathered;
}

// A rank's own sum may still be on its way to the others, so it is not added to.
void give_copy(runtime::Gradients& gradients, const at::Tensor& weight, const at::Tensor& sum) {
  if (sum.defined()) gradients.give_sum(weight, dispatch::copy_to(sum, weight.device()));
}

}  // namespace

void scale_gradients(runtime::Gradients& gradients, const graph::Tensors& tensors, double factor) {
  if (factor == 1) return;
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor sum = gradients.take_sum(tensor);
    if (sum.defined()) gradients.give_sum(tensor, sum.mul_(factor));
  }
}

void average_over_replicas(runtime::Coordinator& replicas,
                           const std::vector<graph::NamedTensor>& weights,
                           runtime::Gradients& gradients, const std::exception_ptr& error) {
  const c10::NoGradGuard no_grad;
  runtime::Coordinator::SyncPoint opening{.topic = "averaging gradients",
                                          .to_pipeline = {{.error = error}}};
  graph::Tensors tensors;
  for (const graph::NamedTensor& weight : weights) {
    opening.facts.push_back(runtime::fact_of(weight));
    tensors.push_back(weight.tensor);
  }
  replicas.sync(std::move(opening));
  if (error) std::rethrow_exception(error);
  scale_gradients(gradients, tensors, 1.0 / replicas.ranks());
  compile::Arena unused;
  std::vector<runtime::Buckets::Entry> entries;
  for (const at::Tensor& tensor : tensors) entries.push_back({.tensor = tensor, .is_summed = true});
  runtime::Buckets buckets(replicas.pipeline_peers(), std::move(entries), unused);
  std::vector<schedule::Use> uses;
  uses.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i)
    uses.push_back({.payload = buckets.gradient(i).value()});
  buckets.expect(std::move(uses), 0, &gradients);
  buckets.finish();
  comm::Message sparse;
  for (const at::Tensor& tensor : tensors) sparse.tensors.push_back(gradients.take_sum(tensor));
  sparse.tensors.push_back(buckets.lacking());
  const runtime::Messages gathered =
      replicas.sync_pipeline({.topic = "summing sparse gradients", .to_pipeline = {sparse}});
  buckets.hand_back(gathered);
  for (const comm::Message& message : gathered) {
    for (size_t i = 0; i < tensors.size(); ++i)
      give_copy(gradients, tensors[i], message.tensors[i]);
  }
}

SharedWeights::SharedWeights(const std::vector<graph::NamedTensor>& own, int rank,
                             const std::vector<Declaration>& declarations) {
  std::unordered_map<std::string_view, std::vector<int>> holders;
  for (int each = 0; each < std::ssize(declarations); ++each) {
    for (const std::string& name : declarations[each].names) holders[name].push_back(each);
  }
  for (const auto& [name, weight] : own) {
    if (holders[name] != std::vector{rank}) shared_[name] = {weight, holders[name]};
  }
}

void SharedWeights::broadcast_state(runtime::Coordinator& coordinator) const {
  const c10::NoGradGuard no_grad;
  NamedByRank by_rank(coordinator.ranks());
  for (const auto& [name, shared] : shared_) {
    if (shared.holders[0] != coordinator.rank()) continue;
    for (const int rank : std::span(shared.holders).subspan(1)) {
      by_rank[rank].push_back({.name = name, .tensor = shared.weight});
    }
  }
  for (const comm::Message& message : swap_named(coordinator, "copying shared weights", by_rank)) {
    for (const auto& [name, values] : runtime::unpack_named(message))
      shared_.at(name).weight.copy_(values);
  }
}

void SharedWeights::sum(runtime::Coordinator& coordinator, runtime::Gradients& gradients,
                        const std::exception_ptr& error) const {
  const c10::NoGradGuard no_grad;
  NamedByRank by_rank(coordinator.ranks());
  for (const auto& [name, shared] : shared_) {
    const at::Tensor part = gradients.take_sum(shared.weight);
    if (!part.defined()) continue;
    for (const int rank : shared.holders) by_rank[rank].push_back({.name = name, .tensor = part});
  }
  for (const comm::Message& message :
       swap_named(coordinator, "summing gradients", by_rank, error)) {
    for (const auto& [name, part] : runtime::unpack_named(message)) {
      const at::Tensor& weight = shared_.at(name).weight;
      if (weight.requires_grad()) give_copy(gradients, weight, part);
    }
  }
}

namespace {

// Even a rank that is alone has a mesh here.
runtime::Executor::Options options_over(const Group& group, double timeout,
                                        std::optional<Schedule> schedule = {}) {
  PipelineOptions given{.group = group, .timeout = timeout};
  if (schedule) given.schedule = std::move(*schedule);
  Settings settings(given);
  settings.mesh = Mesh({group.size()}, {"pp"}, group);
  runtime::Executor::Options options = settings.executor_options();
  options.keeps_callers_thread = true;
  return options;
}

std::exception_ptr attempt_call(runtime::Coordinator& coordinator, const std::string& name,
                                c10::function_ref<void()> work) {
  try {
    coordinator.call(name, runtime::Coordinator::Scope::replicas, work);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

struct LocalRunner::State {
  State(Schedule given, const Group& group, double timeout)
      : schedule(std::move(given)), executor(options_over(group, timeout, schedule)) {}

  Schedule schedule;
  runtime::Executor executor;
  std::optional<runtime::Coordinator> replicas;
  bool is_acquainted = false;
  std::atomic<bool> is_running = false;
};

class LocalRunner::Step {
 public:
  Step(State& state, std::string name, bool trains)
      : state_(state), coordinator_(*state.executor.coordinator()), name_(std::move(name)) {
    if (trains) gradients_.emplace(state.executor.gradient_buffers());
  }

  void run(const std::function<LocalBatch()>& describe) {
    std::exception_ptr error = attempt_call(coordinator_, name_, [&] { run_pipeline(describe); });
    if (gradients_) error = join_replicas(error);
    if (error) std::rethrow_exception(error);
    if (!gradients_) return;
    state_.executor.commit(*gradients_, 1, {});
  }

 private:
  void run_pipeline(const std::function<LocalBatch()>& describe) {
    batch_ = describe();
    std::vector<c10::Device> devices;
    devices.reserve(batch_.stages.size());
    for (LocalStage& stage : batch_.stages) {
      devices.push_back(stage.device = comm::resolved(stage.device));
    }
    device_.reset_device(devices.at(0));  // on which messages arrive
    declare();
    LocalContext context{.batch = batch_, .stages = wire_stages()};
    if (gradients_) context.gradients = &*gradients_;
    const runtime::Tasks tasks = make_tasks(context);
    gradients_ ? run_sheltered(tasks) : execute(tasks, runtime::Passes::forward);
    batch_.finish();
    const runtime::Messages gathered = coordinator_.sync_pipeline(
        {.topic = "finishing",
         .to_pipeline = {{.text = runtime::encode(std::vector{context.weighing.factor()})}}});
    if (!gradients_) return;
    const comm::Message& last = gathered[state_.schedule.placement().back()];
    scale_gradients(*gradients_, gradients_->tensors(),
                    runtime::decode<std::vector<double>>(last.text)[0]);
    if (!has_replicas()) shared_.sum(coordinator_, *gradients_);
  }

  void declare() {
    Declaration own{.microbatches = batch_.microbatches,
                    .has_replicas = state_.replicas.has_value()};
    for (const LocalStage& stage : batch_.stages)
      own.sources.emplace_back(stage.index, stage.sources);
    for (const graph::NamedTensor& weight : batch_.named) own.names.push_back(weight.name);
    const auto option = [](const char* subject, bool holds, const char* yes, const char* no) {
      return runtime::Fact{
          .about = runtime::Fact::About::options, .subject = subject, .value = holds ? yes : no};
    };
    runtime::Facts facts{option("loss_fn", gradients_.has_value(), "given", "not given")};
    if (gradients_) facts.push_back(option("scale_grads", batch_.averages, "true", "false"));
    for (const comm::Message& message :
         coordinator_.sync_pipeline({.topic = "starting",
                                     .facts = facts,
                                     .to_pipeline = {{.text = runtime::encode(own)}}})) {
      declarations_.push_back(runtime::decode<Declaration>(message.text));
    }
    shared_ = SharedWeights(batch_.named, coordinator_.rank(), declarations_);
    if (state_.is_acquainted) return;
    shared_.broadcast_state(coordinator_);
    coordinator_.decide("telling alarms apart", [] { return std::string(); });
    state_.is_acquainted = true;
  }

  [[nodiscard]] bool has_replicas() const {
    return std::ranges::any_of(declarations_, &Declaration::has_replicas);
  }

  [[nodiscard]] int count_microbatches() const {
    const comm::Communicator& peers = coordinator_.pipeline_peers();
    std::optional<std::pair<int, int>> first;  // a rank and its count
    for (int rank = 0; rank < coordinator_.ranks(); ++rank) {
      const std::optional<int> count = declarations_[rank].microbatches;
      if (!count) continue;
      if (!first) first = {rank, *count};
      if (*count == first->second) continue;
      fail<ArgumentError>(name_, ": the inputs have rows for ",
                          counted(first->second, "micro-batch"), " on rank ",
                          peers.world_rank(first->first), " but for ", *count, " on rank ",
                          peers.world_rank(rank), ". Pass parts of the same batch.");
    }
    return first ? first->second : state_.schedule.microbatches();
  }

  [[nodiscard]] std::vector<LocalContext::Stage> wire_stages() const {
    std::vector<LocalContext::Stage> stages(state_.schedule.stages());
    for (const Declaration& declaration : declarations_) {
      for (const auto& [to, sources] : declaration.sources) {
        for (const StageSource& source : sources) {
          stages.at(to).earlier.push_back(source.stage);
          stages.at(source.stage).later.push_back(to);
          stages.at(source.stage).wanted.push_back(source);
        }
      }
    }
    for (const LocalStage& stage : batch_.stages) stages.at(stage.index).own = &stage;
    return stages;
  }

  runtime::Tasks make_tasks(LocalContext& context) const {
    runtime::Tasks tasks(count_microbatches());
    for (int i = 0; i < std::ssize(tasks); ++i) {
      for (int stage = 0; stage < state_.schedule.stages(); ++stage) {
        tasks[i].push_back(std::make_unique<LocalTask>(context, stage, i));
      }
    }
    for (const auto [stage, pass, i] : state_.schedule.actions(coordinator_.rank())) {
      if (context.stages[stage].own == nullptr) {
        fail<ArgumentError>(name_, ": stage ", stage, " is this rank's, but was not given.");
      }
      if (gradients_ && pass == Pass::input_gradient && i < std::ssize(tasks)) {
        dynamic_cast<LocalTask&>(*tasks[i][stage]).split_backward();
      }
    }
    return tasks;
  }

  // Reentrant checkpoints and deferred weight passes write to `.grad` themselves. The latter may
  // count on one that the caller has made.
  void run_sheltered(const runtime::Tasks& tasks) {
    graph::Tensors expected;
    if (std::ranges::any_of(batch_.stages,
                            [](const auto& each) { return each.defer_weights != nullptr; })) {
      std::ranges::copy_if(batch_.weights, std::back_inserter(expected),
                           [](const at::Tensor& weight) { return weight.grad().defined(); });
    }
    const dispatch::GradientShelter shelter(batch_.weights);
    for (const at::Tensor& weight : expected) weight.mutable_grad() = at::zeros_like(weight);
    execute(tasks, runtime::Passes::both);
    for (const at::Tensor& weight : batch_.weights) {
      if (weight.grad().defined())
        gradients_->add(weight, runtime::Gradients::kNoStage, 0, weight.grad());
    }
  }

  void execute(const runtime::Tasks& tasks, runtime::Passes passes) {
    schedule::Timeline unused;
    state_.executor.run({.schedule = state_.schedule, .tasks = tasks, .passes = passes}, unused);
  }

  // Takes the pipeline's error, and returns that or one from another replica.
  std::exception_ptr join_replicas(const std::exception_ptr& own) {
    std::exception_ptr other;
    if (std::optional<runtime::Coordinator>& replicas = state_.replicas) {
      other = attempt_call(*replicas, name_, [&] {
        average_over_replicas(*replicas, batch_.replicated, gradients_.value(), own);
      });
    }
    if (own || !has_replicas()) return own;
    return attempt_call(coordinator_, name_,
                        [&] { shared_.sum(coordinator_, gradients_.value(), other); });
  }

  State& state_;
  runtime::Coordinator& coordinator_;
  std::string name_;
  LocalBatch batch_;
  c10::OptionalDeviceGuard device_;
  std::vector<Declaration> declarations_;  // by rank
  SharedWeights shared_;
  std::optional<runtime::Gradients> gradients_;
};

LocalRunner::LocalRunner(Schedule schedule, const Group& group,
                         const std::optional<Group>& replicas, double timeout)
    : state_(std::make_unique<State>(std::move(schedule), group, timeout)) {
  if (!replicas) return;
  runtime::Executor::Options options = options_over(*replicas, timeout);
  state_->replicas.emplace(options.mesh.value(), comm::Seconds(timeout), std::move(options.facts));
}

LocalRunner::~LocalRunner() = default;

void LocalRunner::run(const std::string& name, bool trains,
                      const std::function<LocalBatch()>& describe) {
  if (state_->is_running.exchange(true)) {
    fail(name, ": the schedule is running already. Make one call at a time.");
  }
  const auto finish = c10::make_scope_exit([&] {
    dispatch::clear_autocast_cache();
    state_->is_running = false;
  });
  const c10::AutoGradMode mode(trains);
  // A weight's cast is cached with or without a history, by the mode in which it was made.
  dispatch::clear_autocast_cache();
  Step(*state_, name, trains).run(describe);
}

}  // namespace headrace::pipeline
