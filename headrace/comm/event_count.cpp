#include "headrace/comm/event_count.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>
#include <thread>

namespace headrace::comm {

// `std::atomic::wait` has no time limit, and does not reach across processes.
void EventCount::notify() {
  ++epoch_;
  if (sleepers_ > 0) syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void EventCount::poll(uint32_t seen, Clock::time_point deadline) const {
  while (epoch_ == seen && Clock::now() < deadline) std::this_thread::yield();
}

void EventCount::sleep(uint32_t seen, Clock::time_point deadline) {
  const int64_t left = std::chrono::nanoseconds(deadline - Clock::now()).count();
  if (left <= 0) return;
  const timespec patience{.tv_sec = left / std::nano::den, .tv_nsec = left % std::nano::den};
  ++sleepers_;
  syscall(SYS_futex, &epoch_, FUTEX_WAIT, seen, &patience, nullptr, 0);
  --sleepers_;
}

}  // namespace headrace::comm
