// The rank loop, over tasks that compute nothing.
#include "headrace/runtime/loop.h"

#include <gtest/gtest.h>

#include <atomic>

#include "headrace/base/error.h"
#include "headrace/comm/threads.h"
#include "headrace/schedule/generate.h"

namespace headrace::runtime {
namespace {

// Reaches the next stage and, in odd micro-batches, every later one.
class FakeTask final : public Task {
 public:
  FakeTask(int stage, int stages, int microbatch, std::optional<Action> failure)
      : stage_(stage), microbatch_(microbatch), failure_(failure) {
    for (int other = 0; other < stages; ++other) {
      if (other == stage || (microbatch % 2 == 0 && std::abs(other - stage) > 1)) continue;
      (other < stage ? earlier_ : later_).push_back(other);
    }
  }

  std::span<const int> senders(Pass pass) const override { return peers(pass, earlier_, later_); }
  std::span<const int> receivers(Pass pass) const override { return peers(pass, later_, earlier_); }

  Messages run(Pass pass, Messages received) override {
    const Action action{stage_, pass, microbatch_};
    if (action == failure_) fail(action);
    EXPECT_EQ(received.size(), senders(pass).size());
    for (size_t i = 0; i < received.size(); ++i) {
      EXPECT_EQ(received[i].tensors.size(), label(senders(pass)[i])) << action;
    }
    passes += letter(pass);
    return {receivers(pass).size(), {.tensors = std::vector<at::Tensor>(label(stage_))}};
  }

  std::string passes;

 private:
  static std::span<const int> peers(Pass pass, std::span<const int> in_forward,
                                    std::span<const int> in_backward) {
    if (pass == Pass::weight_gradient) return {};
    return pass == Pass::forward ? in_forward : in_backward;
  }

  // A message's length tells who sent it.
  size_t label(int stage) const { return 1 + stage + (10 * microbatch_); }

  int stage_;
  int microbatch_;
  std::optional<Action> failure_;
  std::vector<int> earlier_;
  std::vector<int> later_;
};

class CountingTransport final : public comm::Transport {
 public:
  CountingTransport(Transport& inner, std::atomic<int>& unread) : inner_(inner), unread_(unread) {}

  int rank() const override { return inner_.rank(); }
  int ranks() const override { return inner_.ranks(); }
  void send(int peer, comm::Tag tag, comm::Message message) override {
    ++unread_;
    inner_.send(peer, tag, std::move(message));
  }
  comm::Message receive(int peer, comm::Tag tag) override {
    --unread_;
    return inner_.receive(peer, tag);
  }

 private:
  Transport& inner_;
  std::atomic<int>& unread_;
};

// Returns the error's message, if there is one.
std::string run_fakes(comm::ThreadGroup& group, const Schedule& schedule, int microbatches,
                      std::optional<Action> failure) {
  Tasks tasks(microbatches);
  for (int i = 0; i < microbatches; ++i) {
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      tasks[i].push_back(std::make_unique<FakeTask>(stage, schedule.stages(), i, failure));
    }
  }
  std::atomic<int> unread = 0;
  std::string message;
  Programs programs;
  const schedule::Step step = step_of(tasks, Passes::both);
  const auto& by_rank = programs.of(schedule, step, step);
  try {
    group.run([&](comm::Transport& self) {
      CountingTransport counting(self, unread);
      run_program(counting, by_rank[self.rank()], tasks);
    });
    for (const auto& row : tasks) {
      for (const auto& task : row) EXPECT_EQ(dynamic_cast<FakeTask&>(*task).passes, "FIW");
    }
  } catch (const Error& error) {
    message = error.what();
  }
  EXPECT_EQ(unread, 0) << message;
  return message;
}

TEST(RunProgram, AFailureAnywhereEndsOnAllRanksAndLeavesNoMessage) {
  comm::ThreadGroup group(3);
  for (const std::string_view name : schedule::names()) {
    SCOPED_TRACE(name);
    const Schedule schedule = make_schedule(name, 3, 4);
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      for (const Pass pass : {Pass::forward, Pass::input_gradient, Pass::weight_gradient}) {
        for (int microbatch = 0; microbatch < 4; ++microbatch) {
          const Action failure{stage, pass, microbatch};
          EXPECT_EQ(run_fakes(group, schedule, 4, failure), concat(failure));
        }
      }
    }
    for (const int microbatches : {4, 3, 1}) {
      EXPECT_EQ(run_fakes(group, schedule, microbatches, {}), "");
    }
  }
}

}  // namespace
}  // namespace headrace::runtime
