#include "headrace/pipeline/runtime.h"

#include <utility>

#include "headrace/base/text.h"

namespace headrace::pipeline {
namespace {

// A pair of stages has at most one message each way per micro-batch.
comm::Tag tag_of(const Schedule& schedule, int from, int to, int microbatch) {
  const auto stages = static_cast<comm::Tag>(schedule.stages());
  return (((microbatch * stages) + from) * stages) + to;
}

class RankLoop {
 public:
  RankLoop(comm::Transport& transport, const Schedule& schedule, const Tasks& tasks)
      : transport_(transport), schedule_(schedule), tasks_(tasks) {}

  void perform(const Action& action) {
    Task& task = *tasks_[action.microbatch][action.stage];
    Messages messages = receive(action, task);
    if (!error_) messages = compute(action, task, std::move(messages));
    send(action, task, std::move(messages));
  }

  void finish() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  Messages receive(const Action& action, const Task& task) {
    Messages messages;
    for (const int from : task.senders(action.pass)) {
      comm::Message message = transport_.receive(
          schedule_.rank_of(from), tag_of(schedule_, from, action.stage, action.microbatch));
      if (!error_) error_ = message.error;
      messages.push_back(std::move(message));
    }
    return messages;
  }

  Messages compute(const Action& action, Task& task, Messages received) {
    try {
      return task.run(action.pass, std::move(received));
    } catch (c10::Error& error) {
      error.add_context(concat("in the ", action.pass == Pass::forward ? "forward" : "backward",
                               " pass of stage ", action.stage, " on rank ", transport_.rank(),
                               ", micro-batch ", action.microbatch));
      error_ = std::current_exception();
    } catch (...) {
      error_ = std::current_exception();
    }
    return {};
  }

  void send(const Action& action, const Task& task, Messages messages) {
    size_t next = 0;
    for (const int to : task.receivers(action.pass)) {
      comm::Message message = error_ ? comm::Message{.error = error_} : std::move(messages[next++]);
      transport_.send(schedule_.rank_of(to), tag_of(schedule_, action.stage, to, action.microbatch),
                      std::move(message));
    }
  }

  comm::Transport& transport_;
  const Schedule& schedule_;
  const Tasks& tasks_;
  std::exception_ptr error_;
};

}  // namespace

void run_rank(comm::Transport& transport, const Schedule& schedule, const Tasks& tasks,
              Passes passes) {
  RankLoop loop(transport, schedule, tasks);
  for (Action action : schedule.actions(transport.rank())) {
    const Passes skipped = action.pass == Pass::forward ? Passes::backward : Passes::forward;
    if (passes == skipped || action.microbatch >= std::ssize(tasks)) continue;
    if (action.pass == Pass::backward) {
      action.pass = Pass::input_gradient;
      loop.perform(action);
      action.pass = Pass::weight_gradient;
    }
    loop.perform(action);
  }
  loop.finish();
}

}  // namespace headrace::pipeline
