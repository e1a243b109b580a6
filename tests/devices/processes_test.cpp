// Ranks that share no tensors, over a c10d backend that uses streams as NCCL's does.
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "headrace/comm/c10d.h"
#include "headrace/comm/message.h"
#include "headrace/comm/streams.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/headrace.h"
#include "tests/devices/fixture.h"
#include "tests/support/compare.h"
#include "tests/support/models.h"

namespace headrace::testing {
namespace {

struct Mail {
  using Route = std::tuple<int, int>;  // from, to

  std::mutex mutex;
  std::condition_variable changed;
  std::map<Route, std::deque<at::Tensor>> boxes;
};

// It runs on the backend's stream, after the work that the current one had when it was posted. Its
// `wait` makes the current stream wait, and not the thread.
class MailWork final : public c10d::Work {
 public:
  MailWork(std::shared_ptr<Mail> mail, Mail::Route route, at::Tensor bytes, c10::Stream stream)
      : mail_(std::move(mail)),
        route_(std::move(route)),
        bytes_(std::move(bytes)),
        stream_(stream) {
    comm::wait_stream(stream_, comm::current_stream(bytes_.device()));
    comm::record_stream(bytes_, stream_);
  }

  void send() {
    const c10::StreamGuard guard(stream_);
    const at::Tensor copy = bytes_.to(c10::kCPU, c10::kByte, /*non_blocking=*/false, /*copy=*/true);
    const std::scoped_lock lock(mail_->mutex);
    mail_->boxes[route_].push_back(copy);
    is_sent_ = true;
    mail_->changed.notify_all();
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (!is_sent_ && !receive()) return false;
    comm::wait_stream(comm::current_stream(bytes_.device()), stream_);
    return true;
  }

  void abort() override {
    const std::scoped_lock lock(mail_->mutex);
    is_aborted_ = true;
    mail_->changed.notify_all();
  }

 private:
  bool receive() {
    std::unique_lock lock(mail_->mutex);
    std::deque<at::Tensor>& box = mail_->boxes[route_];
    mail_->changed.wait(lock, [&] { return is_aborted_ || !box.empty(); });
    if (is_aborted_) return false;
    const c10::StreamGuard guard(stream_);
    bytes_.narrow(0, 0, box.front().numel()).copy_(box.front(), /*non_blocking=*/true);
    box.pop_front();
    return true;
  }

  std::shared_ptr<Mail> mail_;
  Mail::Route route_;
  at::Tensor bytes_;
  c10::Stream stream_;
  bool is_sent_ = false;
  bool is_aborted_ = false;
};

class EndedWork final : public c10d::Work {
 public:
  EndedWork() { finish(); }
};

class MailBackend final : public c10d::Backend {
 public:
  MailBackend(std::string name, int rank, int ranks, std::shared_ptr<Mail> mail)
      : Backend(rank, ranks),
        name_(std::move(name)),
        mail_(std::move(mail)),
        stream_(comm::new_stream(simulator::device(rank))) {}

