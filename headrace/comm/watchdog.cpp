#include "headrace/comm/watchdog.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/record.h"

namespace headrace::comm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kDatagramTag = kFirstTag;
constexpr int64_t kDatagramBytes = 32 * 1024;
constexpr size_t kLongestText = 30'000;
constexpr size_t kMostAwaited = 2048;
constexpr size_t kUnconfirmedDatagrams = 32;
constexpr int kPingsPerTimeout = 8;
// A longer gap between two ticks means that this process was itself stopped.
constexpr Seconds kLongestTick{1};
// For a verdict or a farewell to overtake the news of a closed connection.
constexpr Seconds kOvertakingTime{0.2};
// For a live rank to answer, or for what a rank sent before it left to arrive.
constexpr Seconds kAnsweringTime{1};

// Gloo begins with its source file, and ends with advice.
std::string gist_of(std::string_view reason) {
  const size_t end_of_source = reason.find("] ");
  if (reason.starts_with('[') && end_of_source != std::string_view::npos)
    reason.remove_prefix(end_of_source + 2);
  return std::string(reason.substr(0, reason.find(". ")));
}

RankError read_error(RecordReader& datagram) {
  const int rank = datagram.get<int>();
  return {rank, std::string(datagram.get_text())};
}

}  // namespace

Watchdog::Watchdog(int rank, std::vector<int> names, BackendPointer channel,
                   std::function<void()> abort)
    : rank_(rank),
      names_(std::move(names)),
      channel_(std::move(channel)),
      abort_(std::move(abort)),
      peers_(names_.size()) {
  if (names_.size() == 1) return;
  if (channel_) listener_ = std::thread(&Watchdog::listen, this);
  ticker_ = std::thread(&Watchdog::tick, this);
}

Watchdog::~Watchdog() { leave(std::nullopt); }

void Watchdog::check() const {
  if (!has_failed_) return;
  const Lock lock(mutex_);
  std::rethrow_exception(failure_);
}

void Watchdog::wait(const Awaited& awaited, Work& work) {
  watch(Wait{.awaited = awaited, .work = &work}, [&] { return work.wait_briefly(); });
}

void Watchdog::wait(const Awaited& awaited, c10::function_ref<bool()> has_ended) {
  watch(Wait{.awaited = awaited}, has_ended);
}

void Watchdog::watch(const Wait& given, c10::function_ref<bool()> has_ended) {
  Wait wait = given;
  {
    const Lock lock(mutex_);
    wait.began = last_active_ = now_;
    waits_.push_back(&wait);
  }
  const auto forget = c10::make_scope_exit([&] {
    const Lock lock(mutex_);
    std::erase(waits_, &wait);
    last_active_ = now_;
  });
  while (true) {
    check();
    try {
      if (has_ended()) return;
    } catch (...) {
      blame(wait.awaited, std::current_exception());
    }
    try {
      check_interrupt();
    } catch (...) {  // the interrupt itself is thrown only once, as Python demands
      const auto other =
          std::ranges::find_if(wait.awaited.ranks, [&](int r) { return r != rank_; });
      abandon(std::make_exception_ptr(
          RankError(names_[rank_],
                    concat("Rank ", names_[rank_], " was interrupted while it waited for rank ",
                           names_[*other], ", so its group can no longer be used."))));
      throw;
    }
  }
}

void Watchdog::blame(const Awaited& awaited, const std::exception_ptr& error) {
  std::exception_ptr verdict = error;
  if (!is_a<RankError>(error)) {
    const std::string reason = gist_of(describe(error));
    Lock lock(mutex_);
    const Seconds since = now_;
    for (const int peer : awaited.ranks) ping(peer);
    std::optional<RankError> lost;
    while (!failure_ && !is_stopping_ && !lost && now_ <= since + kAnsweringTime) {
      changed_.wait_for(lock, kInterruptPeriod);
      lost = find_lost(awaited.ranks, since, reason);
    }
    verdict = std::make_exception_ptr(lost.value_or(error_from(names_[rank_], error)));
  }
  abandon(verdict);
  check();
  std::rethrow_exception(verdict);
}

std::optional<RankError> Watchdog::find_lost(std::span<const int> ranks, Seconds since,
                                             const std::string& reason) {
  for (const int rank : ranks) {
    const Peer& peer = peers_[rank];
    if (rank == rank_ || (!peer.farewell && !peer.pinged)) continue;
    if (peer.farewell) return peer.farewell;
    if (now_ <= since + (peer.is_unreachable ? kOvertakingTime : kAnsweringTime)) continue;
    return RankError(names_[rank],
                     concat("Rank ", names_[rank], " has died or is cut off: rank ", names_[rank_],
                            " lost its connection to it (", reason, ")."));
  }
  return std::nullopt;
}

