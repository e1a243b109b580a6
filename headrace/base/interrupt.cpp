#include "headrace/base/interrupt.h"

#include <utility>

namespace headrace {
namespace {

std::function<void()>& interrupt_check() {
  static std::function<void()> check = [] {};
  return check;
}

std::function<void()>& diverted_poll() {
  thread_local std::function<void()> poll;
  return poll;
}

}  // namespace

void set_interrupt_check(std::function<void()> check) { interrupt_check() = std::move(check); }

void check_interrupt() {
  const std::function<void()> poll = diverted_poll();
  const InterruptDiversion none(nullptr);
  poll ? poll() : interrupt_check()();
}

InterruptDiversion::InterruptDiversion(std::function<void()> poll)
    : outer_(std::exchange(diverted_poll(), std::move(poll))) {}

InterruptDiversion::~InterruptDiversion() { diverted_poll() = std::move(outer_); }

}  // namespace headrace
