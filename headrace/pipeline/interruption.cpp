#include "headrace/pipeline/interruption.h"

#include <chrono>
#include <limits>
#include <thread>

#include "headrace/base/interrupt.h"

namespace headrace::pipeline {
namespace {

// Within this many seconds, peers that answer have let the row end in good order.
constexpr double kGraceSeconds = 3;
// An alarm leaves before the zeros of its rank, but takes another way.
constexpr std::chrono::milliseconds kAlarmDelay{50};

}  // namespace

Oversight Interruption::oversight() {
  return {.should_stop =
              [this] {
                return is_interrupted_ || (coordinator_ != nullptr && coordinator_->is_alarmed());
              },
          .follows_failure =
              [this] {
                if (coordinator_ == nullptr) return false;
                std::this_thread::sleep_for(kAlarmDelay);
                return coordinator_->is_alarmed();
              },
          .on_failure =
              [this](const std::string& place) {
                if (coordinator_ == nullptr) return;
                coordinator_->note_place(place);
                coordinator_->raise_alarm();
              }};
}

void Interruption::poll() {
  if (error_) {
    if (coordinator_ != nullptr && seconds_now() > since_ + kGraceSeconds) {
      coordinator_->pipeline_peers().abandon(error_);
      since_ = std::numeric_limits<double>::infinity();
    }
    return;
  }
  try {
    check_interrupt();
  } catch (...) {
    error_ = std::current_exception();
    since_ = seconds_now();
    is_interrupted_ = true;
    if (coordinator_ != nullptr) coordinator_->raise_alarm();
  }
}

void Interruption::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

}  // namespace headrace::pipeline
