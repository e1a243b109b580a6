// Background threads that may be stuck in an engine for good, and so are joined with a time limit.
#pragma once

#include <algorithm>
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
      job();
      promise.set_value();
    }).detach();
  }

  /// Whether all that were started have ended in time.
  bool join(Seconds patience) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    std::unique_lock lock(mutex_);
    const std::vector<std::shared_future<void>> ends = ends_;
    lock.unlock();
    return std::ranges::all_of(ends, [&](const auto& end) {
      return end.wait_until(deadline) == std::future_status::ready;
    });
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_future<void>> ends_;
};

}  // namespace headrace::comm
