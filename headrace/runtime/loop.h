// The one loop that runs a step's program, whatever the stages are made of and however ranks talk.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "headrace/comm/group.h"
#include "headrace/comm/transport.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/schedule/program.h"
#include "headrace/schedule/simulate.h"

namespace headrace::runtime {

class Buckets;

using Messages = std::vector<comm::Message>;

/// One micro-batch in one stage. It is asked for F, I and W, never for B. Each micro-batch has
/// edges of its own, which in F lead to later stages and in I to earlier ones.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  [[nodiscard]] virtual std::span<const int> senders(Pass pass) const = 0;
  [[nodiscard]] virtual std::span<const int> receivers(Pass pass) const = 0;
  /// Takes a message per sender and returns one per receiver.
  virtual Messages run(Pass pass, Messages received) = 0;

  /// Of the tensors that it sends to a stage, if those are known before it runs.
  [[nodiscard]] virtual const std::vector<dispatch::TensorType>* types_for(int /*stage*/) const {
    return nullptr;
  }
  /// Uninitialised, for a tensor that it is to receive.
  virtual at::Tensor allocate(const dispatch::TensorType& type) { return dispatch::allocate(type); }
  /// That an action issues itself: with the stage's other shards, or to exchange tokens.
  [[nodiscard]] virtual std::vector<schedule::Collective> collectives(
      const Action& /*action*/) const {
    return {};
  }
  /// In place of a pass, or of the rest of one that has thrown. It issues the collectives that the
  /// stage's other shards count on, and computes nothing.
  virtual void skip(Pass /*pass*/) {}
};

/// By micro-batch and then by stage. There may be fewer micro-batches than the schedule has.
using Tasks = std::vector<std::vector<std::unique_ptr<Task>>>;

enum class Passes : std::uint8_t { forward, backward, both };

/// Of a steady clock.
double seconds_now();

/// A pair of stages has at most one message each way per micro-batch.
comm::Tag tag_of(const schedule::Route& route);
schedule::Route route_of(comm::Tag tag);

/// With no collectives.
schedule::Step step_of(const Tasks& tasks, Passes passes);

/// Under HEADRACE_DUMP=program.
void dump_programs(const std::vector<schedule::Program>& programs);

/// Assembles and verifies the ranks' programs, and keeps the latest few.
class Programs {
 public:
  /// By rank, until the next call. `joint` is the step of all replicas, with this rank's
  /// collectives. The schedule is repeated for as many micro-batches as that has.
  const std::vector<schedule::Program>& of(const Schedule& schedule, schedule::Step own,
                                           schedule::Step joint);

 private:
  struct Entry {
    Schedule schedule;
    schedule::Step own;
    schedule::Step joint;
    std::vector<schedule::Program> programs;
  };

  std::list<Entry> entries_;
};

/// The schedule, and then the same again until there are that many micro-batches.
Schedule repeated(const Schedule& schedule, int microbatches);

/// A rank's F, I and W, in that.
std::vector<Action> repeated_runs(const Schedule& schedule, int rank, const schedule::Step& step);

/// What a program throws if it was told to stop.
class Stopped : public RankError {
 public:
  Stopped() : RankError(-1, "Pipeline: the call was stopped.") {}
};

struct LoopHooks {
  /// Asked before each action.
  std::function<bool()> should_stop = [] { return false; };
  /// Asked once a task has thrown: whether another rank has failed first, and so sent it zeros.
  std::function<bool()> follows_failure = [] { return false; };
  /// Told otherwise of a task that has thrown, as "in the forward pass of stage 1, micro-batch 0".
  std::function<void(const std::string&)> on_failure = [](const std::string& /*place*/) {};
  /// Null unless the program has collectives with other replicas.
  Buckets* buckets = nullptr;
};

/// After an error, its own or a sender's, it computes nothing more but still issues all its
/// communication, with the error wherever a message can carry one. Then it throws. So no rank waits
/// for ever, and no message is left over for the next step.
///
/// Returns when it computed each action that it ran, by `seconds_now`.
std::vector<schedule::Interval> run_program(comm::Transport& transport,
                                            const schedule::Program& program, const Tasks& tasks,
                                            const LoopHooks& hooks = {});

}  // namespace headrace::runtime
