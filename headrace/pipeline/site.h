// The threads of a pipeline's ranks, and what they keep from one call to the next.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/comm/device_copier.h"
#include "headrace/comm/threads.h"
#include "headrace/compile/arena.h"
#include "headrace/pipeline/gradients.h"
#include "headrace/pipeline/residence.h"
#include "headrace/pipeline/settings.h"

namespace headrace::pipeline {

class Site {
 public:
  explicit Site(Settings given)
      : settings(std::move(given)),
        arenas(settings.ranks),
        coordinator(settings.mesh ? std::make_unique<Coordinator>(settings) : nullptr),
        threads_(coordinator ? 1 : settings.ranks) {}

  /// Whether this process runs that rank.
  [[nodiscard]] bool runs(int rank) const { return !coordinator || coordinator->rank() == rank; }
  /// In the running call.
  [[nodiscard]] int replicas() const { return coordinator ? coordinator->replicas() : 1; }

  /// Runs `job` on each rank of this process, with `streams` and the rank's device as the current
  /// ones. What it sends arrives on the receiver's device. `streams` are this thread's current ones
  /// too.
  void run(const comm::Streams& streams, const comm::ThreadGroup::Job& job,
           const std::function<void()>& meanwhile = {});

  /// For work that the other processes should wait for, however long it takes.
  [[nodiscard]] std::shared_ptr<void> keep_busy() const {
    return coordinator ? coordinator->pipeline_peers().keep_busy() : nullptr;
  }

  /// Does nothing for an empty message.
  void warn_once(std::string_view message) {
    if (!message.empty() && warnings_.emplace(message).second) warn(std::string(message));
  }

  using Lock = std::unique_lock<std::recursive_mutex>;

  /// Held by each call. A step's backward pass may lead into an earlier call's. Throws `Error` on a
  /// rank's thread, which would wait for its own call.
  [[nodiscard]] Lock lock();
  [[nodiscard]] bool is_rank_thread() const { return threads_.has_this_thread(); }

  const Settings settings;
  std::vector<compile::Arena> arenas;
  GradientBuffers gradient_buffers;
  Programs programs;
  Messages replicas_inputs;  // while a step is bound, as `offer_rows` gave them
  bool has_scaler = false;   // some step has had a `loss_scale`
  const std::unique_ptr<Coordinator> coordinator;  // null if this process runs all ranks
  Residence residence{settings, coordinator.get()};

 private:
  void run_with_copiers(const comm::ThreadGroup::Job& job, const std::function<void()>& meanwhile);

  std::recursive_mutex mutex_;
  comm::ThreadGroup threads_;
  std::vector<comm::DeviceCopier> copiers_;  // by rank
  std::set<std::string> warnings_;
};

}  // namespace headrace::pipeline