  // NOLINTNEXTLINE(readability-const-return-type): as it is declared
  const std::string getBackendName() const override { return name_; }
  c10d::ErrorType getError() override { return error; }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    auto work = post({getRank(), peer}, tensors.at(0));
    work->send();
    return work;
  }

  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    return post({peer, getRank()}, tensors.at(0));
  }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& /*options*/) override {
    const at::Tensor terms = gathered(tensors.at(0));
    tensors[0].copy_(terms.view({getSize(), -1}).sum(0));
    return c10::make_intrusive<EndedWork>();
  }

  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& own, at::Tensor& all, const c10d::ReduceScatterOptions& /*options*/) override {
    own.copy_(gathered(all).view({getSize(), getSize(), -1}).sum(0)[getRank()]);
    return c10::make_intrusive<EndedWork>();
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(
      at::Tensor& all, at::Tensor& own, const c10d::AllgatherOptions& /*options*/) override {
    all.copy_(gathered(own));
    return c10::make_intrusive<EndedWork>();
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    tensors[0].copy_(gathered(tensors.at(0)).view({getSize(), -1})[options.rootRank]);
    return c10::make_intrusive<EndedWork>();
  }

  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& output, at::Tensor& input,
                                               std::vector<int64_t>& received,
                                               std::vector<int64_t>& sent,
                                               const c10d::AllToAllOptions& /*options*/) override {
    for (int peer = 0; peer < getSize(); ++peer)
      post({getRank(), peer}, dispatch::bytes_of(input.split(sent)[peer]))->send();
    for (int peer = 0; peer < getSize(); ++peer)
      post({peer, getRank()}, dispatch::bytes_of(output.split(received)[peer]))->wait({});
    return c10::make_intrusive<EndedWork>();
  }

  std::atomic<c10d::ErrorType> error = c10d::ErrorType::SUCCESS;

 private:
  at::Tensor gathered(const at::Tensor& own) {
    std::vector<at::Tensor> each;
    each.reserve(getSize());
    for (int peer = 0; peer < getSize(); ++peer)
      post({getRank(), peer}, dispatch::bytes_of(own))->send();
    for (int peer = 0; peer < getSize(); ++peer)
      post({peer, getRank()}, dispatch::bytes_of(each.emplace_back(at::empty_like(own))))->wait({});
    return at::cat(each);
  }

  c10::intrusive_ptr<MailWork> post(Mail::Route route, const at::Tensor& bytes) {
    EXPECT_EQ(bytes.device(), stream_.device());
    EXPECT_FALSE(is_in_call_.exchange(true)) << "two threads call the backend at once";
    const auto leave = c10::make_scope_exit([this] { is_in_call_ = false; });
    return c10::make_intrusive<MailWork>(mail_, route, bytes, stream_);
  }

  std::string name_;
  std::shared_ptr<Mail> mail_;
  c10::Stream stream_;
  std::atomic<bool> is_in_call_ = false;
};

struct MailBackends {
  MailBackends(const std::string& name, int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      all.push_back(c10::make_intrusive<MailBackend>(name, rank, ranks, mail));
    }
  }

  // A thread for each rank, on that rank's device.
  void run(const std::function<void(int, const Group&)>& main) const {
    std::vector<std::jthread> threads;
    threads.reserve(all.size());
    for (const auto& backend : all) {
      threads.emplace_back([&] {
        const int rank = backend->getRank();
        const c10::DeviceGuard current(simulator::device(rank));
        EXPECT_NO_THROW(main(rank, c10d_group(backend)));
      });
    }
  }

  std::shared_ptr<Mail> mail = std::make_shared<Mail>();
  std::vector<c10::intrusive_ptr<MailBackend>> all;
};

void expect_sum_of_three(int rank, const Group& group) {
  const at::Tensor total = torch::full({50000}, rank + 1.0, simulator::device(rank));
  group.communicator()->wait(group.communicator()->all_reduce(total));
  EXPECT_TRUE(total.cpu().equal(torch::full({50000}, 6.0)));
}

using Processes = Simulated;

const auto mean_squared_error = [](const at::Tensor& output, const at::Tensor& target) {
  return at::mse_loss(output, target);
};

TEST_F(Processes, APipelineGivesThePlainGradients) {
  const auto make = [] {
    torch::manual_seed(0);
    const auto layer = [] { return torch::nn::Linear(Net::kWidth, Net::kWidth); };
    return torch::nn::Sequential(layer(), torch::nn::Tanh(), layer(), torch::nn::Tanh(), layer());
  };
  torch::nn::Sequential plain = make();
  const at::Tensor x = random_rows(8);
  const at::Tensor expected = mean_squared_error(plain->forward(x), x);
  expected.backward();
  for (const bool compile : {true, false}) {
    const std::vector models{make(), make(), make()};
    std::atomic<size_t> held = 0;
    MailBackends("nccl", 3).run([&](int rank, const Group& group) {
      PipelineOptions options;
      options.devices = {simulator::device(rank)};
      options.group = group;
      options.microbatches = 4;
      options.split = {"2", "4"};
      options.compile = compile;
      Pipeline pipe(models[rank], mean_squared_error, options);
      for (int step = 0; step < 3; ++step) {  // the later ones as graphs
        models[rank].ptr()->zero_grad();
        EXPECT_TRUE(is_close(pipe.step({x}, x).cpu(), expected.detach()));
      }
      for (const auto& [name, weight] : pipe.named_parameters()) {
        EXPECT_EQ(weight.device(), simulator::device(rank));
        EXPECT_TRUE(is_close(weight.grad().cpu(), plain->named_parameters()[name].grad())) << name;
        ++held;
      }
    });
    EXPECT_EQ(held, plain->parameters().size());
  }
}

