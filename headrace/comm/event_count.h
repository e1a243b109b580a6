// Wakes the threads that wait for something, even those of another process.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace headrace::comm {

/// For a peer that is running, and so about to answer.
inline constexpr std::chrono::microseconds kPeerPatience{500};

/// It may lie in shared memory, where zeros are a new one. A waiter takes `epoch()`, looks at its
/// condition, and then waits with that count, so that it misses nothing.
class alignas(64) EventCount {
 public:
  using Clock = std::chrono::steady_clock;

  /// Call after changing what a waiter's condition reads. It is cheap unless one sleeps.
  void notify();
  [[nodiscard]] uint32_t epoch() const { return epoch_; }

  /// Both return at the next `notify` or at `deadline`, and `sleep` also for a signal.
  void poll(uint32_t seen, Clock::time_point deadline) const;
  void sleep(uint32_t seen, Clock::time_point deadline = Clock::time_point::max());

  /// Waking from sleep takes longer than a small stage does, so it polls for a moment first.
  template <class Condition>
  void wait_until(const Condition& holds) {
    for (uint32_t seen = epoch(); !holds(); seen = epoch()) {
      poll(seen, Clock::now() + kPeerPatience);
      if (epoch() == seen) sleep(seen);
    }
  }

 private:
  std::atomic<uint32_t> epoch_ = 0;
  std::atomic<uint32_t> sleepers_ = 0;
};

}  // namespace headrace::comm
