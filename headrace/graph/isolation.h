// Reduces a capture of a whole model to one of its stages.
#pragma once

#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

/// Of the nodes or guards of a capture: a stage has those from `begin` to `end`, and all from
/// `backward` on.
struct StageSpan {
  size_t begin = 0;
  size_t end = 0;
  size_t backward = 0;

  [[nodiscard]] bool has(size_t index) const {
    return (index >= begin && index < end) || index >= backward;
  }
};

struct StageExtent {
  StageSpan nodes;
  StageSpan guards;
  /// The capture's arguments are the model's, and then one that stands for each of `inputs`.
  size_t model_arguments = 0;
  std::vector<Ref> inputs;
};

/// The capture's outputs and gradients must be the stage's already. Afterwards its only arguments
/// are the stage's inputs. Throws `CaptureError` if the stage needs more than those.
void isolate_stage(Capture& capture, const StageExtent& stage);

}  // namespace headrace::graph