TEST_F(Processes, FullyShardedReplicasTrainAsThePlainModel) {
  const auto make = [] {
    torch::manual_seed(0);
    const auto layer = [] { return torch::nn::Linear(Net::kWidth, Net::kWidth); };
    return torch::nn::Sequential(layer(), torch::nn::Tanh(), layer());
  };
  constexpr int kSteps = 3;
  constexpr int64_t kOwnRows = 4;
  torch::nn::Sequential plain = make();
  const at::Tensor x = random_rows(3 * kOwnRows);
  const auto descend = [](const std::vector<at::Tensor>& weights) {
    const torch::NoGradGuard no_grad;
    for (const at::Tensor& weight : weights) weight.sub_(std::exchange(weight.mutable_grad(), {}));
  };
  for (int step = 0; step < kSteps; ++step) {
    mean_squared_error(plain->forward(x), x).backward();
    descend(plain->parameters());
  }
  const std::vector models{make(), make(), make()};
  MailBackends("nccl", 3).run([&](int rank, const Group& group) {
    PipelineOptions options;
    options.devices = {simulator::device(rank)};
    options.group = group;
    options.microbatches = 2;
    options.fully_shard = true;
    Pipeline pipe(models[rank], mean_squared_error, options);
    const at::Tensor own = x.narrow(0, rank * kOwnRows, kOwnRows);
    for (int step = 0; step < kSteps; ++step) {
      pipe.step({own}, own);
      descend(pipe.parameters());
    }
    for (const auto& [name, weight] : pipe.named_parameters()) {
      EXPECT_EQ(to_local(weight).device(), simulator::device(rank));
      EXPECT_LT(to_local(weight).numel(), weight.numel());
      EXPECT_TRUE(
          is_close(full_tensor(weight).detach().cpu(), plain->named_parameters()[name].detach()))
          << name;
    }
  });
}

TEST_F(Processes, CollectivesKeepToTheirStreamsOnAnyTransport) {
  MailBackends("nccl", 3).run(expect_sum_of_three);
  MailBackends("nccl", 4).run([](int rank, const Group& group) {
    if (rank < 3) expect_sum_of_three(rank, group.subgroup({0, 1, 2}));
  });
  spawn(3, [](int rank) { expect_sum_of_three(rank, Group::world().value()); });
}

TEST_F(Processes, WhatAnAbortedTransferLeavesIsNotAMessage) {
  const MailBackends backends("nccl", 2);
  backends.all[1]->error = c10d::ErrorType::TIMEOUT;
  backends.run([](int rank, const Group& group) {
    const comm::Communicator& ranks = *group.communicator();
    const at::Tensor bytes = comm::allocate_bytes(8).zero_();
    if (rank == 0) {
      ranks.wait(ranks.send(bytes, 1));
      return;
    }
    EXPECT_THAT([&] { ranks.wait(ranks.receive(bytes, 0)); },
                ::testing::ThrowsMessage<RankError>(::testing::HasSubstr("NCCL has failed")));
  });
}

TEST_F(Processes, ReplicasSumTheirGradientsOnTheirDevices) {
  const auto make = [] {
    torch::manual_seed(0);
    const auto layer = [] { return torch::nn::Linear(Net::kWidth, Net::kWidth); };
    return torch::nn::Sequential(layer(), torch::nn::Tanh(), layer());
  };
  torch::nn::Sequential plain = make();
  const at::Tensor x = random_rows(8);
  mean_squared_error(plain->forward(x), x).backward();
  const std::vector models{make(), make()};
  simulator::take_graph_counts();
  MailBackends("nccl", 2).run([&](int rank, const Group& group) {
    PipelineOptions options;
    options.mesh = Mesh({2}, {"dp"}, group);
    Pipeline pipe(models[rank], mean_squared_error, options);
    for (int step = 0; step < 3; ++step) {
      models[rank].ptr()->zero_grad();
      pipe.step({x.chunk(2)[rank]}, x.chunk(2)[rank]);
      for (const auto& [name, weight] : pipe.named_parameters()) {
        EXPECT_EQ(weight.device(), simulator::device(rank));  // the backend's
        EXPECT_TRUE(is_close(weight.grad().cpu(), plain->named_parameters()[name].grad())) << name;
      }
    }
  });
  const simulator::GraphCounts counts = simulator::take_graph_counts();
  EXPECT_EQ(counts.replays, 2 * counts.captures);
  EXPECT_GT(counts.captures, 0);
}

}  // namespace
}  // namespace headrace::testing
