// Streams and couriers, and that the simulator notices when they are left out.
#include "headrace/comm/streams.h"

#include <c10/core/StreamGuard.h>
#include <torch/nn.h>

#include "headrace/comm/device_copier.h"
#include "headrace/comm/threads.h"
#include "headrace/dispatch/tensor_type.h"
#include "tests/devices/fixture.h"

namespace headrace::testing {
namespace {

using at::Tensor;
using simulator::device;
using ::testing::Contains;
using ::testing::HasSubstr;

using Streams = Simulated;

void read_on(c10::Stream stream, const Tensor& tensor) {
  const c10::StreamGuard guard(stream);
  std::ignore = tensor.neg();
}

TEST_F(Streams, AReadMustWaitForItsWrite) {
  const c10::Stream side = comm::new_stream(device(0));
  const Tensor tensor = torch::ones({4}, device(0));
  comm::record_stream(tensor, side);
  read_on(side, tensor);
  EXPECT_THAT(simulator::take_report().hazards, Contains(HasSubstr("without waiting for a write")));
  comm::wait_stream(side, comm::current_stream(device(0)));
  read_on(side, tensor);
}

TEST_F(Streams, AWriteMustWaitForEarlierReads) {
  const c10::Stream side = comm::new_stream(device(0));
  const Tensor tensor = torch::ones({4}, device(0));
  comm::wait_stream(side, comm::current_stream(device(0)));
  read_on(side, tensor);
  tensor.zero_();
  EXPECT_THAT(simulator::take_report().hazards, Contains(HasSubstr("without waiting for a read")));
}

TEST_F(Streams, MemoryLivesUntilReadOnlyIfItIsRecorded) {
  for (const bool records : {false, true}) {
    const c10::Stream side = comm::new_stream(device(1));
    Tensor view = torch::ones({8}, device(1)).slice(0, 4);
    comm::wait_stream(side, comm::current_stream(device(1)));
    read_on(side, view);
    if (records) comm::record_stream(view, side);
    view.reset();
    EXPECT_EQ(simulator::take_report().hazards.size(), records ? 0 : 1);
  }
}

TEST_F(Streams, TheCpuWaitsByStopping) {
  const Tensor tensor = torch::ones({4}, device(0));
  const c10::Event written = comm::record_event(comm::current_stream(device(0)));
  comm::wait_stream(comm::current_stream(device(0)), comm::new_stream(c10::kCPU));
  EXPECT_FALSE(written.query());
  comm::wait_stream(comm::default_stream(c10::kCPU), comm::current_stream(device(0)));
  EXPECT_TRUE(written.query());
}

TEST_F(Streams, OperandsMustBeOnOneDevice) {
  EXPECT_THROW(torch::ones({4}, device(0)).mul(torch::ones({4}, device(1))), c10::Error);
  EXPECT_THROW(torch::ones({4}, device(0)).mul(torch::ones({4})), c10::Error);
}

// Rank 0 sends what `make` returns, and rank 1 passes it to `read`.
void deliver(const std::vector<c10::Device>& devices, const std::function<comm::Message()>& make,
             const std::function<void(comm::Message)>& read) {
  std::vector copiers(2, comm::DeviceCopier(devices));
  comm::ThreadGroup(2).run([&](comm::Transport& inner) {
    copiers[inner.rank()].serve(inner, [&](comm::Transport& self) {
      self.rank() == 0 ? self.send(1, 0, make()) : read(self.receive(0, 0));
    });
  });
  for (comm::DeviceCopier& copier : copiers) copier.finish();
}

TEST_F(Streams, ViewsArriveWithTheirStridesUnlessTheyMayBeCompacted) {
  const auto view_of = [](const Tensor& base) {
    return base.view({6, 8}).slice(0, 2).select(1, 3);
  };
  const Tensor base = torch::arange(48.0);
  const std::vector<std::vector<c10::Device>> routes{
      {device(0), device(1)}, {c10::kCPU, device(1)}, {device(2), c10::kCPU}};
  for (const std::vector<c10::Device>& route : routes) {
    for (const bool may_compact : {false, true}) {
      const auto make = [&] {
        return comm::Message{.tensors = {view_of(base.to(route[0]).neg()), Tensor()},
                             .may_compact = may_compact};
      };
      deliver(route, make, [&](const comm::Message& message) {
        EXPECT_EQ(message.tensors.at(0).device(), route[1]);
        EXPECT_EQ(message.tensors[0].stride(0), may_compact ? 1 : 8);
        EXPECT_TRUE(message.tensors[0].neg().cpu().equal(view_of(base)));
        EXPECT_FALSE(message.tensors[1].defined());
      });
      const simulator::Report report = simulator::take_report();
      EXPECT_EQ(report.side_copies, 1);
      EXPECT_THAT(report.hazards, ::testing::IsEmpty());
    }
  }
}

// Compiled stages overwrite a buffer that they alone own.
TEST_F(Streams, AnOriginalIsHeldWhileItsCopyIsUnderWay) {
  const Tensor sent = torch::ones({4}, device(0));
  deliver(
      {device(0), device(1)}, [&] { return comm::Message{.tensors = {sent}}; },
      [&](const comm::Message& /*message*/) { EXPECT_FALSE(dispatch::is_sole_owner(sent)); });
  EXPECT_TRUE(dispatch::is_sole_owner(sent));
  sent.zero_();
}

}  // namespace
}  // namespace headrace::testing
