// A local stage's outputs as a message, and that message as a later stage's inputs.
#pragma once

#include <vector>

#include "headrace/comm/transport.h"
#include "headrace/pipeline/local/stage.h"

namespace headrace::pipeline {

/// Appends to `originals` the tensors that it packs, with their history.
comm::Message hand_over(const StageValue& value, const StageSource& wanted,
                        graph::Tensors& originals);

/// The inputs of one micro-batch in one stage.
class Intake {
 public:
  /// The tensors are no leaves, so the stage may write to them.
  StageValue admit(const comm::Message& message, c10::Device device);

  /// Throws `Error` if the stage has written to one that shared memory with another at its sender.
  void check_writes(int stage) const;

  /// For each tensor admitted, where its gradient ends. Undefined if it needs none.
  [[nodiscard]] const graph::Tensors& ends() const { return ends_; }

 private:
  graph::Tensors ends_;
  std::vector<std::pair<at::Tensor, int64_t>> overlapping_;  // with their versions
};

}  // namespace headrace::pipeline
