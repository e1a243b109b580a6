#include "headrace/pipeline/distributed/stand_in.h"

#include <ATen/ThreadLocalState.h>

#include <future>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/backend.h"

namespace headrace::pipeline {
namespace {

class Alone final : public comm::Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int ranks() const override { return 1; }
  void send(int peer, comm::Tag /*tag*/, comm::Message /*message*/) override { refuse(peer); }
  comm::Message receive(int peer, comm::Tag /*tag*/) override { refuse(peer); }

 private:
  [[noreturn]] static void refuse(int peer) { fail("This process has no thread for rank ", peer); }
};

}  // namespace

void stand_in(const comm::ThreadGroup::Job& job, const std::function<void()>& meanwhile) {
  static const at::ThreadLocalState of_a_new_thread =
      std::async(std::launch::async, [] { return at::ThreadLocalState(); }).get();
  const at::ThreadLocalStateGuard state(of_a_new_thread);
  const InterruptDiversion diversion(meanwhile);
  Alone alone;
  job(alone);
}

Oversight for_stand_in(Oversight oversight, std::function<void()> meanwhile) {
  oversight.should_stop = [should_stop = std::move(oversight.should_stop),
                           meanwhile = std::move(meanwhile), last = seconds_now()]() mutable {
    if (const double now = seconds_now(); comm::Seconds(now - last) >= kInterruptPeriod) {
      last = now;
      const InterruptDiversion none(nullptr);
      meanwhile();
    }
    return should_stop();
  };
  return oversight;
}

}  // namespace headrace::pipeline
