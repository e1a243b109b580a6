#include "headrace/runtime/executor.h"

#include <ATen/ThreadLocalState.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <limits>
#include <thread>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/message.h"
#include "headrace/runtime/agreement.h"
#include "headrace/runtime/link.h"

namespace headrace::runtime {
namespace {

// Within this many seconds, peers that answer have let the program end in good order.
constexpr double kGraceSeconds = 3;
// An alarm leaves before the zeros of its rank, but takes another way.
constexpr std::chrono::milliseconds kAlarmDelay{50};

// After an optimizer's step, this thread's OpenMP workers spin for milliseconds on the cores that
// the ranks need. Its next parallel operator starts them again. An older runtime cannot stop them.
void stop_idle_workers() {
  using Pause = int (*)(int);
  constexpr int kSoft = 1;
  static const auto kPause = reinterpret_cast<Pause>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (kPause != nullptr) kPause(kSoft);
}

/// Stops one run of the programs for Ctrl-C, or for another process's failure.
class Interruption {
 public:
  /// `coordinator` may be null.
  explicit Interruption(Coordinator* coordinator) : coordinator_(coordinator) {}

  [[nodiscard]] LoopHooks hooks();

  /// On the caller's thread, while it waits for the ranks.
  void poll();
  /// Throws what has interrupted them, if anything has.
  void rethrow() const;

