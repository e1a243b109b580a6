// A world's wait for one peer: it polls, then sleeps, heeds Ctrl-C and calls the roll.
#include <algorithm>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/signal.h"
#include "headrace/comm/world.h"

namespace headrace::comm {
namespace {

// A longer gap between two looks at the clock means that this process was itself stopped.
constexpr Seconds kLongestTick{1};

}  // namespace

// Lives while the lock is held, and lets go of it only within its methods.
class World::Wait {
 public:
  Wait(World& world, Lock& lock, int peer, Seconds timeout)
      : world_(world),
        lock_(lock),
        peer_(peer),
        timeout_(timeout),
        roll_call_(world.rank_, peer, timeout) {
    world_.awaited_.push_back(peer);
    world_.last_active_ = began_;
    fetch();
  }

  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;

  ~Wait() {
    if (!lock_.owns_lock()) lock_.lock();
    world_.awaited_.erase(std::ranges::find(world_.awaited_, peer_));
    world_.last_active_ = Clock::now();
  }

  // Returns when something may have changed.
  void pause() {
    const auto& departure = world_.standings_[peer_].departure;
    const Traffic& traffic = world_.traffic_[peer_];
    if (departure && traffic.received >= traffic.promised) {
      convict(*departure);
    } else if (Clock::now() < last_tick_ + kInterruptPeriod) {
      await_change();
    } else {
      tick();
    }
    fetch();
  }

 private:
  void fetch() {
    heard_ = world_.changed_->rings();
    if (peer_ == world_.rank_) return;
    lock_.unlock();
    world_.line_->fetch(peer_);
    lock_.lock();
  }

  // Waking from sleep takes longer than a small message does.
  void await_change() {
    lock_.unlock();
    if (Clock::now() < began_ + kPeerPatience) {
      world_.changed_->poll(heard_, began_ + kPeerPatience);
    } else {
      world_.changed_->sleep(heard_, last_tick_ + kInterruptPeriod);
    }
    lock_.lock();
  }

  void tick() {
    const Clock::time_point now = Clock::now();
    waited_ += std::min<Seconds>(now - std::exchange(last_tick_, now), kLongestTick);
    if (waited_ >= timeout_ / RollCall::kRoundsPerTimeout) {
      waited_ = {};
      call_roll();
    }
    lock_.unlock();
    heed_interrupt();
    lock_.lock();
  }

  void call_roll() {
    world_.standings_[world_.rank_].status = world_.status();
    if (const auto verdict = roll_call_.judge(world_.standings_)) {
      convict(*verdict);
      return;
    }
    lock_.unlock();
    world_.tell_all({.kind = Frame::Kind::roll_call});
    lock_.lock();
  }

  // The interrupt itself is thrown only once, as Python demands.
  void heed_interrupt() {
    try {
      check_interrupt();
    } catch (...) {
      const int name = world_.name_of(world_.rank_);
      world_.abandon(std::make_exception_ptr(
          RankError(name, concat("Rank ", name, " was interrupted while it waited for rank ",
                                 world_.name_of(peer_), ", so its group can no longer be used."))));
      throw;
    }
  }

  void convict(const RankError& verdict) {
    const std::exception_ptr error = std::make_exception_ptr(verdict);
    lock_.unlock();
    world_.abandon(error);
    lock_.lock();
  }

  World& world_;
  Lock& lock_;
  int peer_;
  Seconds timeout_;
  RollCall roll_call_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point last_tick_ = began_;
  Seconds waited_{};    // since the last round
  uint32_t heard_ = 0;  // of the bell, before the last look at the world
};

void World::wait_until(int peer, Seconds timeout, c10::function_ref<bool()> holds) {
  check_process();
  Lock lock(mutex_);
  last_timeout_ = timeout;
  for (Wait wait(*this, lock, peer, timeout); !failure_; wait.pause()) {
    if (holds()) return;
  }
  std::rethrow_exception(failure_);
}

}  // namespace headrace::comm
