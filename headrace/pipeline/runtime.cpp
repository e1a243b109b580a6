#include "headrace/pipeline/runtime.h"

#include <chrono>
#include <utility>

#include "headrace/base/text.h"

namespace headrace::pipeline {
namespace {

std::string place_of(const Action& action, std::string_view rank = {}) {
  return concat("in the ", action.pass == Pass::forward ? "forward" : "backward", " pass of stage ",
                action.stage, rank, ", micro-batch ", action.microbatch);
}

class RankLoop {
 public:
  RankLoop(comm::Transport& transport, const Schedule& schedule, const Tasks& tasks,
           const Oversight& oversight)
      : transport_(transport), schedule_(schedule), tasks_(tasks), oversight_(oversight) {}

  schedule::Interval perform(const Action& action) {
    Task& task = *tasks_[action.microbatch][action.stage];
    Messages messages = receive(action, task);
    const double start = seconds_now();
    if (!error_ && oversight_.should_stop()) error_ = std::make_exception_ptr(Stopped());
    const bool computes = !error_;
    if (computes) messages = compute(action, task, std::move(messages));
    if (oversight_.confer && !is_error_shared_) {
      error_ = oversight_.confer(error_, computes);
      is_error_shared_ = error_ != nullptr;
    }
    const double end = seconds_now();
    send(action, task, std::move(messages));
    return {.start = start, .end = end};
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
      error.add_context(place_of(action, concat(" on rank ", transport_.rank())));
      error_ = std::current_exception();
    } catch (...) {
      error_ = std::current_exception();
    }
    oversight_.on_failure(place_of(action));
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
  const Oversight& oversight_;
  std::exception_ptr error_;
  bool is_error_shared_ = false;
};

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

comm::Tag tag_of(const Schedule& schedule, int from, int to, int microbatch) {
  const auto stages = static_cast<comm::Tag>(schedule.stages());
  return (((microbatch * stages) + from) * stages) + to;
}

Schedule repeated(const Schedule& schedule, int microbatches) {
  std::vector<std::vector<Action>> rows(schedule.ranks());
  for (int first = 0; first < microbatches; first += schedule.microbatches()) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      for (Action action : schedule.actions(rank)) {
        action.microbatch += first;
        if (action.microbatch < microbatches) rows[rank].push_back(action);
      }
    }
  }
  return Schedule(std::move(rows), schedule.name());
}

std::vector<schedule::Interval> run_rank(comm::Transport& transport, const Schedule& schedule,
                                         const Tasks& tasks, Passes passes,
                                         const Oversight& oversight) {
  RankLoop loop(transport, schedule, tasks, oversight);
  std::vector<schedule::Interval> intervals;
  for (const auto [stage, pass, microbatch] : schedule.actions(transport.rank())) {
    const Passes skipped = pass == Pass::forward ? Passes::backward : Passes::forward;
    if (passes == skipped || microbatch >= std::ssize(tasks)) continue;
    const bool is_whole = pass == Pass::backward;
    intervals.push_back(loop.perform({stage, is_whole ? Pass::input_gradient : pass, microbatch}));
    if (is_whole)
      intervals.back().end = loop.perform({stage, Pass::weight_gradient, microbatch}).end;
  }
  loop.finish();
  return intervals;
}

}  // namespace headrace::pipeline