 private:
  Coordinator* coordinator_;
  std::exception_ptr error_;
  double since_ = 0;
  std::atomic<bool> is_interrupted_ = false;
};

LoopHooks Interruption::hooks() {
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

class Alone final : public comm::Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int ranks() const override { return 1; }
  void send(int peer, comm::Tag /*tag*/, comm::Message /*message*/) override { refuse(peer); }
  comm::Message receive(int peer, comm::Tag /*tag*/) override { refuse(peer); }

 private:
  [[noreturn]] static void refuse(int peer) { fail("This process has no thread for rank ", peer); }
};

// In place of the process's one rank thread. Two threads that take turns are two for Linux to
// place, and it often leaves the rank threads of two processes on one core and their callers on
// another. The job sees none of the caller's modes, and its waits call `meanwhile`. It must run no
// Python, where Ctrl-C would be taken for the job's own failure.
void run_on_this_thread(const comm::ThreadGroup::Job& job, const std::function<void()>& meanwhile) {
  static const at::ThreadLocalState of_a_new_thread =
      std::async(std::launch::async, [] { return at::ThreadLocalState(); }).get();
  const at::ThreadLocalStateGuard state(of_a_new_thread);
  const InterruptDiversion diversion(meanwhile);
  Alone alone;
  job(alone);
}

// Also calls `meanwhile` between actions, every `kInterruptPeriod`.
LoopHooks with_polling(LoopHooks hooks, std::function<void()> meanwhile) {
  hooks.should_stop = [should_stop = std::move(hooks.should_stop), meanwhile = std::move(meanwhile),
                       last = seconds_now()]() mutable {
    if (const double now = seconds_now(); comm::Seconds(now - last) >= kInterruptPeriod) {
      last = now;
      const InterruptDiversion none(nullptr);
      meanwhile();
    }
    return should_stop();
  };
  return hooks;
}

}  // namespace

Executor::Executor(Options options)
    : devices_(std::move(options.devices)),
      arenas_(options.ranks),
      coordinator_(options.mesh ? std::make_unique<Coordinator>(*options.mesh,
                                                                comm::Seconds(options.timeout),
                                                                std::move(options.facts))
                                : nullptr),
      threads_(options.keeps_callers_thread
                   ? nullptr
                   : std::make_unique<comm::ThreadGroup>(coordinator_ ? 1 : options.ranks)) {}

Executor::Lock Executor::lock() {
  if (is_rank_thread()) {
    fail(
        "Pipeline: a layer or a hook calls the pipeline that is running it. Call that outside the "
        "model.");
  }
  return Lock(mutex_);
}

// Each rank plans as if its replicas had the same to run, and they compare notes only if not.
const std::vector<schedule::Program>& Executor::agree_on_programs(const Job& job) {
  const schedule::Step own = step_of(job.tasks, job.passes);
  if (!coordinator_) return programs_.of(job.schedule, own, own);
  const int rank = coordinator_->rank();
  const auto programs_for = [&](schedule::Step joint) {
    if (job.buckets != nullptr) {
      add_collectives(joint, job.schedule, rank, job.tasks, job.buckets->plan().buckets,
                      job.buckets->all_uses());
    } else if (coordinator_->shards() > 1) {
      add_collectives(joint, job.schedule, rank, job.tasks, {}, {});
    }
    return &programs_.of(job.schedule, own, std::move(joint));
  };
  const std::vector<schedule::Program>* programs = programs_for(own);
  Coordinator::SyncPoint point{.topic = "running", .facts = job.facts};
  if (!job.peak_bytes.empty()) point.to_pipeline = {{.text = std::to_string(job.peak_bytes[rank])}};
  if (job.buckets == nullptr) {
    take_numbers(coordinator_->sync(std::move(point)).pipeline, job.peak_bytes);
    return *programs;
  }
  const std::string description = describe_step(own, *job.buckets);
  const std::string digest = point.to_replicas.text = checksum(description);
  const Coordinator::Received heard = coordinator_->sync_all(std::move(point));
  take_numbers(heard.pipeline, job.peak_bytes);
  const comm::Communicator& replicas = coordinator_->replica_peers();
  if (std::ranges::count(heard.replicas, digest, &comm::Message::text) < replicas.ranks()) {
    replicas.or_abandon([&] {
      programs = programs_for(join_steps(comm::exchange(replicas, {{.text = description}}),
                                         job.schedule, rank, *job.buckets));
    });
  }
  coordinator_->connect_replicas();
  return *programs;
}

void Executor::run(const Job& job, schedule::Timeline& timeline) {
  const std::vector<schedule::Program>& programs = agree_on_programs(job);
  Interruption interruption(coordinator_.get());
  LoopHooks hooks = interruption.hooks();
  hooks.buckets = job.buckets;
  const auto meanwhile = [&] { interruption.poll(); };
  timeline.ranks.resize(programs.size());
  const auto note = [&](int rank, std::vector<schedule::Interval> intervals) {
    if (job.passes != Passes::backward) timeline.ranks[rank].intervals = std::move(intervals);
  };
  try {
    if (coordinator_) {
      const int rank = coordinator_->rank();
      note(rank, run_own_program(job, programs[rank], hooks, meanwhile));
    } else {
      const auto work = [&](comm::Transport& self) {
        const auto attached = job.attach_thread ? job.attach_thread() : nullptr;
        note(self.rank(), run_program(self, programs[self.rank()], job.tasks, hooks));
      };
      if (job.streams.empty() && programs.size() > 1) stop_idle_workers();
      on_ranks(job.streams, work, meanwhile);
    }
  } catch (const RankError&) {
    interruption.rethrow();
    if (coordinator_) coordinator_->hear_failure();
    throw;
  }
  interruption.rethrow();
}

std::vector<schedule::Interval> Executor::run_own_program(const Job& job,
                                                          const schedule::Program& program,
                                                          const LoopHooks& hooks,
                                                          const std::function<void()>& meanwhile) {
  coordinator_->begin_run(job.buckets != nullptr);
  const double start = seconds_now();
  std::vector<schedule::Interval> intervals;
  const auto run = [&](const LoopHooks& own) {
    const auto attached = job.attach_thread ? job.attach_thread() : nullptr;
    intervals = run_program(coordinator_->pipeline_peers(), program, job.tasks, own);
  };
  if (!threads_) {
    const InterruptDiversion diversion(meanwhile);
    run(hooks);
  } else if (job.runs_only_aten && job.streams.empty()) {
    run_on_this_thread([&](const comm::Transport&) { run(with_polling(hooks, meanwhile)); },
                       meanwhile);
  } else {
    on_ranks(job.streams, [&](const comm::Transport&) { run(hooks); }, meanwhile);
  }
  // Machines have no clock in common, but they have all just left one sync point.
  for (schedule::Interval& interval : intervals)
    interval = {.start = interval.start - start, .end = interval.end - start};
  return intervals;
}

void Executor::commit(Gradients& gradients, double factor, const comm::Streams& streams) {
  const auto share_out = [&](const comm::ThreadGroup::Job& work) {
    coordinator_&& streams.empty() ? run_on_this_thread(work, [] {}) : on_ranks(streams, work);
  };
  gradients.commit(share_out, factor);
}

void Executor::on_ranks(const comm::Streams& streams, const comm::ThreadGroup::Job& work,
                        const std::function<void()>& meanwhile) {
  if (streams.empty()) {
    threads_->run(work, meanwhile);
    return;
  }
  // In a round of its own, since a rank that failed here would leave the others waiting.
  threads_->run([&](comm::Transport& self) {
    streams.adopt(devices_.empty() ? std::nullopt : std::optional(devices_[self.rank()]));
  });
  if (std::ranges::adjacent_find(devices_, std::not_equal_to()) != devices_.end()) {
    run_with_copiers(work, meanwhile);
  } else {
    threads_->run(work, meanwhile);
  }
}

void Executor::run_with_copiers(const comm::ThreadGroup::Job& work,
                                const std::function<void()>& meanwhile) {
  if (copiers_.empty()) copiers_.assign(arenas_.size(), comm::DeviceCopier(devices_));
  std::exception_ptr error;
  try {
    threads_->run([&](comm::Transport& self) { copiers_[self.rank()].serve(self, work); },
                  meanwhile);
  } catch (...) {
    error = std::current_exception();
  }
  for (comm::DeviceCopier& copier : copiers_) copier.finish();
  if (error) std::rethrow_exception(error);
}

}  // namespace headrace::runtime
