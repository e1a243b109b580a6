#include "headrace/runtime/loop.h"

#include <algorithm>
#include <chrono>
#include <unordered_map>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/base/text.h"
#include "headrace/runtime/buckets.h"

namespace headrace::runtime {
namespace {

std::string place_of(const Action& action, std::string_view rank = {}) {
  return concat("in the ", action.pass == Pass::forward ? "forward" : "backward", " pass of stage ",
                action.stage, rank, ", micro-batch ", action.microbatch);
}

class RankLoop {
 public:
  RankLoop(comm::Transport& transport, const Tasks& tasks, const LoopHooks& hooks)
      : transport_(transport), tasks_(tasks), hooks_(hooks) {}

  void execute(const schedule::Instruction& instruction) {
    using Kind = schedule::Instruction::Kind;
    const comm::Tag tag = tag_of(instruction.route);
    switch (instruction.kind) {
      case Kind::run:
        run(instruction.action, instruction.ends_backward);
        break;
      case Kind::send:
        transport_.send(instruction.peer, tag, take(instruction.route));
        break;
      case Kind::recv:
        transport_.expect(instruction.peer, tag);
        break;
      case Kind::wait:
        messages_[tag] = transport_.receive(instruction.peer, tag);
        if (!error_) error_ = messages_[tag].error;
        break;
      case Kind::collective:
        if (instruction.collective.bucket >= 0)
          hooks_.buckets->issue_through(instruction.collective.bucket);
        break;
    }
  }

  std::vector<schedule::Interval> finish() && {
    if (hooks_.buckets != nullptr) hooks_.buckets->finish();
    if (error_) std::rethrow_exception(error_);
    return std::move(intervals_);
  }

 private:
  comm::Message take(const schedule::Route& route) {
    const auto held = messages_.extract(tag_of(route));
    return error_ ? comm::Message{.error = error_} : std::move(held.mapped());
  }

  void run(const Action& action, bool ends_backward) {
    Task& task = *tasks_[action.microbatch][action.stage];
    Messages messages;
    for (const int from : task.senders(action.pass))
      messages.push_back(take({from, action.stage, action.microbatch}));
    if (hooks_.buckets != nullptr) hooks_.buckets->begin(action);
    if (!ends_backward) intervals_.push_back({.start = seconds_now()});
    if (!error_ && hooks_.should_stop()) error_ = std::make_exception_ptr(Stopped());
    if (!error_) messages = compute(action, task, std::move(messages));
    if (error_) task.skip(action.pass);
    intervals_.back().end = seconds_now();
    auto next = messages.begin();
    for (const int to : error_ ? std::span<const int>() : task.receivers(action.pass))
      messages_[tag_of({action.stage, to, action.microbatch})] = std::move(*next++);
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
    if (hooks_.should_stop() || hooks_.follows_failure()) {
      error_ = std::make_exception_ptr(Stopped());
    } else {
      hooks_.on_failure(place_of(action));
    }
    return {};
  }

  comm::Transport& transport_;
  const Tasks& tasks_;
  const LoopHooks& hooks_;
  std::unordered_map<comm::Tag, comm::Message> messages_;  // made or received, and not yet taken
  std::vector<schedule::Interval> intervals_;
  std::exception_ptr error_;
};

constexpr unsigned kStageBits = 20;
constexpr comm::Tag kStageMask = (comm::Tag{1} << kStageBits) - 1;

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

comm::Tag tag_of(const schedule::Route& route) {
  const auto bits = [](int number) { return static_cast<comm::Tag>(number); };
  return (((bits(route.microbatch) << kStageBits) | bits(route.from)) << kStageBits) |
         bits(route.to);
}

schedule::Route route_of(comm::Tag tag) {
  return {.from = static_cast<int>((tag >> kStageBits) & kStageMask),
          .to = static_cast<int>(tag & kStageMask),
          .microbatch = static_cast<int>(tag >> (2 * kStageBits))};
}

schedule::Step step_of(const Tasks& tasks, Passes passes) {
  schedule::Step step{.microbatches = static_cast<int>(tasks.size()),
                      .has_forward = passes != Passes::backward,
                      .has_backward = passes != Passes::forward};
  for (const Pass pass : {Pass::forward, Pass::input_gradient}) {
    if (!(pass == Pass::forward ? step.has_forward : step.has_backward)) continue;
    for (int i = 0; i < std::ssize(tasks); ++i) {
      for (int from = 0; from < std::ssize(tasks[i]); ++from) {
        for (const int to : tasks[i][from]->receivers(pass))
          step.routes.push_back({.from = from, .to = to, .microbatch = i});
      }
    }
  }
  return step;
}

void dump_programs(const std::vector<schedule::Program>& programs) {
  for (size_t rank = 0; rank < programs.size() && dumping(Dump::program); ++rank)
    dump(concat("program of rank ", rank), join(programs[rank], "\n"));
}

const std::vector<schedule::Program>& Programs::of(const Schedule& schedule, schedule::Step own,
                                                   schedule::Step joint) {
  constexpr size_t kMostEntries = 8;
  for (const Entry& entry : entries_) {
    if (entry.own == own && entry.joint == joint && entry.schedule == schedule)
      return entry.programs;
  }
  std::vector<schedule::Program> programs = schedule::assemble(
      joint.microbatches > schedule.microbatches() ? repeated(schedule, joint.microbatches)
                                                   : schedule,
      joint);
  schedule::narrow_programs(programs, own);
  schedule::verify_programs({programs});
  dump_programs(programs);
  if (entries_.size() == kMostEntries) entries_.pop_back();
  return entries_.emplace_front(schedule, std::move(own), std::move(joint), std::move(programs))
      .programs;
}

std::vector<Action> repeated_runs(const Schedule& schedule, int rank, const schedule::Step& step) {
  if (step.microbatches <= schedule.microbatches()) return schedule::runs_of(schedule, rank, step);
  return schedule::runs_of(repeated(schedule, step.microbatches), rank, step);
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

std::vector<schedule::Interval> run_program(comm::Transport& transport,
                                            const schedule::Program& program, const Tasks& tasks,
                                            const LoopHooks& hooks) {
  RankLoop loop(transport, tasks, hooks);
  for (const schedule::Instruction& instruction : program) loop.execute(instruction);
  return std::move(loop).finish();
}

}  // namespace headrace::runtime
