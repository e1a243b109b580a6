// Completes the gradients of local stages: over replicas, and over the ranks that share a weight.
#pragma once

#include <exception>
#include <map>
#include <string>
#include <vector>

#include "headrace/comm/streams.h"
#include "headrace/pipeline/distributed/coordinator.h"
#include "headrace/pipeline/gradients.h"
#include "headrace/pipeline/local/stage.h"

namespace headrace::pipeline {

void scale_gradients(Gradients& gradients, const graph::Tensors& tensors, double factor);

/// The ranks of `replicas` hold the same weights, each in a pipeline of its own. If one brings an
/// `error`, all throw.
void average_over_replicas(Coordinator& replicas, const std::vector<graph::NamedTensor>& weights,
                           Gradients& gradients, const std::exception_ptr& error);

/// The weights that this rank and another have both declared by name.
class SharedWeights {
 public:
  SharedWeights() = default;
  SharedWeights(const std::vector<graph::NamedTensor>& own, int rank,
                const std::vector<Declaration>& declarations);

  // Each of these is a sync point.

  /// Gives each holder the first one's values.
  void even_out(Coordinator& coordinator) const;
  /// Gives each holder the whole gradient, the same to the last bit. If a rank brings an `error`,
  /// all throw.
  void sum(Coordinator& coordinator, Gradients& gradients,
           const std::exception_ptr& error = nullptr) const;

 private:
  struct Shared {
    at::Tensor weight;
    std::vector<int> holders;  // in order
  };

  std::map<std::string, Shared> shared_;
};

}  // namespace headrace::pipeline
