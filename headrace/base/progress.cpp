#include "headrace/base/progress.h"

#include <iostream>
#include <utility>

#include "headrace/base/environment.h"

namespace headrace {
namespace {

constexpr std::chrono::seconds kQuietTime{3};

Progress*& outermost_progress() {
  thread_local Progress* progress = nullptr;
  return progress;
}

}  // namespace

Progress::Progress(std::string task) : task_(std::move(task)) {
  if (!is_switched_on("HEADRACE_PROGRESS", "print no progress")) task_.clear();
  if (outermost_progress() == nullptr) outermost_progress() = this;
}

Progress::~Progress() {
  if (outermost_progress() == this) outermost_progress() = nullptr;
}

void Progress::note(std::string_view state) {
  Progress* self = outermost_progress();
  const auto now = std::chrono::steady_clock::now();
  if (self == nullptr || self->task_.empty() || now - self->last_ < kQuietTime) return;
  self->last_ = now;
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(now - self->start_);
  std::cerr << concat("Headrace is ", self->task_, ", ", seconds.count(), " s: ", state, '\n');
}

}  // namespace headrace
