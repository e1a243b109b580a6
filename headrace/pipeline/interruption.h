// Stops the ranks' rows for Ctrl-C, and for another process's failure.
#pragma once

#include <atomic>
#include <exception>

#include "headrace/pipeline/distributed/coordinator.h"

namespace headrace::pipeline {

/// For one run of a schedule.
class Interruption {
 public:
  /// `coordinator` may be null.
  explicit Interruption(Coordinator* coordinator) : coordinator_(coordinator) {}

  [[nodiscard]] Oversight oversight();

  /// On the caller's thread, while it waits for the rows.
  void poll();
  /// Throws what has interrupted them, if anything has.
  void rethrow() const;

 private:
  Coordinator* coordinator_;
  std::exception_ptr error_;
  double since_ = 0;
  std::atomic<bool> is_interrupted_ = false;
};

}  // namespace headrace::pipeline
