#include "headrace/comm/world.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <tuple>
#include <utility>

namespace headrace::comm {
namespace {

// For peers to answer a hang-up.
constexpr Seconds kClosingPatience{5};
constexpr Seconds kBrokenClosingPatience{0.5};
// For a message to come off the other line, when one of two is lost.
constexpr std::chrono::milliseconds kOvertakingTime{200};

Frame frame_of_error(Frame::Kind kind, const std::exception_ptr& error, int name) {
  Frame frame = pack(0, {.error = error}, name);
  frame.kind = kind;
  return frame;
}

// Gloo begins with its source file, and ends with advice.
std::string_view gist_of(std::string_view reason) {
  const size_t end_of_source = reason.find("] ");
  if (reason.starts_with('[') && end_of_source != std::string_view::npos) {
    reason.remove_prefix(end_of_source + 2);
  }
  return reason.substr(0, reason.find(". "));
}

RankError rank_error_in(const Frame& frame) {
  try {
    std::rethrow_exception(unpack(frame).error);
  } catch (const RankError& error) {
    return error;
  }
}

}  // namespace

World::World(Setup setup)
    : rank_(setup.rank),
      names_(std::move(setup.names)),
      share_a_process_(setup.share_a_process),
      traffic_(names_.size()),
      line_(std::move(setup.line)),
      side_line_(std::move(setup.side_line)) {
  for (const int name : names_) standings_.push_back({.name = name});
  if (line_ && line_->bell() != nullptr) changed_ = line_->bell();
  if (line_) line_->open(*this);
  if (side_line_) side_line_->open(*this);
}

bool World::is_broken() {
  const Lock lock(mutex_);
  return is_broken_;
}

// A child would share its parent's shared memory, and each would get messages meant for the other.
void World::check_process() const {
  if (share_a_process_ || getpid() == process_) return;
  fail("This process was forked from rank ", name_of(rank_), ", and cannot use that rank's group. ",
       "Make the call in the rank's own process.");
}

void World::send(int peer, Tag tag, const Message& message) {
  check_process();
  // A peer that has not heard yet would take it for the message that it is waiting for.
  if (const Lock lock(mutex_); failure_) std::rethrow_exception(failure_);
  Frame frame = pack(tag, message, name_of(rank_));
  if (peer == rank_) {
    copy_bodies(frame);
    on_frame(peer, std::move(frame));
    return;
  }
  frame.receipt = receipt_for(peer, !frame.bodies.empty());
  line_->post(peer, std::move(frame));
}

std::shared_ptr<void> World::receipt_for(int peer, bool is_lent) {
  const Lock lock(mutex_);
  Traffic& traffic = traffic_[peer];
  ++traffic.sent;
  ++traffic.on_their_way;
  traffic.lent += is_lent ? 1 : 0;
  last_active_ = Clock::now();
  return {this, [&traffic, is_lent](World* world) {
            const Lock relock(world->mutex_);
            --traffic.on_their_way;
            traffic.lent -= is_lent ? 1 : 0;
            world->changed_->ring();
          }};
}

Message World::receive(int peer, Tag tag, Seconds timeout) {
  const std::pair key(peer, tag);
  Frame frame;
  wait_until(peer, timeout, [&] {
    if (const auto first = inbox_.lower_bound(key); first != inbox_.end() && first->first == key) {
      frame = std::move(inbox_.extract(first).mapped());
      return true;
    }
    if (Traffic& traffic = traffic_[peer];
        is_ordered() && peer != rank_ && traffic.requested == traffic.received) {
      ++traffic.requested;
      line_->request(peer);
    }
    return false;
  });
  return unpack(frame);
}

void World::follow(std::vector<Transfer> order) {
  if (!is_ordered()) return;
  std::erase_if(order, [&](const Transfer& transfer) { return transfer.peer == rank_; });
  {
    const Lock lock(mutex_);
    for (const Transfer& transfer : order) {
      if (!transfer.is_sent) ++traffic_[transfer.peer].requested;
    }
  }
  line_->follow(order);
}

void World::flush(Seconds timeout) {
  for (int peer = 0; peer < ranks(); ++peer) {
    wait_for_receipts(peer, &Traffic::on_their_way, timeout);
  }
}

// An ordered engine ignores tags, so the program's own calls must not overtake even a small send.
void World::reclaim(int peer, Seconds timeout) {
  wait_for_receipts(peer, is_ordered() ? &Traffic::on_their_way : &Traffic::lent, timeout);
}

// What a rank that has left has not read no longer matters.
void World::wait_for_receipts(int peer, uint64_t Traffic::* count, Seconds timeout) {
  if (const Lock lock(mutex_); traffic_[peer].*count == 0 && !is_broken_) return;
  if (peer != rank_) line_->hurry(peer);
  wait_until(peer, timeout,
             [&] { return traffic_[peer].*count == 0 || standings_[peer].departure; });
}

void World::raise_alarm(uint64_t occasion) {
  {
    const Lock lock(mutex_);
    if (is_alarmed(occasion)) return;
    note_alarm(occasion);
  }
  tell_all({.kind = Frame::Kind::alarm, .tag = occasion});
}

void World::note_alarm(uint64_t occasion) {
  if (is_alarmed(occasion)) return;
  alarms_[alarm_count_ % alarms_.size()] = occasion;
  ++alarm_count_;
}

bool World::is_alarmed(uint64_t occasion) const {
  const size_t count = std::min(alarm_count_.load(), alarms_.size());
  return std::count(alarms_.begin(), alarms_.begin() + count, occasion) > 0;
}

std::shared_ptr<void> World::keep_busy() {
  const Lock lock(mutex_);
  ++busy_;
  return {this, [self = shared_from_this()](World* world) {
            const Lock relock(world->mutex_);
            --world->busy_;
            world->last_active_ = Clock::now();
          }};
}

Status World::status() {
  const auto holdups = is_ordered() && !awaited_.empty() ? line_->holdups() : std::vector<int>();
  // The line has moved on, though no wait has ended yet.
  const auto is_over = [&](int peer) { return std::ranges::count(holdups, peer) == 0; };
  if (std::ranges::any_of(std::exchange(last_holdups_, holdups), is_over))
    last_active_ = Clock::now();
  Status own{.is_busy = busy_ > 0, .awaited = awaited_, .silence = Clock::now() - last_active_};
  std::ranges::copy(holdups, std::back_inserter(own.awaited));
  return own;
}

// The others are told first, so that they have the verdict before this rank can exit.
void World::abandon(const std::exception_ptr& error) {
  if (const Lock lock(mutex_); failure_) return;
  tell_all(frame_of_error(Frame::Kind::verdict, error, name_of(rank_)));
  break_with(error);
}

void World::break_with(const std::exception_ptr& error) {
  const Lock lock(mutex_);
  if (!failure_) failure_ = error;
  is_broken_ = true;
  changed_->ring();
}

Line* World::control_line() const { return is_ordered() ? side_line_.get() : line_.get(); }

void World::tell_all(const Frame& frame) {
  for (int peer = 0; control_line() != nullptr && peer < ranks(); ++peer) {
    if (peer != rank_) control_line()->post(peer, frame);
  }
}

void World::on_frame(int peer, Frame frame) {
  if (frame.kind == Frame::Kind::verdict) {
    break_with(unpack(frame).error);
    return;
  }
  Lock lock(mutex_);
  Standing& standing = standings_[peer];
  ++standing.heard;
  if (frame.kind == Frame::Kind::message) {
    ++traffic_[peer].received;
    inbox_.emplace(std::pair(peer, frame.tag), std::move(frame));
  } else if (frame.kind == Frame::Kind::alarm) {
    note_alarm(frame.tag);
  } else if (frame.kind == Frame::Kind::status) {
    standing.status = Status::from_record(frame.record);
    ++standing.answers;
  } else if (frame.kind == Frame::Kind::farewell) {
    standing.departure = rank_error_in(frame);
    standing.said_farewell = true;
    traffic_[peer].promised = frame.tag;
  } else if (frame.kind == Frame::Kind::roll_call) {
    Frame answer{.kind = Frame::Kind::status, .record = status().record()};
    lock.unlock();
    control_line()->post(peer, std::move(answer));
    return;
  }
  lock.unlock();
  changed_->ring();
}

void World::await_last_words(int peer) {
  const auto deadline = Clock::now() + kOvertakingTime;
  const auto is_over = [&] {
    const Lock lock(mutex_);
    const Traffic& traffic = traffic_[peer];
    return has_left_ || (standings_[peer].said_farewell && traffic.received >= traffic.promised);
  };
  for (uint32_t heard = changed_->rings(); !is_over() && Clock::now() < deadline;
       heard = changed_->rings()) {
    changed_->sleep(heard, deadline);
  }
}

void World::on_loss(int peer, const std::string& reason) {
  if (side_line_) await_last_words(peer);
  const Lock lock(mutex_);
  Standing& standing = standings_[peer];
  traffic_[peer].promised = 0;
  if (!standing.departure) {
    standing.departure.emplace(
        standing.name,
        concat("Rank ", standing.name, " has died or is cut off: rank ", name_of(rank_),
               " lost its connection to it (", gist_of(reason), ")."));
  }
  changed_->ring();
}

void World::say_farewell(const std::exception_ptr& error) {
  const int name = name_of(rank_);
  const RankError ended(name, concat("Rank ", name, " has ended while another rank waits for it. ",
                                     "Every rank must make the same calls in the same order."));
  std::exception_ptr cause = error;
  // It may overtake another rank's word of why the group is broken.
  if (const Lock lock(mutex_); !cause) cause = failure_ ? failure_ : std::make_exception_ptr(ended);
  Frame farewell = frame_of_error(Frame::Kind::farewell, cause, name);
  if (line_->owes_frames()) abandon(unpack(farewell).error);
  for (int peer = 0; control_line() != nullptr && peer < ranks(); ++peer) {
    if (peer == rank_) continue;
    Lock lock(mutex_);
    farewell.tag = traffic_[peer].sent;
    lock.unlock();
    control_line()->post(peer, farewell);
  }
}

void World::leave(const std::exception_ptr& error) {
  Lock lock(mutex_);
  if (!line_ || std::exchange(has_left_, true)) return;
  const Seconds timeout = last_timeout_;
  lock.unlock();
  say_farewell(error);
  Seconds patience = kClosingPatience;
  try {
    flush(timeout);
  } catch (...) {
    patience = kBrokenClosingPatience;
  }
  const bool is_quiet = line_->close(patience);
  if ((side_line_ && !side_line_->close(patience)) || !is_quiet) {
    std::ignore = std::make_unique<std::shared_ptr<World>>(shared_from_this()).release();
  }
  lock.lock();
  if (failure_) return;
  failure_ = std::make_exception_ptr(
      Error(concat("Rank ", name_of(rank_), " has left its group, which can no longer be used. ",
                   "A group of `spawn` lasts only until its function returns.")));
  changed_->ring();
}

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace headrace::comm
