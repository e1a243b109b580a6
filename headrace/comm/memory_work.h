// The work of the backends that pass bytes through memory.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <chrono>
#include <span>
#include <utility>

#include "headrace/comm/event_count.h"

namespace headrace::comm {

/// Whoever may have ended it notifies the event count.
class MemoryWork : public c10d::Work {
 public:
  MemoryWork(at::Tensor tensor, EventCount& events) : tensor_(std::move(tensor)), events_(events) {}

  [[nodiscard]] std::span<char> bytes() const {
    return {const_cast<char*>(static_cast<const char*>(tensor_.const_data_ptr())),
            tensor_.nbytes()};
  }
  void end() { has_ended_ = true; }

  bool isCompleted() override { return has_ended_; }

  /// Returns false after `timeout`. Waking from sleep takes longer than a small message does.
  bool wait(std::chrono::milliseconds timeout) override {
    const EventCount::Clock::time_point began = EventCount::Clock::now();
    for (uint32_t seen = events_.epoch(); !has_ended_ && !is_aborted_; seen = events_.epoch()) {
      advance();
      if (has_ended_) break;
      const EventCount::Clock::time_point now = EventCount::Clock::now();
      if (now >= began + timeout) {
        check_peer();
        break;
      }
      now < began + patience() ? events_.poll(seen, began + patience())
                               : events_.sleep(seen, began + timeout);
    }
    return has_ended_;
  }

  void abort() override {
    is_aborted_ = true;
    events_.notify();
  }

 protected:
  /// Does what the waiting thread can.
  virtual void advance() {}
  /// Throws if the work can no longer end.
  virtual void check_peer() = 0;
  [[nodiscard]] virtual std::chrono::microseconds patience() const { return kPeerPatience; }

 private:
  at::Tensor tensor_;
  EventCount& events_;
  std::atomic<bool> has_ended_ = false;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace headrace::comm
