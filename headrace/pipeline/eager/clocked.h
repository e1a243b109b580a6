// Eager stages in the order of `torch.distributed.pipeline.sync`: forward in clock ticks, and
// backward with the micro-batches in reverse.
#pragma once

#include <memory>
#include <vector>

#include "headrace/pipeline/chain.h"
#include "headrace/pipeline/options.h"

namespace headrace::runtime {
class Executor;
}

namespace headrace::pipeline {

struct Settings;

class ClockedPipeline {
 public:
  /// Each of a chain's layers is a stage with a rank of its own. With `devices`, each layer must be
  /// on its own already, and the outputs stay on the last.
  explicit ClockedPipeline(const PipelineOptions& options);

  /// Takes each micro-batch's tensors and returns its output, differentiable in grad mode. A tick
  /// starts when the last has ended, and none starts after one in which a layer threw. `weights`
  /// are the model's distinct leaves that require grad.
  std::vector<detail::Value> forward(detail::Chain chain, detail::Tensors weights,
                                     const std::vector<detail::Tensors>& microbatches,
                                     bool may_recompute);

 private:
  std::shared_ptr<const Settings> settings_;
  std::shared_ptr<runtime::Executor> executor_;
};

}  // namespace headrace::pipeline
