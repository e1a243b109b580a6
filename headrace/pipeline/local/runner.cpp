// In a call the ranks declare their stages, run their programs and complete the gradients. Replicas
// sync between those, when each pipeline has either finished or failed as a whole.
#include "headrace/pipeline/local/runner.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/pipeline/distributed/link.h"
#include "headrace/pipeline/distributed/records.h"
#include "headrace/pipeline/distributed/stand_in.h"
#include "headrace/pipeline/interruption.h"
#include "headrace/pipeline/local/sums.h"
#include "headrace/pipeline/local/task.h"

namespace headrace::pipeline {
namespace {

// Even a rank that is alone has a mesh here.
Settings settings_over(const Group& group, double timeout, std::optional<Schedule> schedule = {}) {
  PipelineOptions options{.group = group, .timeout = timeout};
  if (schedule) options.schedule = std::move(*schedule);
  Settings settings(options);
  settings.mesh = Mesh({group.size()}, {"pp"}, group);
  return settings;
}

std::exception_ptr attempt_call(Coordinator& coordinator, const std::string& name,
                                c10::function_ref<void()> work) {
  try {
    coordinator.call(name, Coordinator::Scope::replicas, work);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

struct LocalRunner::Team {
  Team(Schedule given, const Group& group, double timeout)
      : schedule(std::move(given)), coordinator(settings_over(group, timeout, schedule)) {}

  Schedule schedule;
  Coordinator coordinator;
  std::optional<Coordinator> replicas;
  GradientBuffers buffers;
  Programs programs;
  bool is_acquainted = false;
  std::atomic<bool> is_running = false;
};

class LocalRunner::Call {
 public:
  Call(Team& team, std::string name, bool trains)
      : team_(team), coordinator_(team.coordinator), name_(std::move(name)) {
    if (trains) gradients_.emplace(team.buffers);
  }

  void run(const std::function<LocalBatch()>& describe) {
    std::exception_ptr error = attempt_call(coordinator_, name_, [&] { run_pipeline(describe); });
    if (gradients_) error = join_replicas(error);
    if (error) std::rethrow_exception(error);
    if (!gradients_) return;
    gradients_->commit([](const comm::ThreadGroup::Job& job) { stand_in(job); }, 1);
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
    const Tasks tasks = make_tasks(context);
    gradients_ ? run_sheltered(tasks) : run_row(tasks, Passes::forward);
    batch_.finish();
    const Messages gathered = coordinator_.sync_pipeline(
        {.topic = "finishing",
         .to_pipeline = {{.text = encode(std::vector{context.weighing.factor()})}}});
    if (!gradients_) return;
    const comm::Message& last = gathered[team_.schedule.placement().back()];
    scale_gradients(*gradients_, gradients_->tensors(), decode<std::vector<double>>(last.text)[0]);
    if (!has_replicas()) shared_.sum(coordinator_, *gradients_);
  }

  void declare() {
    Declaration own{.microbatches = batch_.microbatches,
                    .has_replicas = team_.replicas.has_value()};
    for (const LocalStage& stage : batch_.stages)
      own.sources.emplace_back(stage.index, stage.sources);
    for (const graph::NamedTensor& weight : batch_.named) own.names.push_back(weight.name);
    const auto option = [](const char* subject, bool holds, const char* yes, const char* no) {
      return Fact{.about = Fact::About::options, .subject = subject, .value = holds ? yes : no};
    };
    Facts facts{option("loss_fn", gradients_.has_value(), "given", "not given")};
    if (gradients_) facts.push_back(option("scale_grads", batch_.averages, "true", "false"));
    for (const comm::Message& message : coordinator_.sync_pipeline(
             {.topic = "starting", .facts = facts, .to_pipeline = {{.text = encode(own)}}})) {
      declarations_.push_back(decode<Declaration>(message.text));
    }
    shared_ = SharedWeights(batch_.named, coordinator_.rank(), declarations_);
    if (team_.is_acquainted) return;
    shared_.even_out(coordinator_);
    coordinator_.decide("telling alarms apart", [] { return std::string(); });
    team_.is_acquainted = true;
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
    return first ? first->second : team_.schedule.microbatches();
  }

  [[nodiscard]] std::vector<LocalContext::Stage> wire_stages() const {
    std::vector<LocalContext::Stage> stages(team_.schedule.stages());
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

  Tasks make_tasks(LocalContext& context) const {
    Tasks tasks(count_microbatches());
    for (int i = 0; i < std::ssize(tasks); ++i) {
      for (int stage = 0; stage < team_.schedule.stages(); ++stage) {
        tasks[i].push_back(std::make_unique<LocalTask>(context, stage, i));
      }
    }
    for (const auto [stage, pass, i] : team_.schedule.actions(coordinator_.rank())) {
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
  void run_sheltered(const Tasks& tasks) {
    graph::Tensors expected;
    if (std::ranges::any_of(batch_.stages,
                            [](const auto& each) { return each.defer_weights != nullptr; })) {
      std::ranges::copy_if(batch_.weights, std::back_inserter(expected),
                           [](const at::Tensor& weight) { return weight.grad().defined(); });
    }
    const dispatch::GradientShelter shelter(batch_.weights);
    for (const at::Tensor& weight : expected) weight.mutable_grad() = at::zeros_like(weight);
    run_row(tasks, Passes::both);
    for (const at::Tensor& weight : batch_.weights) {
      if (weight.grad().defined()) gradients_->add(weight, Gradients::kNoStage, 0, weight.grad());
    }
  }

  void run_row(const Tasks& tasks, Passes passes) {
    const schedule::Program& program = team_.programs.of(
        team_.schedule, tasks, passes, /*has_replicas=*/false)[coordinator_.rank()];
    coordinator_.sync({.topic = "running"});
    coordinator_.begin_run();
    Interruption interruption(&coordinator_);
    try {
      const InterruptDiversion diversion([&] { interruption.poll(); });
      run_program(coordinator_.pipeline_peers(), program, tasks, interruption.oversight());
    } catch (const RankError&) {
      interruption.rethrow();
      coordinator_.hear_failure();
      throw;
    }
    interruption.rethrow();
  }

  // Takes the pipeline's error, and returns that or one from another replica.
  std::exception_ptr join_replicas(const std::exception_ptr& own) {
    std::exception_ptr other;
    if (std::optional<Coordinator>& replicas = team_.replicas) {
      other = attempt_call(*replicas, name_, [&] {
        average_over_replicas(*replicas, batch_.replicated, gradients_.value(), own);
      });
    }
    if (own || !has_replicas()) return own;
    return attempt_call(coordinator_, name_,
                        [&] { shared_.sum(coordinator_, gradients_.value(), other); });
  }

  Team& team_;
  Coordinator& coordinator_;
  std::string name_;
  LocalBatch batch_;
  c10::OptionalDeviceGuard device_;
  std::vector<Declaration> declarations_;  // by rank
  SharedWeights shared_;
  std::optional<Gradients> gradients_;
};

LocalRunner::LocalRunner(Schedule schedule, const Group& group,
                         const std::optional<Group>& replicas, double timeout)
    : team_(std::make_unique<Team>(std::move(schedule), group, timeout)) {
  if (replicas) team_->replicas.emplace(settings_over(*replicas, timeout));
}

LocalRunner::~LocalRunner() = default;

void LocalRunner::run(const std::string& name, bool trains,
                      const std::function<LocalBatch()>& describe) {
  if (team_->is_running.exchange(true)) {
    fail(name, ": the schedule is running already. Make one call at a time.");
  }
  const auto finish = c10::make_scope_exit([&] {
    dispatch::clear_autocast_cache();
    team_->is_running = false;
  });
  const c10::AutoGradMode mode(trains);
  // A weight's cast is cached with or without a history, by the mode in which it was made.
  dispatch::clear_autocast_cache();
  Call(*team_, name, trains).run(describe);
}

}  // namespace headrace::pipeline
