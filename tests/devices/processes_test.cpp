// Ranks that share no tensors, over a c10d backend that uses streams as NCCL's does.
#include <c10/core/StreamGuard.h>
#include <torch/nn.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "headrace/comm/c10d.h"
#include "headrace/comm/collectives.h"
#include "headrace/comm/streams.h"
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
  std::atomic<int> sent = 0;
};

// It runs on the pair's stream, after the work that the current one had when it was posted. Its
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
    ++mail_->sent;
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

class MailBackend final : public c10d::Backend {
 public:
  MailBackend(std::string name, int rank, int ranks, std::shared_ptr<Mail> mail)
      : Backend(rank, ranks), name_(std::move(name)), mail_(std::move(mail)) {
    const c10::Device own = name_ == "gloo" ? c10::kCPU : simulator::device(rank);
    for (int peer = 0; peer < ranks; ++peer) streams_.push_back(comm::new_stream(own));
  }

  // NOLINTNEXTLINE(readability-const-return-type): as it is declared
  const std::string getBackendName() const override { return name_; }
  c10d::ErrorType getError() override { return error; }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    auto work = post({getRank(), peer}, tensors.at(0), peer);
    work->send();
    return work;
  }

  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    return post({peer, getRank()}, tensors.at(0), peer);
  }

  std::atomic<c10d::ErrorType> error = c10d::ErrorType::SUCCESS;

 private:
  c10::intrusive_ptr<MailWork> post(Mail::Route route, const at::Tensor& bytes, int peer) {
    EXPECT_EQ(bytes.device(), streams_[peer].device());
    return c10::make_intrusive<MailWork>(mail_, route, bytes, streams_[peer]);
  }

  std::string name_;
  std::shared_ptr<Mail> mail_;
  std::vector<c10::Stream> streams_;
};

struct MailBackends {
  MailBackends(const std::string& name, int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      all.push_back(c10::make_intrusive<MailBackend>(name, rank, ranks, mail));
    }
  }

  // A thread for each rank, on that rank's device.
  void run(const std::function<void(int, const Group&)>& main,
           const MailBackends* companions = nullptr) const {
    std::vector<std::jthread> threads;
    threads.reserve(all.size());
    for (const auto& backend : all) {
      threads.emplace_back([&] {
        const int rank = backend->getRank();
        const c10::DeviceGuard current(simulator::device(rank));
        const C10dOptions options{.companion = companions ? companions->all[rank].get() : nullptr};
        EXPECT_NO_THROW(main(rank, c10d_group(backend, options)));
      });
    }
  }

  std::shared_ptr<Mail> mail = std::make_shared<Mail>();
  std::vector<c10::intrusive_ptr<MailBackend>> all;
};

void expect_sum_of_three(int rank, const Group& group) {
  const at::Tensor total = torch::full({50000}, rank + 1.0, simulator::device(rank));
  comm::all_reduce(*group.peers(), total);
  EXPECT_TRUE(total.cpu().equal(torch::full({50000}, 6.0)));
}

using Processes = Simulated;

TEST_F(Processes, APipelineGivesThePlainGradients) {
  const auto loss = [](const at::Tensor& output, const at::Tensor& target) {
    return at::mse_loss(output, target);
  };
  const auto make = [] {
    torch::manual_seed(0);
    const auto layer = [] { return torch::nn::Linear(Net::kWidth, Net::kWidth); };
    return torch::nn::Sequential(layer(), torch::nn::Tanh(), layer(), torch::nn::Tanh(), layer());
  };
  torch::nn::Sequential plain = make();
  const at::Tensor x = random_rows(8);
  const at::Tensor expected = loss(plain->forward(x), x);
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
      Pipeline pipe(models[rank], loss, options);
      EXPECT_TRUE(is_close(pipe.step({x}, x).cpu(), expected.detach()));
      for (const auto& [name, weight] : pipe.named_parameters()) {
        EXPECT_EQ(weight.device(), simulator::device(rank));
        EXPECT_TRUE(is_close(weight.grad().cpu(), plain->named_parameters()[name].grad())) << name;
        ++held;
      }
    });
    EXPECT_EQ(held, plain->parameters().size());
  }
}

TEST_F(Processes, CollectivesKeepToTheirStreamsOnAnyTransport) {
  for (const char* name : {"nccl", "gloo"}) MailBackends(name, 3).run(expect_sum_of_three);
}

TEST_F(Processes, WhatAnAbortedTransferLeavesIsNotAMessage) {
  const MailBackends backends("nccl", 2);
  backends.all[1]->error = c10d::ErrorType::TIMEOUT;
  backends.run([](int rank, const Group& group) {
    if (rank == 0) {
      group.peers()->send(1, 0, {.text = "unchecked"});
      return;
    }
    EXPECT_THAT([&] { group.peers()->receive(0, 0); },
                ::testing::ThrowsMessage<RankError>(::testing::HasSubstr("NCCL has failed")));
  });
}

TEST_F(Processes, ABackendWithOneQueueForAllPeersGivesWayToGloo) {
  static std::atomic<int> warnings;
  set_warning_handler([](const std::string& message) {
    EXPECT_THAT(message, ::testing::HasSubstr("one queue for all peers"));
    ++warnings;
  });
  const std::map<std::string, bool> gives_way{
      {"nccl", true}, {"nccl2", true}, {"mpi", true}, {"nccl-lazy", false}};
  for (const auto& [name, expected] : gives_way) {
    const MailBackends backends(name, 3);
    const MailBackends companions("gloo", 3);
    for (int rank = 0; rank < 3; ++rank) {
      backends.all[rank]->setBoundDeviceId(simulator::device(rank));
    }
    if (expected) {
      EXPECT_THROW(c10d_group(backends.all[0]), ArgumentError) << name;
    }
    warnings = 0;
    backends.run(expect_sum_of_three, &companions);
    EXPECT_EQ(warnings, expected ? 3 : 0) << name;
    EXPECT_EQ(backends.mail->sent == 0, expected) << name;
  }
}

}  // namespace
}  // namespace headrace::testing
