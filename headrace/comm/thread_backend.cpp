#include "headrace/comm/thread_backend.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "headrace/comm/memory_work.h"

namespace headrace::comm {

// A rank's receives and the sends to it, until they find each other.
struct ThreadBackends::Mailbox {
  struct Entry {
    int source = 0;
    int tag = 0;
    c10::intrusive_ptr<MemoryWork> work;
  };

  EventCount events;
  EventCount listener_events;  // for receives from any rank, which would be woken by every message
  std::mutex mutex;
  std::list<Entry> sends;
  std::list<Entry> receives;
  std::optional<RankError> last_words;
  std::atomic<bool> is_closed = false;
};

namespace {

using Mailbox = ThreadBackends::Mailbox;
constexpr int kAnySource = -1;

class ThreadWork final : public MemoryWork {
 public:
  /// `peer` is null for a receive from any rank.
  ThreadWork(const at::Tensor& tensor, Mailbox& own, const Mailbox* peer)
      : MemoryWork(tensor, peer != nullptr ? own.events : own.listener_events), peer_(peer) {}

 protected:
  void advance() override { check_peer(); }
  void check_peer() override {
    if (peer_ != nullptr && peer_->is_closed && !isCompleted()) throw RankError(*peer_->last_words);
  }
  [[nodiscard]] std::chrono::microseconds patience() const override {
    return peer_ != nullptr ? kPeerPatience : std::chrono::microseconds();
  }

 private:
  const Mailbox* peer_;
};

class ThreadBackend final : public c10d::Backend {
 public:
  ThreadBackend(std::shared_ptr<std::vector<Mailbox>> mailboxes, int rank)
      : Backend(rank, static_cast<int>(mailboxes->size())), mailboxes_(std::move(mailboxes)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as it is declared
  const std::string getBackendName() const override { return kThreadsBackend; }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer,
                                      int tag) override {
    return post(tensors.at(0), getRank(), peer, tag, /*is_sent=*/true);
  }
  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer,
                                      int tag) override {
    return post(tensors.at(0), peer, getRank(), tag, /*is_sent=*/false);
  }
  c10::intrusive_ptr<c10d::Work> recvAnysource(std::vector<at::Tensor>& tensors, int tag) override {
    return recv(tensors, kAnySource, tag);
  }

 private:
  c10::intrusive_ptr<c10d::Work> post(const at::Tensor& tensor, int source, int target, int tag,
                                      bool is_sent) {
    std::vector<Mailbox>& all = *mailboxes_;
    const int peer = is_sent ? target : source;
    Mailbox::Entry own{source, tag,
                       c10::make_intrusive<ThreadWork>(
                           tensor, all[getRank()], peer != kAnySource ? &all.at(peer) : nullptr)};
    Mailbox& mailbox = all[target];
    std::unique_lock lock(mailbox.mutex);
    std::list<Mailbox::Entry>& others = is_sent ? mailbox.receives : mailbox.sends;
    const auto match = std::ranges::find_if(others, [&](const Mailbox::Entry& other) {
      return other.tag == tag && (other.source == source || std::min(other.source, source) < 0);
    });
    if (match == others.end())
      return (is_sent ? mailbox.sends : mailbox.receives).emplace_back(own).work;
    const Mailbox::Entry other = std::move(*match);
    others.erase(match);
    lock.unlock();
    deliver(is_sent ? own : other, is_sent ? other : own, mailbox);
    return own.work;
  }

  void deliver(const Mailbox::Entry& send, const Mailbox::Entry& receive, Mailbox& target) const {
    if (send.work->bytes().size() > receive.work->bytes().size()) fail("a message is too long");
    std::ranges::copy(send.work->bytes(), receive.work->bytes().begin());
    send.work->end();
    receive.work->end();
    (receive.source == kAnySource ? target.listener_events : target.events).notify();
    (*mailboxes_)[send.source].events.notify();
  }

  std::shared_ptr<std::vector<Mailbox>> mailboxes_;
};

}  // namespace

ThreadBackends::ThreadBackends(int ranks)
    : mailboxes_(std::make_shared<std::vector<Mailbox>>(ranks)) {}

BackendPointer ThreadBackends::of(int rank) const {
  return std::make_shared<Backend>(c10::make_intrusive<ThreadBackend>(mailboxes_, rank));
}

void ThreadBackends::close(int rank, const RankError& error) const {
  Mailbox& own = mailboxes_->at(rank);
  own.last_words = error;
  own.is_closed = true;
  for (Mailbox& each : *mailboxes_) each.events.notify();
}

}  // namespace headrace::comm
