// The work of the backends that pass bytes through memory.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <chrono>
#include <span>
#include <utility>

#include "headrace/comm/bell.h"

namespace headrace::comm {

/// Whoever may have ended it rings the bell.
class RingingWork : public c10d::Work {
 public:
  RingingWork(at::Tensor tensor, Bell& bell) : tensor_(std::move(tensor)), bell_(bell) {}

  [[nodiscard]] std::span<char> bytes() const {
    return {const_cast<char*>(static_cast<const char*>(tensor_.const_data_ptr())),
            tensor_.nbytes()};
  }
  void end() { has_ended_ = true; }

  bool isCompleted() override { return has_ended_; }

  /// Returns false after `timeout`. Waking from sleep takes longer than a small message does.
  bool wait(std::chrono::milliseconds timeout) override {
    const Bell::Clock::time_point began = Bell::Clock::now();
    for (uint32_t heard = bell_.rings(); !has_ended_ && !is_aborted_; heard = bell_.rings()) {
      advance();
      if (has_ended_) break;
      const Bell::Clock::time_point now = Bell::Clock::now();
      if (now >= began + timeout) {
        check_peer();
        break;
      }
      now < began + patience() ? bell_.poll(heard, began + patience())
                               : bell_.sleep(heard, began + timeout);
    }
    return has_ended_;
  }

  void abort() override {
    is_aborted_ = true;
    bell_.ring();
  }

 protected:
  /// Does what the waiting thread can.
  virtual void advance() {}
  /// Throws if the work can no longer end.
  virtual void check_peer() = 0;
  [[nodiscard]] virtual std::chrono::microseconds patience() const { return kPeerPatience; }

 private:
  at::Tensor tensor_;
  Bell& bell_;
  std::atomic<bool> has_ended_ = false;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace headrace::comm
