#include "headrace/comm/spawn.h"

#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/memory_work.h"
#include "headrace/comm/world.h"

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

namespace headrace {
namespace comm {
namespace {

std::optional<Group>& group_of_this_thread() {
  thread_local std::optional<Group> group;
  return group;
}

class Spawned {
 public:
  Spawned(int ranks, const std::function<void(int)>& main, const SpawnOptions& options)
      : main_(main), options_(options), data_(ranks), host_(options.is_ordered ? ranks : 0) {
    for (int rank = 0; rank < ranks; ++rank) {
      worlds_.push_back(std::make_shared<World>(
          World::Setup{.rank = rank,
                       .names = first_ranks(ranks),
                       .share_a_process = true,
                       .data = data_.of(rank),
                       .host = options.is_ordered ? host_.of(rank) : nullptr,
                       .is_ordered = options.is_ordered}));
    }
  }

  void run() {
    std::vector<std::jthread> threads;
    try {
      start(threads);
      wait_for_ranks();
    } catch (...) {
      stop();
      throw;
    }
    threads.clear();
    if (errors_.empty()) return;
    const auto own = std::ranges::find_if_not(errors_, is_a<RankError>);
    std::rethrow_exception(own != errors_.end() ? *own : errors_.front());
  }

 private:
  // A thread's count of intra-op threads is its own, but setting it also sets the default.
  void start(std::vector<std::jthread>& threads) {
    const int total = at::get_num_threads();
    const int ranks = static_cast<int>(worlds_.size());
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back(&Spawned::serve, this, rank,
                           std::max(1, (total + ranks - 1 - rank) / ranks));
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return running_ == ranks; });
    at::set_num_threads(total);
    may_begin_ = true;
    changed_.notify_all();
  }

  void wait_for_ranks() {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kInterruptPeriod, [&] { return running_ == 0; })) {
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
  }

  void stop() {
    for (const auto& world : worlds_) {
      world->watchdog().abandon(std::make_exception_ptr(Error("spawn was interrupted.")));
    }
    if (options_.on_interrupt) options_.on_interrupt();
    const std::scoped_lock lock(mutex_);
    may_begin_ = true;
    changed_.notify_all();
  }

  void serve(int rank, int intra_op_threads) {
    std::unique_lock lock(mutex_);
    at::get_num_threads();  // applies the default, which would otherwise come later
    at::internal::lazy_init_num_threads();
    at::set_num_threads(intra_op_threads);
    ++running_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return may_begin_; });
    lock.unlock();
    const RankError last_words = worlds_[rank]->watchdog().last_words(run_main(rank));
    data_.close(rank, last_words);
    if (options_.is_ordered) host_.close(rank, last_words);
    worlds_[rank]->leave();
    lock.lock();
    --running_;
    changed_.notify_all();
  }

  std::exception_ptr run_main(int rank) {
    group_of_this_thread() = whole_group(worlds_[rank]);
    try {
      main_(rank);
      return nullptr;
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      return errors_.emplace_back(std::current_exception());
    }
  }

  const std::function<void(int)>& main_;
  const SpawnOptions& options_;
  ThreadBackends data_;
  ThreadBackends host_;
  std::vector<std::shared_ptr<World>> worlds_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int running_ = 0;
  bool may_begin_ = false;
  std::vector<std::exception_ptr> errors_;  // in the order in which they were thrown
};

}  // namespace

void spawn_with(int ranks, const std::function<void(int)>& main, const SpawnOptions& options) {
  if (ranks < 1) fail<ArgumentError>("spawn: needs at least 1 rank, not ", ranks, ".");
  constexpr int kMostRanks = 1024;  // each keeps a record of every other
  if (ranks > kMostRanks) {
    fail<ArgumentError>("spawn: runs at most ", kMostRanks, " ranks as threads, not ", ranks,
                        ". Start more with torchrun or mpirun.");
  }
  Spawned(ranks, main, options).run();
}

std::optional<Group> spawned_group() { return group_of_this_thread(); }

}  // namespace comm

void spawn(int ranks, const std::function<void(int)>& main) { comm::spawn_with(ranks, main, {}); }

}  // namespace headrace
