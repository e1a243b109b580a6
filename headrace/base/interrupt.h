// Lets Ctrl-C end a wait. It needs no signal handler of ours: the front end says how to ask.
#pragma once

#include <chrono>
#include <functional>

namespace headrace {

/// `check` throws if the user has interrupted the calling thread. Set it before any rank starts.
void set_interrupt_check(std::function<void()> check);

/// A long wait calls this every `kInterruptPeriod`.
void check_interrupt();

/// While it lives, this thread's waits call `poll` in place of the check, and so go on. Within
/// `poll`, `check_interrupt` asks as usual.
class InterruptDiversion {
 public:
  explicit InterruptDiversion(std::function<void()> poll);
  InterruptDiversion(const InterruptDiversion&) = delete;
  InterruptDiversion& operator=(const InterruptDiversion&) = delete;
  ~InterruptDiversion();

 private:
  std::function<void()> outer_;
};

inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

}  // namespace headrace
