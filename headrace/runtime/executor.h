// Runs step programs on the ranks of this process: on threads of its own, or as one rank of a mesh.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "headrace/comm/device_copier.h"
#include "headrace/comm/streams.h"
#include "headrace/comm/threads.h"
#include "headrace/compile/arena.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/runtime/gradients.h"

namespace headrace::runtime {

class Executor {
 public:
  struct Options {
    int ranks = 0;
    std::vector<c10::Device> devices;  // by rank, or none
    std::optional<Mesh> mesh;          // nothing if the ranks are threads
    double timeout = 0;
    Facts facts;  // that the ranks of a mesh must share
    /// With a mesh: tasks always run on the caller's thread, and under all its modes.
    bool keeps_callers_thread = false;
  };

  struct Job {
    const Schedule& schedule;  // which is repeated if there are more micro-batches
    const Tasks& tasks;
    Passes passes = Passes::both;
    Buckets* buckets = nullptr;                            // which expect the uses of these tasks
    Facts facts;                                           // that the processes must share
    std::function<std::shared_ptr<void>()> attach_thread;  // held while a thread runs its program
    bool runs_only_aten = false;
    comm::Streams streams;
    std::span<int64_t> peak_bytes;  // by rank, which the processes tell each other
  };

  explicit Executor(Options options);

  /// Assembles the ranks' programs and runs this process's. Ctrl-C stops them after their running
  /// actions. Unless it is a backward pass alone, their actions' times go to `timeline`.
  void run(const Job& job, schedule::Timeline& timeline);

  /// Runs `work` on each rank of this process, with `streams` and the rank's device as the current
  /// ones. What it sends arrives on the receiver's device. `streams` are this thread's current ones
  /// too.
  void on_ranks(const comm::Streams& streams, const comm::ThreadGroup::Job& work,
                const std::function<void()>& meanwhile = {});
  /// Adds them to `.grad`, each rank its own.
  void commit(Gradients& gradients, double factor, const comm::Streams& streams);

  /// Null if this process runs all ranks.
  [[nodiscard]] Coordinator* coordinator() const { return coordinator_.get(); }
  /// Whether this process runs that rank.
  [[nodiscard]] bool runs(int rank) const { return !coordinator_ || coordinator_->rank() == rank; }
  /// In the running call.
  [[nodiscard]] int replicas() const { return coordinator_ ? coordinator_->replicas() : 1; }
  /// For work that the other processes should wait for, however long it takes.
  [[nodiscard]] std::shared_ptr<void> keep_busy() const {
    return coordinator_ ? coordinator_->pipeline_peers().keep_busy() : nullptr;
  }

  compile::Arena& arena(int rank) { return arenas_[rank]; }
  GradientBuffers& gradient_buffers() { return gradient_buffers_; }

  using Lock = std::unique_lock<std::recursive_mutex>;

  /// Held by each call. A step's backward pass may lead into an earlier call's. Throws `Error` on a
  /// rank's thread, which would wait for its own call.
  [[nodiscard]] Lock lock();
  [[nodiscard]] bool is_rank_thread() const { return threads_ && threads_->has_this_thread(); }

 private:
  const std::vector<schedule::Program>& agree_on_programs(const Job& job);
  std::vector<schedule::Interval> run_own_program(const Job& job, const schedule::Program& program,
                                                  const LoopHooks& hooks,
                                                  const std::function<void()>& meanwhile);
  void run_with_copiers(const comm::ThreadGroup::Job& work, const std::function<void()>& meanwhile);

  const std::vector<c10::Device> devices_;
  std::vector<compile::Arena> arenas_;  // by rank
  GradientBuffers gradient_buffers_;
  Programs programs_;
  const std::unique_ptr<Coordinator> coordinator_;
  std::recursive_mutex mutex_;
  const std::unique_ptr<comm::ThreadGroup> threads_;  // null if it keeps the caller's
  std::vector<comm::DeviceCopier> copiers_;           // by rank
};

}  // namespace headrace::runtime
