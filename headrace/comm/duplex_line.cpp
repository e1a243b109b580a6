// A line on which a receive is always posted. Each peer has a thread that reads, and one that
// collects the sends which callers have posted.
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "headrace/comm/framing.h"
#include "headrace/comm/lanes.h"
#include "headrace/comm/wire.h"

namespace headrace::comm {
namespace {

constexpr HeadSize kDuplexHead{.bytes = kInlineBytes + 1024};
// Small frames are collected in batches, to spare each of them a switch of threads.
constexpr size_t kUncollectedFrames = 32;

class DuplexLine final : public Line {
 public:
  DuplexLine(std::shared_ptr<Wire> wire, int rank, int ranks)
      : wire_(std::move(wire)), rank_(rank), outlets_(ranks) {}

  void open(Listener& listener) override {
    for (int peer = 0; peer < std::ssize(outlets_); ++peer) {
      if (peer == rank_) continue;
      lanes_.start([this, peer, &listener] { read(peer, listener); });
      lanes_.start([this, peer] { collect(outlets_[peer]); });
    }
  }

  void post(int peer, Frame frame) override {
    const std::vector<at::Tensor> parts = parts_of(frame, kDuplexHead, wire_->device());
    Outlet& outlet = outlets_[peer];
    const std::scoped_lock lock(outlet.mutex);
    if (outlet.is_closed) return;
    outlet.is_closed = frame.kind == Frame::Kind::hang_up;
    Sent& sent = outlet.sent.emplace_back(Sent{.receipt = std::move(frame.receipt)});
    try {
      for (const at::Tensor& part : parts) sent.parts.push_back(wire_->send(peer, part));
    } catch (const std::exception&) {
      outlet.is_closed = true;  // the reader reports it, after what has arrived
    }
    if (outlet.is_closed || parts.size() > 1 || outlet.sent.size() >= kUncollectedFrames) {
      outlet.wake();
    }
  }

  void hurry(int peer) override {
    const std::scoped_lock lock(outlets_[peer].mutex);
    outlets_[peer].wake();
  }

  // A peer answers a hang-up with its own, so no receive is left posted at either end.
  bool close(Seconds patience) override {
    for (int peer = 0; peer < std::ssize(outlets_); ++peer) {
      if (peer != rank_) post(peer, {.kind = Frame::Kind::hang_up});
    }
    lanes_.join(patience);
    wire_->cut();
    return lanes_.join(kCutPatience);
  }

 private:
  struct Sent {
    std::shared_ptr<void> receipt;
    std::vector<std::shared_ptr<Pending>> parts;
  };

  struct Outlet {
    void wake() {
      is_due = true;
      changed.notify_one();
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Sent> sent;
    bool is_due = false;
    bool is_closed = false;
  };

  static void collect(Outlet& outlet) {
    for (bool is_last = false; !is_last;) {
      std::unique_lock lock(outlet.mutex);
      outlet.changed.wait(lock, [&] { return std::exchange(outlet.is_due, false); });
      std::deque<Sent> batch = std::exchange(outlet.sent, {});
      is_last = outlet.is_closed;
      lock.unlock();
      for (; !batch.empty(); batch.pop_front()) {
        for (const auto& part : batch.front().parts) wait_quietly(*part);
      }
    }
  }

  static void wait_quietly(Pending& send) {
    try {
      send.wait();
    } catch (const std::exception&) {
      return;  // the reader reports it
    }
  }

  void read(int peer, Listener& listener) {
    std::string reason = "it hung up";
    try {
      read_until_hang_up(peer, listener);
    } catch (...) {
      reason = describe(std::current_exception());
    }
    listener.on_loss(peer, reason);
    post(peer, {.kind = Frame::Kind::hang_up});
  }

  void read_until_hang_up(int peer, Listener& listener) {
    const at::Tensor head = allocate_bytes(kDuplexHead.bytes, wire_->device());
    std::vector<std::shared_ptr<Pending>> bodies;
    while (true) {
      wire_->receive(peer, head)->wait();
      Frame frame = frame_after(head, *wire_, peer);
      if (frame.kind == Frame::Kind::hang_up) return;
      for (const at::Tensor& body : frame.bodies) bodies.push_back(wire_->receive(peer, body));
      for (const auto& body : bodies) body->wait();
      bodies.clear();
      listener.on_frame(peer, std::move(frame));
    }
  }

  std::shared_ptr<Wire> wire_;
  int rank_;
  std::vector<Outlet> outlets_;
  Lanes lanes_;
};

}  // namespace

std::unique_ptr<Line> duplex_line(std::shared_ptr<Wire> wire, int rank, int ranks) {
  return std::make_unique<DuplexLine>(std::move(wire), rank, ranks);
}

}  // namespace headrace::comm
