// Runs one rank's row of a schedule over local stages.
#pragma once

#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/comm/group.h"
#include "headrace/comm/streams.h"
#include "headrace/pipeline/local/stage.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/runtime/gradients.h"
#include "headrace/schedule/schedule.h"

namespace headrace::pipeline {

// Completes the gradients of local stages: over replicas, and over the ranks that share a weight.

void scale_gradients(runtime::Gradients& gradients, const graph::Tensors& tensors, double factor);

/// The ranks of `replicas` hold the same weights, each in a pipeline of its own. If one brings an
/// `error`, all throw.
void average_over_replicas(runtime::Coordinator& replicas,
                           const std::vector<graph::NamedTensor>& weights,
                           runtime::Gradients& gradients, const std::exception_ptr& error);

/// The weights that this rank and another have both declared by name.
class SharedWeights {
 public:
  SharedWeights() = default;
  SharedWeights(const std::vector<graph::NamedTensor>& own, int rank,
                const std::vector<Declaration>& declarations);

  // Each of these is a sync point.

  /// Gives each holder the first one's values.
  void broadcast_state(runtime::Coordinator& coordinator) const;
  /// Gives each holder the whole gradient, the same to the last bit. If a rank brings an `error`,
  /// all throw.
  void sum(runtime::Coordinator& coordinator, runtime::Gradients& gradients,
           const std::exception_ptr& error = nullptr) const;

 private:
  struct Shared {
    at::Tensor weight;
    std::vector<int> holders;  // in order
  };

  std::map<std::string, Shared> shared_;
};

class LocalRunner {
 public:
  /// It needs no communication. `replicas` are the ranks that hold this rank's stages in other
  /// pipelines, and `timeout` is as in `PipelineOptions`.
  LocalRunner(Schedule schedule, const Group& group, const std::optional<Group>& replicas,
              double timeout);
  LocalRunner(const LocalRunner&) = delete;
  LocalRunner& operator=(const LocalRunner&) = delete;
  ~LocalRunner();

  /// Every rank makes the same calls. The stages run on this thread, and so under all its modes.
  /// With `trains` the gradients are added to `.grad`, and otherwise grad mode is off. If anything
  /// throws, `describe` included, every rank throws and no `.grad` has changed.
  void run(const std::string& name, bool trains, const std::function<LocalBatch()>& describe);

 private:
  struct State;
  class Step;
  std::unique_ptr<State> state_;
};

}  // namespace headrace::pipeline
