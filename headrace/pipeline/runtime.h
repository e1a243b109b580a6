// The one loop that runs a schedule, whatever the stages are made of and however ranks talk.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "headrace/comm/group.h"
#include "headrace/comm/transport.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/simulate.h"

namespace headrace::pipeline {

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
};

/// By micro-batch and then by stage. There may be fewer micro-batches than the schedule has.
using Tasks = std::vector<std::vector<std::unique_ptr<Task>>>;

enum class Passes : std::uint8_t { forward, backward, both };

/// Of a steady clock.
double seconds_now();

/// A pair of stages has at most one message each way per micro-batch.
comm::Tag tag_of(const Schedule& schedule, int from, int to, int microbatch);

/// The schedule, and then the same again until there are that many micro-batches.
Schedule repeated(const Schedule& schedule, int microbatches);

/// What a row throws if it was told to stop.
class Stopped : public RankError {
 public:
  Stopped() : RankError(-1, "Pipeline: the call was stopped.") {}
};

struct Oversight {
  /// Asked before each action.
  std::function<bool()> should_stop = [] { return false; };
  /// Told at once of a task that has thrown, as "in the forward pass of stage 1, micro-batch 0".
  std::function<void(const std::string&)> on_failure = [](const std::string& /*place*/) {};
  /// If set, it follows each action until it has returned an error. It takes this rank's error, if
  /// any, and returns that of the ranks that run the same action together.
  std::function<std::exception_ptr(const std::exception_ptr&, bool is_from_task)> confer;
};

/// Runs this rank's row of the schedule. After an error, its own or a sender's, it computes nothing
/// more but still receives all it is sent and sends the error wherever it owes a message. Then it
/// throws. So no rank waits for ever, and no message is left over for the next step.
///
/// Returns when it computed each action that it ran, by `seconds_now`.
std::vector<schedule::Interval> run_rank(comm::Transport& transport, const Schedule& schedule,
                                         const Tasks& tasks, Passes passes,
                                         const Oversight& oversight = {});

}  // namespace headrace::pipeline
