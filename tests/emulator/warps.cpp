#include "tests/emulator/warps.h"

#include <ucontext.h>

#include <array>
#include <csetjmp>
#include <deque>
#include <vector>

#include "headrace/base/error.h"

namespace headrace::emulator {
namespace {

constexpr unsigned kWarpLanes = 32;
constexpr size_t kStackBytes = size_t{128} << 10U;

enum class Waits : std::uint8_t { for_block, for_warp, for_next_body };

// `swapcontext` makes a system call, so it only starts a fiber, and `_longjmp` resumes it.
struct Fiber {
  std::vector<char> stack = std::vector<char>(kStackBytes);
  std::jmp_buf place{};
  Waits waits = Waits::for_next_body;
  std::array<std::uint64_t, 2> offered{};  // in turn, so that none is overwritten before it is read
  unsigned shuffles = 0;
};

std::deque<Fiber> fibers;
std::jmp_buf scheduler;
unsigned running = 0;
const std::function<void()>* block_body = nullptr;

// NOLINTBEGIN(*-avoid-setjmp-longjmp)
void wait(Waits waits) {
  fibers[running].waits = waits;
  if (_setjmp(fibers[running].place) == 0) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    wait(Waits::for_next_body);
    (*block_body)();
  }
}

void add_fiber() {
  running = fibers.size();
  Fiber& fiber = fibers.emplace_back();
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = kStackBytes};
  makecontext(&context, serve, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

[[gnu::noinline]] Waits resume(unsigned thread) {
  running = thread;
  if (_setjmp(scheduler) == 0) _longjmp(fibers[running].place, 1);
  return fibers[running].waits;
}
// NOLINTEND(*-avoid-setjmp-longjmp)

[[noreturn]] void diverge() {
  fibers.clear();
  fail("The emulated threads wait for different things.");
}

Waits run_warp(unsigned first) {
  for (;;) {
    const Waits waits = resume(first);
    for (unsigned lane = 1; lane < kWarpLanes; ++lane) {
      if (resume(first + lane) != waits) diverge();
    }
    if (waits != Waits::for_warp) return waits;
  }
}

}  // namespace

void run_block(unsigned threads, bool backwards, const std::function<void()>& body) {
  while (fibers.size() < threads) add_fiber();
  block_body = &body;
  for (Waits waits = Waits::for_block; waits == Waits::for_block;) {
    for (unsigned first = 0; first < threads; first += kWarpLanes) {
      const Waits own = run_warp(backwards ? threads - kWarpLanes - first : first);
      if (first > 0 && own != waits) diverge();
      waits = own;
    }
  }
}

unsigned thread_index() { return running; }

void synchronize_block() { wait(Waits::for_block); }

std::uint64_t shuffle(std::uint64_t bits, unsigned mask) {
  const unsigned turn = fibers[running].shuffles++ % 2;
  fibers[running].offered.at(turn) = bits;
  wait(Waits::for_warp);
  return fibers[running ^ mask].offered.at(turn);
}

}  // namespace headrace::emulator