// The blame falls on the cause, and not on a neighbour that waits for it.
std::optional<RankError> Watchdog::judge(const Wait& wait) {
  const Seconds timeout = wait.awaited.timeout;
  const Seconds period = timeout / kPingsPerTimeout;
  const bool is_overdue = now_ - wait.began >= timeout;
  std::vector<int> reached(wait.awaited.ranks.begin(), wait.awaited.ranks.end());
  std::erase(reached, rank_);
  for (const int rank : reached) {
    const Peer& peer = peers_[rank];
    if (peer.farewell && now_ - std::max(peer.left, wait.began) > kAnsweringTime)
      return peer.farewell;
  }
  if (now_ - wait.began < period || reached.empty()) return std::nullopt;
  std::set<int> seen(reached.begin(), reached.end());
  seen.insert(rank_);
  std::vector waits{concat("rank ", names_[rank_], " waits for rank ", names_[reached[0]])};
  bool is_moving = false;
  for (size_t i = 0; i < reached.size(); ++i) {
    const int name = names_[reached[i]];
    const Peer& peer = peers_[reached[i]];
    if (!peer.answered || now_ - *peer.answered >= period) ping(reached[i]);
    if (is_overdue && peer.pinged && now_ - *peer.pinged >= timeout - (2 * period)) {
      return peer.farewell.value_or(RankError(
          name, concat("Rank ", name, " has not answered rank ", names_[rank_], " for ",
                       timeout.count(), " s: it is stopped, dead or cut off, or has not joined ",
                       "the group. If it only needs longer, raise `timeout`.")));
    }
    const Status& status = peer.status;
    const bool is_known = peer.answered > wait.began && now_ - *peer.answered <= 2 * period;
    const bool is_still = is_known && !status.is_busy && status.silence >= timeout;
    is_moving |= !is_still;
    if (is_overdue && is_still && status.awaited.empty()) {
      return RankError(name, concat("Rank ", name, " is alive, but has sent nothing for ",
                                    timeout.count(), " s while rank ", names_[rank_], " waits. It ",
                                    "is stuck, or has not made the same call. If it only needs ",
                                    "longer, raise `timeout`."));
    }
    if (status.awaited.empty()) continue;
    waits.push_back(concat("rank ", name, " waits for rank ", names_[status.awaited[0]]));
    std::ranges::copy_if(status.awaited, std::back_inserter(reached),
                         [&](int rank) { return seen.insert(rank).second; });
  }
  if (!is_overdue || is_moving) return std::nullopt;
  std::ranges::sort(waits);
  return RankError(
      names_[reached[0]],
      concat("The ranks wait for each other: ", join(waits), ". Nothing has moved for ",
             timeout.count(), " s, the `timeout`. Every rank must make the same calls ",
             "in the same order."));
}

void Watchdog::tick() {
  Lock lock(mutex_);
  for (Clock::time_point last = Clock::now(); !is_stopping_;) {
    changed_.wait_for(lock, kInterruptPeriod);
    now_ += std::min<Seconds>(Clock::now() - std::exchange(last, Clock::now()), kLongestTick);
    for (const Wait* wait : waits_) {
      if (const std::optional<RankError> verdict = failure_ ? std::nullopt : judge(*wait)) {
        tell_all(Kind::verdict, *verdict);
        fail_with(std::make_exception_ptr(*verdict));
      }
      if (wait->work != nullptr && wait->began + kInterruptPeriod <= now_) wait->work->nudge();
    }
    if (!abort_at_ || (now_ < *abort_at_ && !is_stopping_)) continue;
    abort_at_.reset();
    lock.unlock();
    abort_();
    lock.lock();
  }
}

void Watchdog::listen() {
  at::Tensor buffer = allocate_bytes(kDatagramBytes);
  for (Lock lock(mutex_); !is_stopping_;) {
    try {
      if (!listening_) listening_ = channel_->receive_from_any(buffer, kDatagramTag);
      const WorkPointer work = listening_;
      lock.unlock();
      const bool has_come = work->wait_briefly();
      lock.lock();
      if (!has_come) continue;
      listening_.reset();
      hear(RecordReader({static_cast<const char*>(buffer.const_data_ptr()), buffer.nbytes()}));
    } catch (const std::exception&) {  // a connection has closed, which the waits find out
      if (!lock.owns_lock()) lock.lock();
      listening_.reset();
      buffer = allocate_bytes(kDatagramBytes);
      if (!is_stopping_) changed_.wait_for(lock, kOvertakingTime);
    }
  }
}

