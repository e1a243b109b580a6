// Ranks as threads.
#include "headrace/comm/threads.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <gmock/gmock.h>

#include "headrace/compile/program.h"
#include "tests/support/models.h"

namespace headrace::comm {
namespace {

using ::testing::ElementsAre;

Message message_of(int number) { return {.tensors = {torch::tensor(number)}}; }

int number_in(const Message& message) { return message.tensors.at(0).item<int>(); }

TEST(ThreadGroup, KeepsOrderWithinAPeerAndTag) {
  ThreadGroup(3).run([](Transport& self) {
    for (int peer = 0; peer < self.ranks(); ++peer) {  // itself too
      for (int i = 0; i < 40; ++i) self.send(peer, i % 2, message_of((100 * self.rank()) + i));
    }
    for (const int peer : {2, 0, 1}) {
      for (const int tag : {1, 0}) {
        for (int i = tag; i < 40; i += 2) {
          EXPECT_EQ(number_in(self.receive(peer, tag)), (100 * peer) + i);
        }
      }
    }
  });
}

TEST(ThreadGroup, PassesTensorsAndErrorsWithoutACopy) {
  const Message sent{.tensors = {torch::ones({4})}, .error = std::make_exception_ptr(Error("no"))};
  Message received;
  ThreadGroup(2).run([&](Transport& self) {
    if (self.rank() == 0) self.send(1, 7, sent);
    if (self.rank() == 1) received = self.receive(0, 7);
  });
  EXPECT_TRUE(received.tensors.at(0).is_same(sent.tensors[0]));
  EXPECT_TRUE(received.error == sent.error);
}

TEST(ThreadGroup, ThrowsTheFirstRanksExceptionAndRunsAgain) {
  ThreadGroup group(3);
  std::vector<int> runs(3);
  const auto job = [&](Transport& self) {
    if (++runs[self.rank()] == 1 && self.rank() > 0) fail<ArgumentError>("rank ", self.rank());
  };
  EXPECT_THAT([&] { group.run(job); },
              ::testing::ThrowsMessage<ArgumentError>(::testing::StrEq("rank 1")));
  group.run(job);
  EXPECT_THAT(runs, ElementsAre(2, 2, 2));
}

TEST(ThreadGroup, SharesOutTheCallersCores) {
  const auto own_cores = [] {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    return cores;
  };
  const cpu_set_t all = own_cores();
  if (CPU_COUNT(&all) < 2) GTEST_SKIP() << "needs two cores";
  std::vector<cpu_set_t> shares(2);
  ThreadGroup(2).run([&](Transport& self) { shares[self.rank()] = own_cores(); });
  cpu_set_t in_just_one;
  CPU_XOR(&in_just_one, shares.data(), &shares[1]);
  const cpu_set_t callers = own_cores();
  EXPECT_TRUE(CPU_EQUAL(&in_just_one, &all));
  EXPECT_TRUE(CPU_EQUAL(&callers, &all));
}

TEST(ThreadGroup, SharesOutTheCallersIntraOpThreads) {
  const auto restore =
      c10::make_scope_exit([n = at::get_num_threads()] { at::set_num_threads(n); });
  const auto net = testing::Net::make(1, [](testing::Net& self, const at::Tensor& x) {
    return self.layer(0, x.sin().exp()).sum();
  });
  const at::Tensor x = testing::random_rows(16'384);  // enough for a kernel to use threads
  const graph::Capture capture = testing::capture_of(*net, x);
  const auto programs = compile::Program::compile(capture, compile::partition(capture, {}));
  ASSERT_THAT(programs[0].text(graph::Printer(capture)), ::testing::HasSubstr("kernel"));
  const graph::Tensors sources{x, net->parameters()[0], net->parameters()[1]};
  graph::Tensors inputs;
  for (const size_t i : programs[0].section(compile::kForward).sources) {
    inputs.push_back(sources.at(i));
  }

  ThreadGroup group(2);
  const auto shares_of = [&](int total) {
    at::set_num_threads(total);
    std::vector<int> shares(2);
    group.run([&](Transport& self) {
      const dispatch::Bypass bypass;
      compile::Arena arena;
      compile::Frame frame;
      programs[0].run(compile::kForward, frame, inputs, {.arena = &arena});
      shares[self.rank()] = at::get_num_threads();
    });
    EXPECT_EQ(at::get_num_threads(), total);
    return shares;
  };
  EXPECT_THAT(shares_of(5), ElementsAre(3, 2));
  EXPECT_THAT(shares_of(2), ElementsAre(1, 1));
  EXPECT_THAT(shares_of(1), ElementsAre(1, 1));
}

}  // namespace
}  // namespace headrace::comm
