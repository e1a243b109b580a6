// A line for engines that ignore tags and block a send until it is received. Each pair of ranks has
// one queue of operations, and those of a `follow` also take turns across the queues.
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "headrace/comm/framing.h"
#include "headrace/comm/lanes.h"
#include "headrace/comm/streams.h"
#include "headrace/comm/wire.h"

namespace headrace::comm {
namespace {

constexpr HeadSize kOrderedHead{.bytes = 4096, .is_padded = true};

class OrderedLine final : public Line {
 public:
  OrderedLine(std::shared_ptr<Wire> wire, int ranks) : wire_(std::move(wire)), pairs_(ranks) {}

  void open(Listener& listener) override { listener_ = &listener; }
  [[nodiscard]] bool is_ordered() const override { return true; }

  void follow(const std::vector<Transfer>& order) override {
    const std::scoped_lock lock(mutex_);
    const auto finished = std::make_shared<size_t>(0);
    size_t turn = 0;
    for (const Transfer& transfer : order) {
      enqueue(transfer.peer, {transfer.tag, transfer.is_sent, finished, turn++});
    }
    changed_.notify_all();
  }

  void post(int peer, Frame frame) override {
    const std::scoped_lock lock(mutex_);
    if (is_closed_) return;
    std::list<Operation>& queue = pairs_[peer].queue;
    const auto announced = std::ranges::find_if(
        queue, [&](const Operation& each) { return each.is_owed() && each.tag == frame.tag; });
    Operation& send = announced != queue.end() ? *announced : enqueue(peer, {frame.tag, true});
    send.frame = std::move(frame);
    changed_.notify_all();
  }

  void request(int peer) override {
    const std::scoped_lock lock(mutex_);
    enqueue(peer, {});
    changed_.notify_all();
  }

  std::vector<int> holdups() override {
    const std::scoped_lock lock(mutex_);
    std::vector<int> peers;
    for (int peer = 0; peer < std::ssize(pairs_); ++peer) {
      const std::list<Operation>& queue = pairs_[peer].queue;
      if (!queue.empty() && queue.front().finished && queue.front().is_ready())
        peers.push_back(peer);
    }
    return peers;
  }

  bool owes_frames() override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(pairs_, [](const Pair& pair) {
      return std::ranges::any_of(pair.queue, &Operation::is_owed);
    });
  }

  bool close(Seconds /*patience*/) override {
    {
      const std::scoped_lock lock(mutex_);
      is_closed_ = true;
      changed_.notify_all();
    }
    wire_->cut();
    return lanes_.join(kCutPatience);
  }

 private:
  struct Operation {
    [[nodiscard]] bool is_owed() const { return is_sent && !frame; }
    [[nodiscard]] bool is_ready() const { return !is_owed() && (!finished || *finished == turn); }

    Tag tag = 0;
    bool is_sent = false;
    std::shared_ptr<size_t> finished;  // how many of its `follow` are
    size_t turn = 0;
    std::optional<Frame> frame;
  };

  struct Pair {
    std::list<Operation> queue;
    bool has_lane = false;
  };

  Operation& enqueue(int peer, Operation operation) {
    if (!is_closed_ && !std::exchange(pairs_[peer].has_lane, true)) {
      lanes_.start([this, peer] { serve(peer); });
    }
    return pairs_[peer].queue.emplace_back(std::move(operation));
  }

  // The operations with a lost peer are skipped, so that they hold up no others.
  void serve(int peer) {
    try {
      carry_out_all(peer);
    } catch (...) {
      listener_->on_loss(peer, describe(std::current_exception()));
      while (next_of(peer) != nullptr) retire(peer);
    }
  }

  void carry_out_all(int peer) {
    std::optional<c10::StreamGuard> beside_compute;
    if (!wire_->device().is_cpu()) beside_compute.emplace(new_stream(wire_->device()));
    while (const Operation* operation = next_of(peer)) {
      if (operation->is_sent) {
        send(peer, *operation->frame);
      } else {
        listener_->on_frame(peer, receive(peer));
      }
      retire(peer);
    }
  }

  // Null once the line is closed.
  const Operation* next_of(int peer) {
    const std::list<Operation>& queue = pairs_[peer].queue;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_closed_ || (!queue.empty() && queue.front().is_ready()); });
    return is_closed_ ? nullptr : &queue.front();
  }

  void retire(int peer) {
    std::list<Operation> retired;  // its receipt is dropped after the lock
    const std::scoped_lock lock(mutex_);
    retired.splice(retired.end(), pairs_[peer].queue, pairs_[peer].queue.begin());
    if (retired.front().finished) ++*retired.front().finished;
    changed_.notify_all();
  }

  void send(int peer, const Frame& frame) {
    if (frame.ready) std::ranges::for_each(*frame.ready, &c10::Event::synchronize);
    for (const at::Tensor& part : parts_of(frame, kOrderedHead, wire_->device())) {
      wire_->send(peer, part)->wait();
    }
  }

  Frame receive(int peer) {
    const at::Tensor head = allocate_bytes(kOrderedHead.bytes, wire_->device());
    wire_->receive(peer, head)->wait();
    Frame frame = frame_after(head, *wire_, peer);
    for (const at::Tensor& body : frame.bodies) wire_->receive(peer, body)->wait();
    return frame;
  }

  std::shared_ptr<Wire> wire_;
  Listener* listener_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Pair> pairs_;
  bool is_closed_ = false;
  Lanes lanes_;
};

}  // namespace

std::unique_ptr<Line> ordered_line(std::shared_ptr<Wire> wire, int ranks) {
  return std::make_unique<OrderedLine>(std::move(wire), ranks);
}

}  // namespace headrace::comm