void Watchdog::hear(RecordReader datagram) {
  const int rank = datagram.get<int>();
  Peer& peer = peers_.at(rank);
  ++peer.received;
  for (const auto arrived = datagram.get<uint64_t>(); peer.sent - peer.outbox.size() < arrived;) {
    peer.outbox.front()->mark_ended();
    peer.outbox.pop_front();
  }
  switch (datagram.get<Kind>()) {
    case Kind::alarm:
      note_alarm(datagram.get<uint64_t>());
      if (peer.received % kUnconfirmedDatagrams == 0) ping(rank);
      break;
    case Kind::ping:
      send(rank, Kind::status, [&](RecordWriter& status) {
        std::vector<int> awaited;
        for (const Wait* wait : waits_) {
          std::ranges::copy_if(wait->awaited.ranks, std::back_inserter(awaited), [&](int each) {
            return each != rank_ && awaited.size() < kMostAwaited;
          });
        }
        status.put(busy_ > 0).put((now_ - last_active_).count()).put_list(awaited);
      });
      break;
    case Kind::status:
      peer.status = {.is_busy = datagram.get<bool>(),
                     .silence = Seconds(datagram.get<double>()),
                     .awaited = datagram.get_list<std::vector<int>>()};
      peer.pinged.reset();
      peer.answered = now_;
      break;
    case Kind::verdict:
      fail_with(std::make_exception_ptr(read_error(datagram)));
      break;
    case Kind::farewell:
      peer.farewell = read_error(datagram);
      peer.left = now_;
      break;
  }
}

void Watchdog::ping(int peer) {
  if (peer == rank_ || peers_[peer].pinged) return;
  peers_[peer].pinged = now_;
  send(peer, Kind::ping);
}

void Watchdog::send(int peer, Kind kind, const std::function<void(RecordWriter&)>& write) {
  Peer& to = peers_[peer];
  to.is_unreachable |= !channel_;
  if (peer == rank_ || to.is_unreachable || to.farewell) return;
  RecordWriter writer;
  writer.put(rank_).put(to.received).put(kind);
  if (write) write(writer);
  const std::string record = writer.take();
  const at::Tensor bytes = allocate_bytes(std::ssize(record));
  record.copy(static_cast<char*>(bytes.mutable_data_ptr()), record.size());
  try {
    to.outbox.push_back(channel_->send(bytes, peer, kDatagramTag));
    ++to.sent;
  } catch (const std::exception&) {
    to.is_unreachable = true;
  }
}

void Watchdog::tell_all(Kind kind, const RankError& error) {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    send(peer, kind, [&](RecordWriter& writer) {
      writer.put(error.rank()).put_text(std::string_view(error.what()).substr(0, kLongestText));
    });
  }
}

void Watchdog::raise_alarm(uint64_t occasion) {
  const Lock lock(mutex_);
  if (is_alarmed(occasion)) return;
  note_alarm(occasion);
  for (int peer = 0; peer < std::ssize(peers_); ++peer)
    send(peer, Kind::alarm, [&](RecordWriter& writer) { writer.put(occasion); });
}

void Watchdog::note_alarm(uint64_t occasion) {
  if (is_alarmed(occasion)) return;
  alarms_[alarm_count_ % alarms_.size()] = occasion;
  ++alarm_count_;
}

bool Watchdog::is_alarmed(uint64_t occasion) const {
  const size_t count = std::min(alarm_count_.load(), alarms_.size());
  return std::count(alarms_.begin(), alarms_.begin() + count, occasion) > 0;
}

void Watchdog::count_busy(int change) {
  const Lock lock(mutex_);
  busy_ += change;
  last_active_ = now_;
}

// The others are told first, so that they have the verdict before this rank can exit.
void Watchdog::abandon(const std::exception_ptr& error) {
  const Lock lock(mutex_);
  if (failure_) return;
  tell_all(Kind::verdict, error_from(names_[rank_], error));
  fail_with(error);
}

void Watchdog::fail_with(const std::exception_ptr& error) {
  if (failure_) return;
  failure_ = error;
  has_failed_ = true;
  abort_at_ = now_ + kOvertakingTime;
  for (const Wait* wait : waits_) {
    if (wait->work != nullptr) wait->work->cancel();
  }
}

RankError Watchdog::last_words(const std::exception_ptr& error) const {
  const int name = names_[rank_];
  const Lock lock(mutex_);
  if (error || failure_) return error_from(name, error ? error : failure_);
  return {name,
          concat("Rank ", name, " has ended while another rank waits for it. Every rank must ",
                 "make the same calls in the same order.")};
}

void Watchdog::see_off_datagrams() {
  Lock lock(mutex_);
  const Seconds deadline = now_ + kAnsweringTime;
  for (Peer& peer : peers_) {
    if (peer.outbox.empty()) continue;
    const WorkPointer last = peer.outbox.back();
    const Wait wait{.work = last.get()};
    waits_.push_back(&wait);
    for (bool is_over = false; !is_over && !peer.farewell && now_ < deadline; lock.lock()) {
      lock.unlock();
      try {
        is_over = last->wait_briefly();
      } catch (const std::exception&) {
        is_over = true;
      }
    }
    std::erase(waits_, &wait);
  }
}

void Watchdog::leave(const std::optional<RankError>& last_words) {
  if (!ticker_.joinable()) return;
  Lock lock(mutex_);
  if (last_words) {
    tell_all(Kind::farewell, *last_words);
    lock.unlock();
    see_off_datagrams();
    lock.lock();
  }
  is_stopping_ = true;
  if (listening_) listening_->cancel();
  changed_.notify_all();
  lock.unlock();
  ticker_.join();
  if (listener_.joinable()) listener_.join();
}

}  // namespace headrace::comm
