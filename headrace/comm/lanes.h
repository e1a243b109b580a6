// Background threads that may be stuck in an engine for good, and so are joined with a time limit.
#pragma once

#include <chrono>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "headrace/comm/peers.h"

namespace headrace::comm {

/// For lanes to end after their wire is cut.
inline constexpr Seconds kCutPatience{1};

class Lanes {
 public:
  template <class Job>
  void start(Job job) {
    std::promise<void> promise;
    const std::scoped_lock lock(mutex_);
    ends_.push_back(promise.get_future().share());
    std::thread([job = std::move(job), promise = std::move(promise)]() mutable {
      promise.set_value_at_thread_exit();
      job();
    }).detach();
  }

  /// Whether all that were started have ended in time.
  bool join(Seconds patience) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    std::unique_lock lock(mutex_);
    for (size_t next = 0; next < ends_.size(); ++next) {
      const std::shared_future<void> end = ends_[next];
      lock.unlock();
      if (end.wait_until(deadline) != std::future_status::ready) return false;
      lock.lock();
    }
    return true;
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_future<void>> ends_;
};

}  // namespace headrace::comm
