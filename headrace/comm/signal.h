// Waiting between threads that expect each other soon.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace headrace::comm {

class Signal {
 public:
  /// Call after changing what a waiter's condition reads.
  void raise() {
    count_.fetch_add(1);
    count_.notify_all();
  }

  /// Waking from sleep takes longer than a small stage does, so it polls for `patience` first.
  template <class Condition>
  void wait_until(const Condition& holds, std::chrono::microseconds patience) const {
    for (uint32_t seen = count_.load(); !holds(); seen = count_.load()) {
      const auto deadline = std::chrono::steady_clock::now() + patience;
      while (count_.load() == seen && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      count_.wait(seen);
    }
  }

 private:
  std::atomic<uint32_t> count_ = 0;
};

/// For a peer that is running, and so about to answer.
inline constexpr std::chrono::microseconds kPeerPatience{500};

}  // namespace headrace::comm
